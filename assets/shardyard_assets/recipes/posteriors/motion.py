"""Reading a HumanML3D or KIT folder: clips, caption files, and a list of ids for each split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.inputs.split_names import canonical_split, choose_split
from shardyard_assets.inputs.walking import file_input, normalize_name, source_file, visible
from shardyard_assets.recipes.job import ShardJob, file_of
from shardyard_assets.recipes.model_step.samples import SampleSource
from shardyard_assets.recipes.posteriors.captions import CaptionLine, parse_line, split_lines
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import EncoderInput
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.posteriors.record import Caption
from shardyard_store.hashing import hash_json
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode_text

CLIPS, TEXTS = "new_joint_vecs", "texts"

_KIT_FEATURES = 251
_KIT_MIN_FRAMES, _MIN_FRAMES = 24, 40


def motion_root(path: Path) -> Path | None:
    """The dataset's folder, if `path` is that folder, or a split list in it or one level below."""
    folders = path.parents[:2] if path.is_file() else [path]
    return next((folder for folder in folders if (folder / CLIPS).is_dir()), None)


def split_lists(folder: Path) -> dict[str, Path]:
    """The id lists by split, without `train_val.txt` and `all.txt`, which are unions of splits."""
    return {p.stem: p for p in visible(folder) if p.suffix == ".txt" and canonical_split(p.stem)}


def list_clips(
    root: Path, path: Path, split: str, params: PosteriorsParams, cache: SourceCache
) -> Listing:
    """List one split's clips. `path` is either `root` or the split's id list."""
    text = SourceText(cache, params.encoding)
    lists = split_lists(path.parent if path.is_file() else root)
    present = [each.stem for each in visible(root / CLIPS) if each.suffix == ".npy"]
    passed_over = []
    if split_list := _find_split_list(path, split, lists):
        ids = [
            (name, f"{split_list.name}, line {number}") for number, name in _ids(split_list, text)
        ]
        if canonical_split(split) == "train":  # report unlisted clips only once
            listed = {
                name for each in (split_list, *lists.values()) for _, name in _ids(each, text)
            }
            passed_over = [normalize_name(f"{CLIPS}/{n}.npy") for n in present if n not in listed]
    else:
        ids = [(name, "") for name in present]
    clips = [
        file_input(normalize_name(n), root, f"{CLIPS}/{n}.npy", {}, origin) for n, origin in ids
    ]
    captions = [file_input(normalize_name(n), root, f"{TEXTS}/{n}.txt", {}) for n, _ in ids]
    # Workers parse the captions. Here they are only decoded, to find those that are not Unicode.
    files = {each.source: each.file for each in captions if each.file}
    decoded = text.parsed_many(files, lambda _: None, "motion captions", 1)
    legacy = {name for name, each in decoded.items() if each.error or each.legacy_encoding}
    inputs = [
        _with_captions(clip, each, cache, params.encoding if each.source in legacy else None)
        for clip, each in zip(clips, captions, strict=True)
    ]
    facts = {"normalization": _normalization(root, cache)} if params.normalize else {}
    return text.report(Listing(inputs, passed_over, facts))


def read_clips(job: ShardJob, params: PosteriorsParams) -> Iterator[EncoderInput]:
    """Yield each clip that has whole-clip captions, and a segment for each caption with times."""
    given = job.summary.get("normalization", {"mean": 0, "std": 1})
    mean, std = (np.array(given[name], np.float32) for name in ("mean", "std"))
    for clip in job.inputs():
        try:
            frames = _frames(job.read(clip), mean.size if mean.ndim else None)
            _require_length("it", frames, params)
        except SampleError as error:
            job.reject(clip.key, clip.source, str(error))
            continue
        values = ((frames - mean) / std).astype(np.float32)
        lines, digest = _caption_lines(clip, job), job.digest(clip)
        if whole := tuple(line.caption for line in lines.values() if line.start == line.end == 0):
            yield _encoder_input(SampleSource(clip.key, clip.source, digest), values, whole)
        for key, number, span in _segments(clip.key, lines, params.fps):
            try:
                _require_length(f"line {number}: its segment", values[span], params)
            except SampleError as error:
                job.reject(key, _caption_file_name(clip), str(error))
                continue
            origin = SampleSource(key, clip.source, hash_json([digest, span.start, span.stop]))
            yield _encoder_input(origin, values[span], (lines[number].caption,))


def _encoder_input(
    origin: SampleSource, values: npt.NDArray[np.float32], captions: tuple[Caption, ...]
) -> EncoderInput:
    inputs = {"values": values, "frames": len(values)}
    return EncoderInput(origin, origin.content_hash, lambda: inputs.copy, captions)


def _find_split_list(path: Path, split: str, lists: Mapping[str, Path]) -> Path | None:
    """The split's id list. None if the folder has no lists, so that all its clips are `train`."""
    for split_list in (path, path / f"{split}.txt"):
        if split_list.is_file():
            return split_list
    if lists:
        return lists[choose_split(split, lists, path)]
    if split != "train":
        raise SourceError(
            f"{path} has no {split}.txt. Write the split's ids into it, one per line."
        )
    return None


def _ids(path: Path, text: SourceText) -> Sequence[tuple[int, str]]:
    """The clip ids in a split list, each with its line number."""

    def parse(content: str) -> list[tuple[int, str]]:
        lines = enumerate(split_lines(content), 1)
        return [(number, line.strip()) for number, line in lines if line.strip()]

    ids: list[tuple[int, str]] = text.parsed(path, parse, "clip ids", 1)
    return ids


def _with_captions(clip: Input, captions: Input, cache: SourceCache, encoding: str | None) -> Input:
    """Add the caption file's hash to the clip's fields, and `encoding` if that file needs one."""
    if clip.problem:
        return clip
    if captions.file is None:
        return clip._replace(source=captions.source, file=None, problem=captions.problem)
    fields = {"captions": cache.known(captions.file)}
    return clip._replace(fields=fields | {"encoding": encoding} if encoding else fields)


def _normalization(root: Path, cache: SourceCache) -> dict[str, list[float]]:
    found = {}
    for name in ("mean", "std"):
        path = root / f"{name.title()}.npy"
        if not path.is_file():
            raise SourceError(
                f"{path} does not exist. Copy it there, or set `normalize: false` in `params` if "
                "the encoder takes features as they are."
            )
        found[name] = cache.parsed(source_file(path), partial(_vector, path), "vector", 1)
    if len(found["mean"]) != len(found["std"]):
        raise SourceError(f"Mean.npy and Std.npy in {root} differ in length. Restore them.")
    if (minimum := min(found["std"])) <= 0:
        raise SourceError(
            f"{root / 'Std.npy'} is {minimum:g} at {found['std'].index(minimum)}. Put 1 there."
        )
    return found


def _vector(path: Path) -> list[float]:
    try:
        values = decode_npy(path.read_bytes()).squeeze()
    except OSError as error:
        raise unreadable_error(path, error) from error
    except SampleError as error:
        raise SourceError(f"{path}: {error}. Restore it.") from None
    if values.ndim != 1 or values.dtype.kind != "f" or not np.isfinite(values).all():
        raise SourceError(f"{path} should hold one finite float for each feature. Restore it.")
    return [float(value) for value in values]


def _frames(data: bytes, features: int | None) -> npt.NDArray[Any]:
    frames = decode_npy(data)
    if frames.dtype.kind != "f" or frames.ndim != 2 or features not in (None, frames.shape[1]):
        raise SampleError(
            f"its array is {frames.dtype} {frames.shape}, "
            f"not floats of the shape (frames, {features or 'features'})"
        )
    if len(bad := np.flatnonzero(~np.isfinite(frames).all(axis=1))):
        raise SampleError(f"it holds NaN or infinity, first in frame {bad[0]}")
    return frames


def _require_length(subject: str, frames: npt.NDArray[Any], params: PosteriorsParams) -> None:
    count, features = frames.shape
    minimum = params.min_frames or (_KIT_MIN_FRAMES if features == _KIT_FEATURES else _MIN_FRAMES)
    if count < minimum:
        raise SampleError(f"{subject} has {count} frames, and `min_frames` is {minimum}")
    if count > params.max_frames:
        raise SampleError(f"{subject} has {count} frames, and `max_frames` is {params.max_frames}")


def _caption_file_name(clip: Input) -> str:
    return f"{TEXTS}/{clip.key}.txt"


def _caption_lines(clip: Input, job: ShardJob) -> dict[int, CaptionLine]:
    """Parse a clip's captions, by line number. A malformed line is rejected on its own."""
    name = _caption_file_name(clip)
    root = Path(file_of(clip).path).parents[clip.source.count("/")]
    file = source_file(root / name)
    data = job.read(Input(name, name, file, digest=clip.fields["captions"]))
    try:
        text = decode_text(data, clip.fields.get("encoding"))
        if not text.strip():
            raise ValueError("it holds no caption")
    except ValueError as error:
        job.reject(clip.key, name, str(error))
        return {}
    lines = {}
    for number, line in enumerate(split_lines(text), 1):
        try:
            if line.strip():
                # Concatenated files have a byte-order mark in the middle.
                lines[number] = parse_line(line.lstrip("\ufeff"))
        except ValueError as error:
            job.reject(f"{clip.key}_line{number}", name, f"line {number} is malformed: {error}")
    return lines


def _segments(
    clip: str, lines: Mapping[int, CaptionLine], fps: float
) -> Iterator[tuple[str, int, slice]]:
    """Yield the key, line number and frames of each timed caption.

    A key is made from the frame range, so that it does not change when other lines are edited.
    """
    seen: Counter[str] = Counter()
    for number, line in lines.items():
        if line.start or line.end:
            start, stop = int(line.start * fps), int(line.end * fps)
            seen[key := f"{clip}_{start}-{stop}"] += 1
            yield key if seen[key] == 1 else f"{key}_{seen[key]}", number, slice(start, stop)
