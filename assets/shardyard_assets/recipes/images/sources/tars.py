"""WebDataset tars as a source. Their images are read in place, without being extracted."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import is_image, normalize_name, source_file
from shardyard_assets.recipes.images.sources import extraction
from shardyard_assets.recipes.images.sources.class_names import COUNT_FILE, split_lines
from shardyard_assets.recipes.images.sources.columns import Columns, role_of
from shardyard_assets.recipes.images.sources.flat_folder import captions_in, undecodable_caption
from shardyard_assets.recipes.images.sources.labels import as_label
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.images.encoding import RAW_SUFFIX
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, explain_no_image
from shardyard_store.formats.tar.scan import scan_tar, split_name
from shardyard_store.formats.tar.writer import safe_key
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode


def holds_samples(names: Collection[str], *, alone: bool) -> bool:
    """Whether a tar with these members is a WebDataset shard, rather than an archived folder."""
    samples: dict[str, list[str]] = {}
    for key, suffix in filter(None, map(split_name, names)):
        samples.setdefault(key, []).append(suffix)
    with_image = [set(each) for each in samples.values() if _image_among(each)]
    if not with_image or 2 * len(with_image) <= sum(map(is_image, names)):
        return False  # dots inside the names break WebDataset's rule

    def mostly(*suffixes: str) -> bool:
        return 2 * sum(not each.isdisjoint(suffixes) for each in with_image) > len(with_image)

    if mostly("cls", "npy", "json", RAW_SUFFIX):
        return True
    if alone:  # unpacking gives the same samples, and also finds any splits or listing
        return False
    return mostly("txt") or (len(with_image) == len(samples) and not any("/" in k for k in samples))


def list_samples(request: SourceRequest) -> Listing:
    _require_all_shards(request)
    options = request.options
    found: list[tuple[str, Input]] = []
    for path, plain in zip(request.paths, extraction.plain_tars(request), strict=True):
        name, file = normalize_name(path.relative_to(request.root).as_posix()), source_file(plain)
        parse = partial(_parse, plain, path, options)
        variant = ("tar", 2, options.for_columns(), options.encoding)
        rows, assumed = request.parsed(plain, parse, *variant)
        for member, encoding in assumed.items():
            request.text.note(f"{member} in {path}", encoding)
        for key, member, span, digest, fields, problem in rows:
            span = span and (span[0], span[1])
            sample = Input(key, f"{name}/{member}", span and file, fields, span, digest, problem)
            found.append((extraction.stem_of(name), sample))
    named = options.label_column or options.caption_column
    if named and options.task != "none" and not any(each.fields for _, each in found):
        raise SourceError(
            f"No sample of {request.path} has a member '{named}', or such a field in its json. "
            "Correct the column's name in the dataset's `params`."
        )
    if len({each.key for _, each in found}) == len(found):
        return Listing([each for _, each in found])
    return Listing([each._replace(key=f"{safe_key(tar)}/{each.key}") for tar, each in found])


def _require_all_shards(request: SourceRequest) -> None:
    """Check the tars against CLIP_benchmark's `nshards.txt`, if the source is a whole folder."""
    stated = request.root / COUNT_FILE
    numbers = {path.stem for path in request.paths}
    if not stated.is_file() or numbers != {path.stem for path in request.root.glob("*.tar")}:
        return
    count = request.text.parsed(stated, lambda text: split_lines(text)[0].strip(), "shard count", 1)
    if count.isdecimal() and (
        int(count) != len(numbers) or numbers != set(map(str, range(int(count))))
    ):
        raise SourceError(
            f"{stated} counts {count} shards, but the tars beside it are not 0.tar to "
            f"{int(count) - 1}.tar. Restore what is missing, or remove what is left over."
        )


def _image_among(suffixes: Collection[str]) -> str | None:
    others = (each for each in suffixes if "." not in each and is_image(f".{each}"))
    return next((each for each in IMAGE_SUFFIXES if each in suffixes), next(others, None))


def _parse(
    plain: Path, shown: Path, options: SourceOptions
) -> tuple[list[Sequence[Any]], dict[str, str]]:
    """A row for each sample, and the encoding assumed for each member that is not Unicode."""
    rows: list[Sequence[Any]] = []
    assumed: dict[str, str] = {}
    index = scan_tar(plain, shown_as=str(shown)).index
    try:
        with open(plain, "rb", buffering=0) as file:
            for sample in index.to_pylist():
                key = sample["key"].removeprefix("./")
                spans = {m["suffix"]: (m["offset"], m["size"]) for m in sample["members"]}
                members = _Members(file.fileno(), spans, options.encoding)
                image = options.image_column or _image_among(spans)
                if image is None or image not in spans:
                    rows.append((key, key, None, "", {}, f"it has {explain_no_image(spans)}"))
                    continue
                try:
                    fields, problem = _fields(members, options, f"{shown}: {key}.json"), ""
                except SampleError as error:
                    fields, problem = {}, str(error)
                assumed |= {f"{key}.{s}": name for s, name in members.assumed.items()}
                digest = hash_bytes(members.read(image))
                rows.append((key, f"{key}.{image}", spans[image], digest, fields, problem))
    except OSError as error:
        raise unreadable_error(shown, error) from error
    return rows, assumed


class _Members:
    def __init__(
        self, descriptor: int, spans: Mapping[str, tuple[int, int]], encoding: str | None
    ) -> None:
        self.assumed: dict[str, str] = {}
        """By suffix, the encoding used for text that is not Unicode; '' if none could be."""
        self._encoding = encoding
        self._descriptor = descriptor
        self._spans = spans

    def __contains__(self, suffix: str) -> bool:
        return suffix in self._spans

    def read(self, suffix: str) -> bytes:
        offset, size = self._spans[suffix]
        return os.pread(self._descriptor, size, offset)

    def text(self, suffix: str) -> str:
        """Decode a member. Raises ValueError if that fails."""
        try:
            text, legacy_encoding = decode(self.read(suffix), self._encoding)
        except ValueError:
            self.assumed[suffix] = ""
            raise
        if legacy_encoding:
            self.assumed[suffix] = legacy_encoding
        return text

    def lines(self, suffix: str) -> list[str]:
        try:
            return captions_in(self.text(suffix))
        except ValueError as error:
            raise SampleError(undecodable_caption(error)) from error


def _fields(members: _Members, options: SourceOptions, where: str) -> dict[str, Any]:
    """A sample's annotation, from `cls`, `npy`, `txt` or the named members, or else from `json`."""
    fields: dict[str, Any] = {}
    task = options.implied_task
    if task not in ("retrieval", "none"):
        fields |= _labels(members, options)
    if task in (None, "retrieval") and (suffix := options.caption_column or "txt") in members:
        fields["captions"] = members.lines(suffix)
    if fields or task == "none" or "json" not in members:
        return fields
    return _from_json(members, options, where)


def _labels(members: _Members, options: SourceOptions) -> dict[str, Any]:
    # In a sample with a caption, an `npy` member is more likely an embedding than labels.
    has_vector = "cls" not in members and ("txt" not in members or options.task == "multilabel")
    suffix = options.label_column or ("npy" if has_vector else "cls")
    if suffix not in members:
        return {}
    if suffix != "npy":
        lines = members.lines(suffix)
        return {"label": as_label(" ".join(lines))} if lines else {}
    vector = decode_npy(members.read(suffix))
    if vector.ndim != 1 or not set(vector.tolist()) <= {0, 1}:
        raise SampleError("its npy is not a 0 or 1 for each class")
    return {"labels": list(map(int, vector))}


def _from_json(members: _Members, options: SourceOptions, where: str) -> dict[str, Any]:
    try:
        row = json.loads(members.text("json"))
    except ValueError as error:
        raise SampleError(f"its json is not JSON ({error})") from error
    named = {options.label_column, options.caption_column} - {None}
    names = [
        name
        for name in (row if isinstance(row, dict) else ())
        if name in named or role_of(name) in ("label", "caption")
    ]
    if not names or not named <= set(names):
        return {}
    usual = options.model_copy(update={"image_column": None, "key_column": None})
    return Columns.among(["image", *names], ["image"], usual, where).fields(row)
