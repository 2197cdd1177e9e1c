"""Legacy dump folders: a `.pt` file for each sample, and optionally `meta_info.pt`.

Data that the legacy layout has no field for goes under the key `shardyard`, which other readers
ignore.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.posteriors.record import Caption, Floats, Moments, Posterior
from shardyard_store.formats.posteriors.torch_files import as_json, load_plain
from shardyard_store.io.source_files import list_folder, unreadable_error

SUFFIX = ".pt"
META_FILE = "meta_info.pt"

_NOT_SAMPLES = (META_FILE, "preprocess_config.pt")
_EXTRA_KEY = "shardyard"
_MAX_LOGVAR = 170
"""Above this log-variance, a draw can overflow float32."""


@dataclass(frozen=True)
class Meta:
    """The content of `meta_info.pt`."""

    config: Any = field(default_factory=dict)
    exported: tuple[str, ...] = ()
    """The files that `shardyard export` put into the folder."""
    whole: bool = True
    """False while an export is replacing those files."""


def sample_names(folder: Path) -> list[str]:
    """The samples' file names, in string order: 1, 10, 2.

    Hidden files, such as those that macOS adds, are skipped.
    """
    return [n for n in list_folder(folder) if n.endswith(SUFFIX) and n not in _NOT_SAMPLES]


def split_folder(folder: Path, split: str) -> Path:
    """The subfolder named after the split if it holds samples, else `folder` itself."""
    if sample_names(folder / split):
        return folder / split
    return folder


def file_name(key: str) -> str:
    """The file name for a key. It is unique to the key, and `sample_names` does not skip it."""
    name = quote(key, safe="") + SUFFIX
    return f"%{ord(name[0]):02X}{name[1:]}" if name[0] == "." or name in _NOT_SAMPLES else name


def read_meta(folder: Path) -> Meta:
    path = folder / META_FILE
    try:
        saved = _load_dict(path.read_bytes())
    except FileNotFoundError:
        return Meta()
    except OSError as error:
        raise unreadable_error(path, error) from error
    except SampleError as error:
        raise SourceError(
            f"{path} is refused: {error}. Save it again with plain values, or move it away."
        ) from None
    return Meta(saved.get("config", {}), **saved.get(_EXTRA_KEY, {}))


def read_config(folder: Path) -> Any:
    """The dump's `config`. Raises SourceError if an export into the folder was interrupted."""
    meta = read_meta(folder)
    if not meta.whole:
        raise SourceError(f"The export to {folder} was cut short. Run `shardyard export` again.")
    return meta.config


def encode_meta(meta: Meta) -> bytes:
    return _to_bytes(
        {"config": meta.config, _EXTRA_KEY: {"exported": meta.exported, "whole": meta.whole}}
    )


def decode_sample(data: bytes, key: str) -> Posterior:
    """Decode one `.pt` file into a float32 posterior. Raises SampleError if it is unusable.

    If the file has only a mean and a log-variance, a latent is drawn from them.
    """
    saved = {name: value for name, value in _load_dict(data).items() if value is not None}
    needed = ["m_len", "text", *(["mean", "logvar"] if saved.keys() & {"mean", "logvar"} else [])]
    if missing := [name for name in needed if name not in saved]:
        raise SampleError(f"it has no '{missing[0]}'")
    latent, moments = _latents(saved, key)
    length, extra = _length(saved["m_len"]), saved.get(_EXTRA_KEY, {})
    captions = _captions(saved["text"])
    # An export saves all captions beside `text`. Ignore them if `text` was edited since.
    if "texts" in extra and (exported := _captions(extra["texts"]))[:1] == captions:
        captions = exported
    steps, frames = min(length, len(latent)), extra.get("frames", length)
    return Posterior(latent, moments, steps, frames, captions, clamped=length > steps)


def channel_mismatch(found: int, usual: int | None) -> str:
    """The reject reason for a valid sample whose channel count differs from the other files'."""
    return f"it has {found} channels, and the other files have {usual}"


def encode_sample(posterior: Posterior) -> bytes:
    """Encode a posterior as a `.pt` file.

    `m_len` counts latent steps, not frames, because the layout's readers build their masks from it.
    """
    import torch

    arrays = {"sample": posterior.latent}
    if posterior.moments:
        arrays |= posterior.moments._asdict()
    saved: dict[str, Any] = {name: torch.tensor(array) for name, array in arrays.items()}
    extra: dict[str, Any] = {}
    if posterior.length is not None:
        saved["m_len"], extra["frames"] = posterior.length, posterior.frames
    if posterior.captions:
        extra["texts"] = [
            text if tokens is None else {"caption": text, "tokens": tokens}
            for text, tokens in posterior.captions
        ]
        saved["text"] = extra["texts"][0]
    if posterior.label is not None:
        saved["label"] = torch.tensor(posterior.label)
    saved |= {name: torch.tensor(value) for name, value in (posterior.placement or {}).items()}
    return _to_bytes(saved | {_EXTRA_KEY: extra})


def _load_dict(data: bytes) -> dict[Any, Any]:
    saved = load_plain(data)
    if not isinstance(saved, dict):
        raise SampleError(f"it holds a {type(saved).__name__}, not a dict")
    return saved


def _to_bytes(value: object) -> bytes:
    import torch

    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _latents(saved: Mapping[str, Any], key: str) -> tuple[Floats, Moments | None]:
    draw_key = "sample" if "sample" in saved else "z"
    arrays = {n: _float_matrix(n, saved[n]) for n in (draw_key, "mean", "logvar") if n in saved}
    if not arrays:
        raise SampleError("it has neither 'sample' nor 'z', nor 'mean' and 'logvar'")
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"'{name}' {array.shape}" for name, array in arrays.items())
        raise SampleError(f"its shapes differ: {shapes}")
    if "mean" not in arrays:
        return arrays[draw_key], None
    moments = Moments(arrays["mean"], arrays["logvar"])
    if (largest := moments.logvar.max()) > _MAX_LOGVAR:
        raise SampleError(f"its 'logvar' reaches {largest:g}, at which no draw is finite")
    return arrays[draw_key] if draw_key in arrays else moments.draw(key), moments


def _float_matrix(name: str, value: Any) -> Floats:
    """Validate a (steps, channels) tensor or array, and copy it to float32.

    The copy has no gradient, and does not keep alive a batch that the value was sliced from.
    """
    import torch

    if isinstance(value, torch.Tensor):
        if not value.is_floating_point() or value.layout != torch.strided or value.is_meta:
            raise SampleError(f"its '{name}' ({value.dtype}) is no dense tensor of floats")
        value = value.float().numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        raise SampleError(f"its '{name}' ({type(value).__name__}) is not a tensor of floats")
    if value.ndim != 2 or not value.size:
        raise SampleError(f"its '{name}' has the shape {value.shape}, not (steps, channels)")
    with np.errstate(over="ignore"):
        steps = np.array(value, np.float32, order="C")
    if not np.isfinite(steps).all():
        raise SampleError(f"its '{name}' holds NaN or infinity")
    return steps


def _length(value: Any) -> int:
    number = as_json(value)
    while isinstance(number, list) and len(number) == 1:
        [number] = number
    if type(number) not in (int, float) or not 1 <= number < 1 << 62:
        raise SampleError(f"its 'm_len' is {number!r:.40}, not one number of at least 1")
    return int(number)


def _captions(value: Any) -> tuple[Caption, ...]:
    texts, captions = as_json(value), []
    for each in texts if isinstance(texts, list) and texts else [texts]:
        if isinstance(each, dict) and "caption" not in each:
            raise SampleError("its 'text' is a dict without 'caption'")
        text, tokens = (each["caption"], each.get("tokens")) if type(each) is dict else (each, None)
        alternatives = text if isinstance(text, list) and text else [text]
        if not all(isinstance(one, str) for one in alternatives):
            raise SampleError(f"its 'text' holds {text!r:.40}, which is no caption")
        if len(alternatives) > 1 and tokens is not None:
            raise SampleError("its 'text' has several captions, and one 'tokens' for them all")
        captions += [Caption(one.encode(errors="replace").decode(), tokens) for one in alternatives]
    return tuple(captions)
