"""Loading an encoder (a callable, a `.pt2` file or a diffusers model) once in each worker."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardyard_assets.engines.worker_process import worker_slot
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.weights import verified_weights
from shardyard_assets.user_code.references import code_hashes, describe_error, load_object
from shardyard_store.errors import ShardyardError, needs_extra
from shardyard_store.hashing import hash_json
from shardyard_store.io.nesting import parse_json


class EncoderError(ShardyardError):
    """The encoder cannot be loaded, fails, or returns something other than a posterior."""


@dataclass(frozen=True)
class Model:
    encode: Callable[[torch.Tensor], object]
    device: torch.device
    dtype: torch.dtype
    """The dtype of the model's weights, to which its input is cast."""


_loaded: dict[str, Model] = {}
"""The model that was loaded last. Only one is kept, since two may not fit on a GPU."""


def load_model(params: PosteriorsParams, base: Path, weights: Mapping[str, str]) -> Model:
    name, device = str(params.encoder), device_for(params.device)
    code = code_hashes(name, base) if params.encoder_kind == "callable" else {}
    identity = hash_json([name, str(base), code, weights.get("digest"), str(device)])
    if identity not in _loaded:
        _loaded.clear()
        # Seed the generator, so that parameters missing from the weights get the same initial
        # values in every worker.
        with verified_weights(weights, params) as path, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                model = _load(params, base, path, device)
            except ShardyardError:
                raise
            except Exception as error:
                hint = "Correct `encoder` or `weights` in the dataset's `params`."
                if is_out_of_memory(error):
                    hint = "Use fewer `workers`, or a `device` with more memory."
                cause = describe_error(error, base)
                raise EncoderError(f"Cannot load the encoder {name}: {cause}. {hint}") from error
        _loaded[identity] = model
    return _loaded[identity]


def device_for(requested: str | None) -> torch.device:
    """The device that was asked for. By default, workers are spread over the GPUs by their slot."""
    count = torch.cuda.device_count()
    device = torch.device(requested or ("cuda" if count else "cpu"))
    if device.type != "cuda":
        return device
    if (device.index or 0) >= count:
        raise EncoderError(
            f"`device` is {requested}, but torch sees {count} GPUs. "
            "Check CUDA_VISIBLE_DEVICES and the engine's `gpus`, or leave `device` out."
        )
    return torch.device("cuda", worker_slot() % count) if device.index is None else device


def is_out_of_memory(error: BaseException) -> bool:
    # torch has an error type for this only on CUDA.
    message_matches = any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
    return message_matches or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def _load(params: PosteriorsParams, base: Path, path: Path | None, device: torch.device) -> Model:
    if path and params.encoder_kind == "pt2":
        from torch.export.passes import move_to_device_pass

        # An exported program keeps the mode that it was exported in, and its `eval()` raises.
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
    owner = getattr(model, "__self__", model)  # for a bound method, such as `vae.encode`
    if isinstance(owner, torch.nn.Module):
        owner.to(device)
        try:
            owner.eval()
        except NotImplementedError:
            if not isinstance(owner, torch.fx.GraphModule):  # an exported program has a fixed mode
                raise
    return Model(model, device, _dtype(owner))


def _call(load: Callable[..., object], weights: Path | None) -> object:
    """Call the user's loading function, with the path of the weights if there is one."""
    if weights is None:
        return load()
    if "weights" in inspect.signature(load).parameters:
        return load(weights=str(weights))
    return load(str(weights))


def _autoencoder(folder: Path) -> Any:
    kind = parse_json((folder / "config.json").read_bytes()).get("_class_name")
    if kind != "AutoencoderKL":
        raise EncoderError(f"{folder} holds a {kind}, not an AutoencoderKL. Use `module:callable`.")
    with needs_extra("diffusers", "A diffusers encoder"):
        import diffusers

    model, loading_info = diffusers.AutoencoderKL.from_pretrained(
        folder, local_files_only=True, output_loading_info=True, low_cpu_mem_usage=False
    )
    # diffusers only warns of missing weights, and leaves them random.
    if missing := sorted(
        k for k in loading_info["missing_keys"] if k.startswith(("encoder", "quant"))
    ):
        raise EncoderError(f"The weights in {folder} lack {missing[0]}. Save the whole model.")
    return model


def _dtype(model: object) -> torch.dtype:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((each.dtype for each in parameters if each.is_floating_point()), torch.float32)
