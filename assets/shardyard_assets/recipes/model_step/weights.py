"""Finding and hashing a model's weights. Fingerprints use their content, never their path."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from shardyard_assets.inputs.listing import SourceFile
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import changed_error
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.inputs.walking import normalize_name, source_file, walk
from shardyard_assets.recipes.model_step.params import ModelParams
from shardyard_store.errors import SourceError, needs_extra
from shardyard_store.hashing import hash_file, hash_json
from shardyard_store.io.lfs import is_pointer_file, refuse_pointer
from shardyard_store.io.locate import resolve_location
from shardyard_store.io.source_files import unreadable_error

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[\w.-]+))?")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pt2", ".ckpt")
_AUTOENCODER_FILES = ("config.json", "diffusion_pytorch_model")
_TRANSFORMER_SUFFIXES = (".json", ".safetensors", ".model", ".txt")


def find_weights(params: ModelParams, base: Path, access: SourceAccess) -> dict[str, str]:
    """The weights' `path` and `digest`; empty if the model has no weight files."""
    if params.kind in ("diffusers", "transformers"):
        path = _saved_model(params, base, access)
    elif given := params.reference if params.kind == "pt2" else params.weights:
        if "://" in given:
            raise SourceError("Weights cannot be at a URL. Download them, and name the file.")
        path = Path(resolve_location(given, base))
    else:
        return {}
    files = _files(path, params)
    access.cache.hash_all(files.values())
    digests = {name: access.cache.known(file) for name, file in files.items()}
    return {"path": str(path), "digest": _combined_digest(digests)}


@contextmanager
def verified_weights(weights: Mapping[str, str], params: ModelParams) -> Iterator[Path | None]:
    """Yield the weights' path, checking before and after the block that they match the plan."""
    if not weights:
        yield None
        return
    path = Path(weights["path"])
    files = _files(path, params)
    try:
        digest = _combined_digest({name: hash_file(file.path) for name, file in files.items()})
    except OSError as error:
        raise unreadable_error(path, error) from error
    if digest == weights["digest"]:
        yield path
    if digest != weights["digest"] or _files(path, params) != files:
        raise changed_error(SourceFile(str(path), 0, 0, 0))


def _files(path: Path, params: ModelParams) -> dict[str, SourceFile]:
    if not os.path.exists(path):
        raise SourceError(
            f"The {params.noun}'s {path} does not exist. Correct the path in `params`."
        )
    if not path.is_dir():
        return {"": source_file(path)}
    names = [name for name in walk(path).files if "__pycache__/" not in name]
    if params.kind == "diffusers":
        names = [name for name in names if name.startswith(_AUTOENCODER_FILES)]
    if params.kind == "transformers":
        # Only what is loaded counts, since other programs add files to a snapshot in the cache.
        names = [name for name in names if "/" not in name]
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        suffixes = _TRANSFORMER_SUFFIXES if has_safetensors else (*_TRANSFORMER_SUFFIXES, ".bin")
        names = [name for name in names if name.endswith(suffixes)]
    # A model's repository often has its weights in several formats, of which one was pulled.
    weights = [path / name for name in names if name.endswith(_WEIGHT_SUFFIXES)]
    if weights and all(map(is_pointer_file, weights)):
        refuse_pointer(weights[0])
    return {normalize_name(name): source_file(path / name, allow_pointer=True) for name in names}


def _combined_digest(digests: Mapping[str, str]) -> str:
    """Combine the files' hashes. A single file keeps its own, which `sha256sum` can confirm."""
    return digests.get("") or hash_json(digests)


def _saved_model(params: ModelParams, base: Path, access: SourceAccess) -> Path:
    """Find the folder of a `diffusers:` or `transformers:` model."""
    name = params.reference.partition(":")[2]
    folder = Path(resolve_location(name, base))
    if not folder.exists() and (on_hub := _HUB_NAME.fullmatch(name)):
        folder = _from_hub(on_hub["repo"], on_hub["revision"], folder, params, access)
    # A pipeline keeps its autoencoder in `vae`.
    for candidate in [folder / "vae"] * (params.kind == "diffusers") + [folder]:
        if (candidate / "config.json").is_file():
            return candidate
    raise SourceError(f"{folder} has no config.json. Name a folder written by `save_pretrained`.")


def _from_hub(
    repo: str, revision: str | None, local_path: Path, params: ModelParams, access: SourceAccess
) -> Path:
    with needs_extra(str(params.kind), f"The {params.noun} {params.reference}"):
        from huggingface_hub import snapshot_download

    files = ("config.json", "diffusion_pytorch_model.safetensors")
    wanted, unwanted = [f"{folder}{name}" for folder in ("", "vae/") for name in files], None
    if params.kind == "transformers":
        wanted, unwanted = [f"*{suffix}" for suffix in _TRANSFORMER_SUFFIXES], ["*/*"]
    try:
        return Path(
            snapshot_download(
                repo,
                revision=revision,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
                local_files_only=not access.may_download,
            )
        )
    except Exception as error:  # not chained, since its message may quote the request's headers
        if not access.may_download:
            raise PendingError(
                f"{local_path} does not exist, and {repo} has not been downloaded from Hugging "
                "Face. A build or `shardyard fetch` does that, where there is a network."
            ) from None
        raise SourceError(
            f"{local_path} does not exist, and Hugging Face did not give {repo} "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None
