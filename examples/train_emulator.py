"""Train a small emulator on windows of a grid, then roll it out over the validation split.

shardyard demo
python examples/train_emulator.py synthetic_ocean --store shardyard-demo/demo/store
"""

import argparse

import torch
from torch import nn

from shardyard_loaders import Loader, Rollout, Windows


class Emulator(nn.Module):
    """Predicts the next state from a state and its forcing. Longitude wraps around."""

    def __init__(self, prognostic: int, boundary: int, water: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("water", water)
        # A convolution cannot tell where it is, and the mean state differs from place to place.
        self.offset = nn.Parameter(torch.zeros(water.shape))
        self.layers = nn.Sequential(
            nn.CircularPad2d((2, 2, 0, 0)),
            nn.Conv2d(prognostic + boundary, 16, 3, padding=(1, 0)),
            nn.GELU(),
            nn.Conv2d(16, prognostic, 3, padding=(1, 0)),
        )

    def forward(self, state: torch.Tensor, forcing: torch.Tensor) -> torch.Tensor:
        change = self.layers(torch.cat([state, forcing], dim=-3)) + self.offset
        return torch.where(self.get_buffer("water"), state + change, 0)


def train(windows: Windows, epochs: int) -> Emulator:
    model = Emulator(len(windows.prognostic), len(windows.boundary), windows.context.label_mask)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    with Loader(windows, batch_size=8, seed=0) as loader:
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                # Each step starts from the model's own output, as it will in a rollout.
                state, loss = batch["prognostic"][:, 0], torch.zeros(())
                for forcing, label in zip(
                    batch["boundary"].unbind(1), batch["label"].unbind(1), strict=True
                ):
                    state = model(state, forcing)
                    loss = loss + nn.functional.mse_loss(state, label)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            schedule.step()
    return model


@torch.no_grad()
def roll_out(model: Emulator, rollout: Rollout) -> tuple[float, float]:
    """Return the RMSE of the model and of persistence (the first state), in the source's units."""
    first = state = rollout[0]["prognostic"]
    squares = []
    for window in rollout:
        state = model(state, window["boundary"])
        truth = rollout.denormalize(window["label"])
        predictions = rollout.denormalize(torch.stack([state, first]))
        squares.append((predictions - truth).square().nanmean(dim=(1, 2, 3)))
    emulator, persistence = torch.stack(squares).mean(0).sqrt().tolist()
    return emulator, persistence


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref")
    parser.add_argument("--store")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = train(Windows(args.ref, "train", hist=0, steps=3, store=args.store), args.epochs)
    rollout = Rollout(args.ref, "val", hist=0, store=args.store)
    emulator, persistence = roll_out(model, rollout)
    print(f"RMSE over {len(rollout)} steps: emulator {emulator:.3f}, persistence {persistence:.3f}")


if __name__ == "__main__":
    main()
