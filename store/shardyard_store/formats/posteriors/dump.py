"""Legacy dump folders: a `.pt` file for each sample, and perhaps `meta_info.pt`.

What the layout has no place for goes under the key `shardyard`, which other readers pass by.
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

_NO_SAMPLES = (META_FILE, "preprocess_config.pt")
_OURS = "shardyard"
_LARGEST_LOGVAR = 170
"""Above it, a draw can overflow float32."""


@dataclass(frozen=True)
class Meta:
    config: Any = field(default_factory=dict)
    exported: tuple[str, ...] = ()
    """The files that `shardyard export` put into the folder."""
    whole: bool = True
    """False while an export is replacing them."""


def sample_names(folder: Path) -> list[str]:
    """In string order: 1, 10, 2. Hidden files, such as those that macOS adds, are no samples."""
    return [n for n in list_folder(folder) if n.endswith(SUFFIX) and n not in _NO_SAMPLES]


def split_folder(folder: Path, split: str) -> Path:
    """The subfolder of the split's name if that is a dump, else the folder itself."""
    if sample_names(folder / split):
        return folder / split
    return folder


def file_name(key: str) -> str:
    """A name that `sample_names` finds, and that no other key has."""
    name = quote(key, safe="") + SUFFIX
    return f"%{ord(name[0]):02X}{name[1:]}" if name[0] == "." or name in _NO_SAMPLES else name


def read_meta(folder: Path) -> Meta:
    path = folder / META_FILE
    try:
        saved = _loaded(path.read_bytes())
    except FileNotFoundError:
        return Meta()
    except OSError as error:
        raise unreadable_error(path, error) from error
    except SampleError as error:
        raise SourceError(
            f"{path} is refused: {error}. Save it again with plain values, or move it away."
        ) from None
    return Meta(saved.get("config", {}), **saved.get(_OURS, {}))


def read_config(folder: Path) -> Any:
    meta = read_meta(folder)
    if not meta.whole:
        raise SourceError(f"The export to {folder} was cut short. Run `shardyard export` again.")
    return meta.config


def encode_meta(meta: Meta) -> bytes:
    return _saved({"config": meta.config, _OURS: {"exported": meta.exported, "whole": meta.whole}})


def decode_sample(data: bytes, key: str) -> Posterior:
    """In float32. A file with no draw gets one. Raises SampleError with the cause."""
    saved = {name: value for name, value in _loaded(data).items() if value is not None}
    needed = ["m_len", "text", *(["mean", "logvar"] if saved.keys() & {"mean", "logvar"} else [])]
    if missing := [name for name in needed if name not in saved]:
        raise SampleError(f"it has no '{missing[0]}'")
    latent, moments = _latents(saved, key)
    length, ours = _length(saved["m_len"]), saved.get(_OURS, {})
    captions = _captions(saved["text"])
    # If `text` was edited after an export, the captions that were kept beside it are out of date.
    if "texts" in ours and (exported := _captions(ours["texts"]))[:1] == captions:
        captions = exported
    steps, frames = min(length, len(latent)), ours.get("frames", length)
    return Posterior(latent, moments, steps, frames, captions, clamped=length > steps)


def other_channels(found: int, usual: int | None) -> str:
    """The cause for refusing a sample that is fine on its own."""
    return f"it has {found} channels, and the other files have {usual}"


def encode_sample(posterior: Posterior) -> bytes:
    """`m_len` counts latent steps, since the layout's readers make their masks from it."""
    import torch

    arrays = {"sample": posterior.latent}
    if posterior.moments:
        arrays |= posterior.moments._asdict()
    saved: dict[str, Any] = {name: torch.tensor(array) for name, array in arrays.items()}
    ours: dict[str, Any] = {}
    if posterior.length is not None:
        saved["m_len"], ours["frames"] = posterior.length, posterior.frames
    if posterior.captions:
        ours["texts"] = [
            text if tokens is None else {"caption": text, "tokens": tokens}
            for text, tokens in posterior.captions
        ]
        saved["text"] = ours["texts"][0]
    if posterior.label is not None:
        saved["label"] = torch.tensor(posterior.label)
    return _saved(saved | {_OURS: ours})


def _loaded(data: bytes) -> dict[Any, Any]:
    saved = load_plain(data)
    if not isinstance(saved, dict):
        raise SampleError(f"it holds a {type(saved).__name__}, not a dict")
    return saved


def _saved(value: object) -> bytes:
    import torch

    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _latents(saved: Mapping[str, Any], key: str) -> tuple[Floats, Moments | None]:
    drawn = "sample" if "sample" in saved else "z"
    arrays = {n: _steps(n, saved[n]) for n in (drawn, "mean", "logvar") if n in saved}
    if not arrays:
        raise SampleError("it has neither 'sample' nor 'z', nor 'mean' and 'logvar'")
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"'{name}' {array.shape}" for name, array in arrays.items())
        raise SampleError(f"its shapes differ: {shapes}")
    if "mean" not in arrays:
        return arrays[drawn], None
    moments = Moments(arrays["mean"], arrays["logvar"])
    if (largest := moments.logvar.max()) > _LARGEST_LOGVAR:
        raise SampleError(f"its 'logvar' reaches {largest:g}, at which no draw is finite")
    return arrays[drawn] if drawn in arrays else moments.draw(key), moments


def _steps(name: str, value: Any) -> Floats:
    """A copy with no gradient, and without the batch that it may have been a slice of."""
    import torch

    if isinstance(value, torch.Tensor):
        if not value.is_floating_point() or value.layout != torch.strided or value.is_meta:
            raise SampleError(f"its '{name}' ({value.dtype}) is no dense tensor of floats")
        value = value.float().numpy(force=True)
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        raise SampleError(f"its '{name}' ({type(value).__name__}) is no tensor of floats")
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
        several = text if isinstance(text, list) and text else [text]
        if not all(isinstance(one, str) for one in several):
            raise SampleError(f"its 'text' holds {text!r:.40}, which is no caption")
        if len(several) > 1 and tokens is not None:
            raise SampleError("its 'text' has several captions, and one 'tokens' for them all")
        captions += [Caption(one.encode(errors="replace").decode(), tokens) for one in several]
    return tuple(captions)
