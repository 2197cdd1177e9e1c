"""Running a model in full float32 precision, whatever the user's code has told torch.

TF32 and auto-tuned kernels would make a result depend on its batch and its GPU. torch has two
interfaces for TF32, and raises an error when they disagree, so both are set.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import torch

# In order: each setting may overwrite those below it. Only torch 2.9 and later has the last ones.
_EXACT = {
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": True,
    "cudnn.allow_tf32": False,
    "fp32_precision": "ieee",
    "cudnn.fp32_precision": "ieee",
    "cudnn.conv.fp32_precision": "ieee",
    "cudnn.rnn.fp32_precision": "ieee",
    "cuda.matmul.fp32_precision": "ieee",
    "mkldnn.matmul.fp32_precision": "ieee",
    "mkldnn.conv.fp32_precision": "ieee",
    "mkldnn.rnn.fp32_precision": "ieee",
}


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 and auto-tuning off for a block only, as `inline` builds in the user's process."""
    matmul = "highest"
    with suppress(RuntimeError):  # the newer interface has overruled the default
        matmul = torch.get_float32_matmul_precision()
    has_both = hasattr(torch.backends, "fp32_precision")
    names = [name for name in _EXACT if has_both or "fp32" not in name]
    before = {name: _get(name) for name in names}
    try:
        _set("highest", {name: _EXACT[name] for name in names})
        yield
    finally:
        _set(matmul, before)


def _get(name: str) -> Any:
    with suppress(RuntimeError):
        return reduce(getattr, name.split("."), torch.backends)
    return None


def _set(matmul: str, settings: dict[str, Any]) -> None:
    torch.set_float32_matmul_precision(matmul)
    for name, value in settings.items():
        # A setting that is left alone goes on following the one above it.
        if value is not None and _get(name) != value:
            *owners, attribute = name.split(".")
            setattr(reduce(getattr, owners, torch.backends), attribute, value)
