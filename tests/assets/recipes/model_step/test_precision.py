"""What a model sees of torch's settings. The CPU build keeps those for CUDA, too."""

import multiprocessing
from pathlib import Path

import pytest
import torch

from shardyard_assets.recipes.model_step.loading import LoadedModel

NEWER = [
    f"torch.backends.{owner}.fp32_precision"
    for owner in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
]
OLDER = ["torch.backends.cuda.matmul.allow_tf32", "torch.backends.cudnn.allow_tf32"]


def read(names):
    return [eval(name) for name in names]


def before_inside_after(user_code):
    exec(user_code)
    names = [*NEWER, "torch.backends.cudnn.benchmark"]
    model = LoadedModel(lambda batch: read(names + OLDER), torch.device("cpu"), None, Path())
    return read(names), model(lambda: None, ""), read(names)


@pytest.mark.parametrize(
    "user_code",
    [
        "torch.backends.cudnn.benchmark = True",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    ],
)
def test_a_model_runs_without_tf32_and_the_users_settings_come_back(user_code):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        before, inside, after = pool.apply(before_inside_after, [user_code])
    assert inside == ["ieee"] * len(NEWER) + [False] * 3
    assert after == before
