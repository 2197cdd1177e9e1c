"""Loading an encoder of each kind, once in each worker."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardyard_assets.engines.process import worker_slot
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.weights import as_planned
from shardyard_assets.user_code.loading import code_hashes, describe_error, load_object
from shardyard_store.errors import ShardyardError, needs_extra
from shardyard_store.hashing import hash_json


class EncoderError(ShardyardError):
    """The encoder cannot be loaded, fails, or returns something other than a posterior."""


@dataclass(frozen=True)
class Model:
    encode: Callable[[torch.Tensor], object]
    device: torch.device
    dtype: torch.dtype
    """That of its weights, and so of its input."""


_loaded: dict[str, Model] = {}
"""The last one only, since a GPU may have no room for two."""


def load_model(params: PosteriorsParams, base: Path, weights: Mapping[str, str]) -> Model:
    name, device = str(params.encoder), device_for(params.device)
    code = code_hashes(name, base) if params.encoder_kind == "callable" else {}
    identity = hash_json([name, str(base), code, weights.get("digest"), str(device)])
    if identity not in _loaded:
        _loaded.clear()
        # Seeded, so that parameters which the weights leave out are the same in every worker.
        with as_planned(weights, params) as path, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                model = _load(params, base, path, device)
            except ShardyardError:
                raise
            except Exception as error:
                cure = "Correct `encoder` or `weights` in the dataset's `params`."
                if is_out_of_memory(error):
                    cure = "Use fewer `workers`, or a `device` with more memory."
                cause = describe_error(error, base)
                raise EncoderError(f"Cannot load the encoder {name}: {cause}. {cure}") from error
        _loaded[identity] = model
    return _loaded[identity]


def device_for(wanted: str | None) -> torch.device:
    """Unless one is named, each worker takes the GPU of its slot, if there are any."""
    count = torch.cuda.device_count()
    device = torch.device(wanted or ("cuda" if count else "cpu"))
    if device.type != "cuda":
        return device
    if (device.index or 0) >= count:
        raise EncoderError(
            f"`device` is {wanted}, but torch sees {count} GPUs. "
            "Check CUDA_VISIBLE_DEVICES and the engine's `gpus`, or leave `device` out."
        )
    return torch.device("cuda", worker_slot() % count) if device.index is None else device


def is_out_of_memory(error: BaseException) -> bool:
    # Only on CUDA has torch a type for it.
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def _load(params: PosteriorsParams, base: Path, path: Path | None, device: torch.device) -> Model:
    if path and params.encoder_kind == "pt2":
        from torch.export.passes import move_to_device_pass

        # A program keeps the mode that it was exported in, and `eval()` raises.
        program = move_to_device_pass(torch.export.load(path), device).module()
        return Model(program, device, _dtype(program))
    if path and params.encoder_kind == "diffusers":
        autoencoder = _autoencoder(path).to(device).eval()

        def encode(pixels: torch.Tensor) -> object:
            posterior = autoencoder.encode(pixels).latent_dist
            return posterior.mean, posterior.logvar

        return Model(encode, device, _dtype(autoencoder))
    model = _call(load_object(str(params.encoder), base), path)
    if not callable(model):
        raise EncoderError(
            f"{params.encoder} returned a {type(model).__name__}. Have it return the model."
        )
    owner = getattr(model, "__self__", model)  # of a method, such as `vae.encode`
    if isinstance(owner, torch.nn.Module):
        owner.to(device)
        try:
            owner.eval()
        except NotImplementedError:
            if not isinstance(owner, torch.fx.GraphModule):  # an exported one keeps its mode
                raise
    return Model(model, device, _dtype(owner))


def _call(load: Callable[..., object], weights: Path | None) -> object:
    if weights is None:
        return load()
    if "weights" in inspect.signature(load).parameters:
        return load(weights=str(weights))
    return load(str(weights))


def _autoencoder(folder: Path) -> Any:
    kind = json.loads((folder / "config.json").read_bytes()).get("_class_name")
    if kind != "AutoencoderKL":
        raise EncoderError(f"{folder} holds a {kind}, no AutoencoderKL. Use `module:callable`.")
    with needs_extra("diffusers", "A diffusers encoder"):
        import diffusers

    model, found = diffusers.AutoencoderKL.from_pretrained(
        folder, local_files_only=True, output_loading_info=True, low_cpu_mem_usage=False
    )
    # diffusers only warns of these, and leaves them random.
    if missing := sorted(k for k in found["missing_keys"] if k.startswith(("encoder", "quant"))):
        raise EncoderError(f"The weights in {folder} lack {missing[0]}. Save the whole model.")
    return model


def _dtype(model: object) -> torch.dtype:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((each.dtype for each in parameters if each.is_floating_point()), torch.float32)
