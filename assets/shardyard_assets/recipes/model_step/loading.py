"""Loading a torch model once in each worker, and calling it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardyard_assets.engines.worker_process import worker_slot
from shardyard_assets.recipes.model_step.batches import ModelError
from shardyard_assets.recipes.model_step.params import ModelParams
from shardyard_assets.recipes.model_step.precision import full_precision
from shardyard_assets.recipes.model_step.weights import verified_weights
from shardyard_assets.user_code.references import code_hashes, describe_error, load_object
from shardyard_store.errors import ShardyardError
from shardyard_store.hashing import hash_json

LoadFiles = Callable[[Path, torch.device], Any]
"""Loads a model that is stored in files onto a device."""


@dataclass(frozen=True)
class LoadedModel:
    function: Any
    device: torch.device
    params: ModelParams
    base: Path

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the model's weights, to which floating input is cast."""
        owner = getattr(self.function, "__self__", self.function)
        parameters = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
        return next((each.dtype for each in parameters if each.is_floating_point()), torch.float32)

    def __call__(self, make_batch: Callable[[], object], contract: str) -> object:
        """Run the model. `make_batch` moves the input to the device, which may be full too.

        An error names no sample, so that all shards fail with the same message.
        """
        try:
            with torch.no_grad(), full_precision():
                return self.function(make_batch())
        except Exception as error:
            subject = f"The {self.params.noun} {self.params.reference}"
            if is_out_of_memory(error):
                raise ModelError(
                    f"{subject} ran out of memory. Lower `batch_size` "
                    f"(now {self.params.batch_size}) in `params`, or the engine's `workers`. "
                    "Shards that are built are kept."
                ) from None
            cause = describe_error(error, self.base).removesuffix(".")
            raise ModelError(f"{subject} raised {cause}. {contract}.") from error


_loaded: dict[str, Any] = {}
"""The model that was loaded last. Only one is kept, since two may not fit on a GPU."""


def load_model(
    params: ModelParams, base: Path, weights: Mapping[str, str], load_files: LoadFiles
) -> LoadedModel:
    """Load a `module:callable`, or any other model with `load_files`, unless it is loaded."""
    name, device = params.reference, device_for(params.device)
    code = code_hashes(name, base) if params.kind == "callable" else {}
    settings = params.for_fingerprint()
    identity = hash_json([name, settings, str(base), code, weights.get("digest"), str(device)])
    if identity not in _loaded:
        _loaded.clear()
        # Seed the generator, so that parameters missing from the weights get the same initial
        # values in every worker.
        with verified_weights(weights, params) as path, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                if path and params.kind != "callable":
                    function = load_files(path, device)
                else:
                    function = _from_callable(params, base, path, device)
            except ShardyardError:
                raise
            except Exception as error:
                hint = f"Correct `{params.noun}` or `weights` in the dataset's `params`."
                if is_out_of_memory(error):
                    hint = "Use fewer `workers`, or a `device` with more memory."
                cause = describe_error(error, base).removesuffix(".")
                raise ModelError(
                    f"Cannot load the {params.noun} {name}: {cause}. {hint}"
                ) from error
        _loaded[identity] = function
    return LoadedModel(_loaded[identity], device, params, base)


def device_for(requested: str | None) -> torch.device:
    """The device that was asked for. By default, workers are spread over the GPUs by their slot."""
    count = torch.cuda.device_count()
    device = torch.device(requested or ("cuda" if count else "cpu"))
    if device.type != "cuda":
        return device
    if (device.index or 0) >= count:
        raise ModelError(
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


def _from_callable(
    params: ModelParams, base: Path, weights: Path | None, device: torch.device
) -> object:
    """Call the user's loading function, with the path of the weights if there is one."""
    load = load_object(params.reference, base)
    if weights is None:
        model = load(**params.args)
    elif "weights" in inspect.signature(load).parameters:
        model = load(weights=str(weights), **params.args)
    else:
        model = load(str(weights), **params.args)
    if not callable(model):
        raise ModelError(
            f"{params.reference} returned a {type(model).__name__}. Have it return the model."
        )
    owner = getattr(model, "__self__", model)  # for a bound method, such as `vae.encode`
    if isinstance(owner, torch.nn.Module):
        owner.to(device)
        try:
            owner.eval()
        except NotImplementedError:
            if not isinstance(owner, torch.fx.GraphModule):  # an exported program has a fixed mode
                raise
    return model
