"""Tiny stand-ins for an aesthetic scorer, a VAE and a text encoder. They need no weights."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Batch = dict[str, Any]


def load_scorer() -> Callable[[Batch], Batch]:
    def score(batch: Batch) -> Batch:
        grey = batch["image"].float().mean(dim=1)  # from uint8 (B, 3, H, W)
        return {"sharpness": grey.diff(dim=-1).abs().amax(dim=(1, 2)) / 255}

    return score


def load_vae() -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    def encode(pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean = nn.functional.avg_pool2d(pixels, 8)
        return mean, torch.full_like(mean, -6.0)  # a mean and a log-variance

    return encode


def load_text_encoder(width: int) -> Callable[[Batch], Batch]:
    def state(word: str) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(word.encode()))
        return torch.randn(width, generator=generator)

    def encode(batch: Batch) -> Batch:
        # A list, since each text has as many states as words.
        return {"hidden": [torch.stack([state(w) for w in text.split()]) for text in batch["text"]]}

    return encode
