"""Loading an encoder, and running it on one batch."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardyard_assets.recipes.model_step.batches import ModelError
from shardyard_assets.recipes.model_step.loading import load_model
from shardyard_assets.recipes.model_step.samples import Values
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_store.errors import needs_extra
from shardyard_store.formats.posteriors.record import Moments
from shardyard_store.io.nesting import parse_json

_CONTRACTS = {
    3: "map (B, frames, features) to (mean, logvar), each (B, steps, channels)",
    4: "map (B, 3, H, W) to (mean, logvar), each (B, channels, h, w)",
}


class EncoderModel:
    """Encodes each sample's `values`. Its other inputs are passed on to its result."""

    def __init__(self, params: PosteriorsParams, base: Path, weights: Mapping[str, str]) -> None:
        self._params = params
        self._model = load_model(params, base, weights, partial(_load_files, params))

    def prepare(self, inputs: Values) -> Values:
        return inputs

    def group(self, inputs: Values) -> object:
        """Group samples by shape, since padding would change their latents."""
        return inputs["values"].shape

    def run(self, keys: Sequence[str], samples: Sequence[Values]) -> list[Values]:
        model, name = self._model, self._params.encoder
        batch = torch.from_numpy(np.stack([each["values"] for each in samples]))
        contract = f"It must {_CONTRACTS[batch.ndim]}, for any B"
        hint = ", so export it with dynamic_shapes for the batch and for time"
        result = model(
            lambda: batch.to(model.device, model.dtype),
            contract + hint * (self._params.kind == "pt2"),
        )
        if problem := _output_problem(result, batch):
            raise ModelError(f"The encoder {name} returned {problem}. {contract}.")
        assert isinstance(result, tuple | list)
        # Copy the output, since the model may reuse its memory.
        means, logvars = (each.to("cpu", torch.float32, copy=True).numpy() for each in result)
        for key, mean, logvar in zip(keys, means, logvars, strict=True):
            if not (np.isfinite(mean).all() and np.isfinite(logvar).all()):
                raise ModelError(
                    f"The encoder {name} returned NaN or infinity for '{key}'. Fix the encoder, "
                    "or leave that sample out."
                )
        return [
            {"latent": moments.draw(key), **moments._asdict()}
            | {name: value for name, value in inputs.items() if name != "values"}
            for key, inputs, moments in zip(
                keys, samples, map(Moments, means, logvars), strict=True
            )
        ]


class _Autoencoder(torch.nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        posterior = self.autoencoder.encode(pixels).latent_dist
        return posterior.mean, posterior.logvar


def _load_files(params: PosteriorsParams, path: Path, device: torch.device) -> torch.nn.Module:
    if params.kind == "diffusers":
        return _Autoencoder(_autoencoder(path)).to(device).eval()
    from torch.export.passes import move_to_device_pass

    # An exported program keeps the mode that it was exported in, and its `eval()` raises.
    return move_to_device_pass(torch.export.load(path), device).module()


def _autoencoder(folder: Path) -> Any:
    kind = parse_json((folder / "config.json").read_bytes()).get("_class_name")
    if kind != "AutoencoderKL":
        raise ModelError(f"{folder} holds a {kind}, not an AutoencoderKL. Use `module:callable`.")
    with needs_extra("diffusers", "A diffusers encoder"):
        import diffusers

    model, loading_info = diffusers.AutoencoderKL.from_pretrained(
        folder, local_files_only=True, output_loading_info=True, low_cpu_mem_usage=False
    )
    # diffusers only warns of missing weights, and leaves them random.
    if missing := sorted(
        k for k in loading_info["missing_keys"] if k.startswith(("encoder", "quant"))
    ):
        raise ModelError(f"The weights in {folder} lack {missing[0]}. Save the whole model.")
    return model


def _output_problem(result: object, batch: torch.Tensor) -> str:
    """Describe what is wrong with an encoder's output; "" if it is a valid (mean, logvar)."""
    if not isinstance(result, tuple | list):
        return f"a {type(result).__name__}"
    if len(result) != 2:
        return f"{len(result)} values"
    mean, logvar = result
    if not isinstance(mean, torch.Tensor) or not isinstance(logvar, torch.Tensor):
        return f"a {type(mean).__name__} and a {type(logvar).__name__}"
    if mean.shape != logvar.shape:
        return "a mean and a logvar of different shapes"
    if mean.ndim != batch.ndim:
        return f"shapes of {mean.ndim} dimensions"
    if len(mean) != len(batch):
        return "shapes that do not start with the batch size"
    return "" if mean.numel() else "empty tensors"
