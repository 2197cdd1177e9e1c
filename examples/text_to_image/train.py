"""Train a tiny flow-matching model on bucketed latents, conditioned on stored text states.

torchrun --nproc-per-node 2 train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardyard_loaders import Join, Loader, Posteriors, Records

EPOCHS, WIDTH = 8, 32


class Denoiser(nn.Module):
    def __init__(self, channels: int, text_width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, WIDTH, 3, padding=1)
        self.condition = nn.Linear(text_width + 1, WIDTH)
        self.last = nn.Sequential(nn.SiLU(), nn.Conv2d(WIDTH, channels, 3, padding=1))

    def forward(self, noisy: torch.Tensor, time: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        shift = self.condition(torch.cat([text, time.view(-1, 1)], dim=1))
        velocity: torch.Tensor = self.last(self.first(noisy) + shift[:, :, None, None])
        return velocity


def train() -> None:
    # Rows are matched by key. The batches have the buckets of the first dataset.
    data = Join({"vae": Posteriors("latents", resample=True), "text": Records("states")})
    torch.manual_seed(dist.get_rank())
    first = data[0]
    denoiser = Denoiser(len(first["vae"]["latent"]), first["text"]["hidden"].shape[1])
    model = DistributedDataParallel(denoiser)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with Loader(data, batch_size=4, seed=0) as loader:
        for epoch in range(EPOCHS):
            loader.set_epoch(epoch)
            total, shapes = torch.zeros(()), set()
            for batch in loader:
                latent = batch["vae"]["latent"].float()
                text = torch.stack([each.float().mean(dim=0) for each in batch["text"]["hidden"]])
                noise, time = torch.randn_like(latent), torch.rand(len(latent), 1, 1, 1)
                velocity = model(torch.lerp(latent, noise, time), time, text)
                loss = nn.functional.mse_loss(velocity, noise - latent)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                total += loss.detach()
                shapes.add(tuple(latent.shape[2:]))
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                mean = total / len(loader) / dist.get_world_size()
                print(f"epoch {epoch}: loss {mean:.3f} on latents of {sorted(shapes)}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
