"""Synthetic motion folders and dumps, and a small encoder for them."""

import zlib

import numpy as np
import torch

from shardyard_loaders import Records

# A symmetric convolution and GroupNorm: padding a clip would change every one of its latents.
ENCODER = """\
import os
import torch
from torch import nn

class Encoder(nn.Module):
    def __init__(self, features=263):
        super().__init__()
        self.down = nn.Conv1d(features, 8, 8, stride=4, padding=2)
        self.norm, self.drop = nn.GroupNorm(2, 8), nn.Dropout(0.5)

    def forward(self, clips):
        moments = self.drop(self.norm(self.down(clips.transpose(1, 2)))).transpose(1, 2)
        return moments[..., :4], moments[..., 4:]

def load(weights):
    def note(event):
        with open(os.path.join(os.path.dirname(weights), "calls.log"), "a") as log:
            print(os.getpid(), os.environ.get("SHARDYARD_WORKER_SLOT"), event, file=log)

    note("load")
    state = torch.load(weights)
    model = Encoder(state["down.weight"].shape[1])
    model.load_state_dict(state)
    model.register_forward_pre_hook(lambda _, x: note(f"{len(x[0])}x{x[0].shape[1]}@{x[0].device}"))
    return model
"""
WHOLE = "a person walks.#a/DET person/NOUN walk/VERB#0.0#0.0\n"


def write_encoder(project, features=263, seed=0):
    """Write the encoder's files, and return the same model for a test to run directly."""
    (project.root / "my_vae.py").write_text(ENCODER)
    exec(ENCODER, names := {})
    torch.manual_seed(seed)
    model = names["Encoder"](features).eval()
    torch.save(model.state_dict(), project.root / "vae.pt")
    return model


def write_motion(folder, frames, features=263):
    """Write a motion folder. `frames` maps ids to lengths, and all are in the train split."""
    for name in ("new_joint_vecs", "texts"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    np.save(folder / "Mean.npy", np.linspace(-1, 1, features, dtype=np.float32))
    np.save(folder / "Std.npy", np.linspace(0.5, 2, features, dtype=np.float32))
    for name, count in frames.items():
        clip = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(count, features))
        np.save(folder / f"new_joint_vecs/{name}.npy", clip.astype("f8" if count % 2 else "f4"))
        (folder / f"texts/{name}.txt").write_text(WHOLE)
    (folder / "train.txt").write_text("".join(f"{name}\n" for name in frames))


def set_motion(project, *, keys=None, **params):
    params = {"encoder": "my_vae:load", "weights": "vae.pt"} | params
    given = {name: value for name, value in params.items() if value is not None}
    entry = {"recipe": "posteriors", "source": "data", "params": given}
    project.write_catalog(latents=entry | (keys or {}))
    return project


def set_dump(project, **keys):
    project.write_catalog(latents={"recipe": "posteriors", "source": "data"} | keys)
    return project


def encoded_alone(model, folder, name, span=slice(None)):
    clip = np.load(folder / f"new_joint_vecs/{name}.npy")[span]
    normalised = (clip - np.load(folder / "Mean.npy")) / np.load(folder / "Std.npy")
    with torch.no_grad():
        return [each[0] for each in model(torch.tensor(normalised).float()[None])]


def records(project, name="latents", split="train"):
    """Read a release's records by key, with the generic reader instead of `Posteriors`."""
    return {item["key"]: item for item in Records(name, split, store=project.store)}


def assert_moments(record, expected):
    torch.testing.assert_close([record["mean"], record["logvar"]], expected, rtol=0, atol=1e-5)


def save_sample(path, steps=5, channels=4, **changed):
    """Write one sample of a legacy dump. A field that is set to None is left out."""
    generator = torch.Generator().manual_seed(zlib.crc32(path.name.encode()))
    names = ("mean", "logvar", "sample")
    saved = {name: torch.randn(steps, channels, generator=generator) for name in names}
    saved |= {"m_len": steps, "text": f"caption {path.stem}"} | changed
    saved = {name: value for name, value in saved.items() if value is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, path)
    return saved


def write_dump(folder, count=11):
    """Write a dump of samples with differing lengths and two captions each. Return them by key."""
    return {
        str(n): save_sample(folder / f"{n}.pt", steps=3 + n % 5, text=[f"one {n}", f"two {n}"])
        for n in range(count)
    }


class Trap:
    """A pickle payload that creates a folder if it is ever loaded."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        import os

        return os.mkdir, (self.path,)
