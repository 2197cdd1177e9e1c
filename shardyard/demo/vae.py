"""A small variational autoencoder for the 8 by 8 digits, and its training."""

import os
from pathlib import Path

import torch
from torch import nn

from shardyard_loaders import Images, Loader

CHANNELS = 2
EPOCHS = 30
KL_WEIGHT = 0.2


class Encoder(nn.Module):
    """From (B, 3, 8, 8) in -1..1 to a mean and a log-variance of (B, 2, 2, 2)."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(3 * 8 * 8, 128), nn.SiLU(), nn.Linear(128, 2 * CHANNELS * 2 * 2)
        )

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        mean, logvar = self.layers(pixels).view(-1, 2 * CHANNELS, 2, 2).chunk(2, dim=1)
        return mean, logvar.clamp(-30, 20)


def load(weights: str) -> Encoder:
    """What the catalog names as `encoder`."""
    encoder = Encoder()
    encoder.load_state_dict(torch.load(weights, weights_only=True))
    return encoder


def train(ref: str, store: str, weights: Path) -> tuple[float, float]:
    """Save the encoder's weights. Returns the squared error per pixel: first epoch, and last."""
    torch.manual_seed(0)
    encoder = Encoder()
    decoder = nn.Sequential(
        nn.Flatten(), nn.Linear(CHANNELS * 2 * 2, 128), nn.SiLU(), nn.Linear(128, 3 * 8 * 8)
    )
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=5e-3)
    digits = Images(ref, split="train", store=store, dtype=torch.float32)
    [everything] = Loader(digits, len(digits), shuffle=False, rank=0, world_size=1, workers=0)
    images = everything["image"] * 2 - 1
    errors = []
    for _ in range(EPOCHS):
        total = 0.0
        for pixels in images[torch.randperm(len(images))].split(128):
            mean, logvar = encoder(pixels)
            latent = mean + torch.exp(logvar / 2) * torch.randn_like(mean)
            error = (decoder(latent).view_as(pixels) - pixels).square().sum()
            divergence = (mean.square() + logvar.exp() - logvar - 1).sum() / 2
            optimiser.zero_grad()
            torch.autograd.backward((error + KL_WEIGHT * divergence) / len(pixels))
            optimiser.step()
            total += error.item()
        errors.append(total / images.numel())
    draft = weights.with_name(f".{weights.name}")
    torch.save(encoder.state_dict(), draft)
    os.replace(draft, weights)
    return errors[0], errors[-1]
