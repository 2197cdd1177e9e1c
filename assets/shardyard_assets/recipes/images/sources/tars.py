"""WebDataset tars as a source. Their images are read in place, without being extracted."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import is_image, normalize_name, source_file
from shardyard_assets.recipes.images.sources import extraction, metadata
from shardyard_assets.recipes.images.sources.class_names import COUNT_FILE, split_lines
from shardyard_assets.recipes.images.sources.columns import NoAnnotationError, annotation_in
from shardyard_assets.recipes.images.sources.flat_folder import captions_in, undecodable_caption
from shardyard_assets.recipes.images.sources.labels import as_label
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.images.sources.tar_captions import (
    MULTILINE,
    is_retrieval_set,
    with_whole_caption,
)
from shardyard_assets.spilling.containers import SpillList, repeated, spill_sorted
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.images.encoding import RAW_SUFFIX
from shardyard_store.formats.npy import decode_npy
from shardyard_store.formats.tar.index import IMAGE_SUFFIXES, MAX_SUFFIXES, explain_no_image
from shardyard_store.formats.tar.metadata import find_metadata, parse_metadata
from shardyard_store.formats.tar.scan import scan_open_tar, split_name
from shardyard_store.formats.tar.writer import safe_key
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode


class _Row(NamedTuple):
    """One sample of a tar, as the cache holds it."""

    key: str
    member: str
    span: Sequence[int] | None
    digest: str = ""
    fields: Mapping[str, Any] = {}
    problem: str = ""
    text: str = ""
    """The whole text of its captions, if that has several lines."""
    metadata: Sequence[Any] | None = None
    """The offset, size and hash of its `json` member."""


def named_members(options: SourceOptions) -> list[str]:
    """The suffixes that the user's column names would be in a tar."""
    names = (options.image_column, options.label_column, options.caption_column)
    return [_as_suffix(name) for name in names if name]


def holds_samples(names: Collection[str], *, alone: bool, named: Collection[str] = ()) -> bool:
    """Whether a tar with these members is a WebDataset shard, rather than an archived folder.

    `named` are the `named_members`. If most samples have one, that settles it.
    """
    members = groupby(spill_sorted(filter(None, map(split_name, names))), itemgetter(0))
    samples = SpillList((key, {suffix for _, suffix in each}) for key, each in members)
    if 2 * sum(not each.isdisjoint(named) for _, each in samples) > len(samples):
        return True
    with_image = SpillList(each for _, each in samples if _image_among(each))
    if not with_image or 2 * len(with_image) <= sum(map(is_image, names)):
        return False  # dots inside the names break WebDataset's rule

    def mostly(*suffixes: str) -> bool:
        return 2 * sum(not each.isdisjoint(suffixes) for each in with_image) > len(with_image)

    if mostly("cls", "npy", "json", RAW_SUFFIX):
        return True
    if alone:  # unpacking gives the same samples, and also finds any splits or listing
        return False
    return mostly("txt") or (
        len(with_image) == len(samples) and not any("/" in k for k, _ in samples)
    )


def list_samples(request: SourceRequest) -> Listing:
    _require_all_shards(request)
    options = request.options
    inputs: SpillList[Input] = SpillList()
    by_tar: list[tuple[str, Sequence[Input]]] = []
    unused: set[str] = set()
    for path, plain in zip(request.paths, extraction.plain_tars(request), strict=True):
        name, file = normalize_name(path.relative_to(request.root).as_posix()), source_file(plain)
        parse = partial(_parse, plain, path, options)
        variant = ("tar", 4, options.for_columns(), options.encoding)
        rows, assumed, unread = request.parsed(plain, parse, *variant)
        unused.update(unread)
        for member, encoding in assumed.items():
            request.text.note(f"{member} in {path}", encoding)
        by_line = is_retrieval_set(path, request)
        first = len(inputs)
        for row in map(_Row._make, rows):
            fields = row.fields
            if row.text and not by_line:
                fields = with_whole_caption(fields, row.text)
            sample = Input(row.key, f"{name}/{row.member}", None, fields, problem=row.problem)
            if row.span:
                span = row.span[0], row.span[1]
                sample = sample._replace(file=file, span=span, digest=row.digest)
            if row.metadata:
                sample = metadata.with_stored_metadata(sample, file, row.metadata)
            inputs.append(sample)
        by_tar.append((safe_key(extraction.stem_of(name)), inputs[first:]))
    _require_named_members(inputs, unused, request)
    if not options.key_column and repeated(each.key for each in inputs):
        inputs = SpillList(x._replace(key=f"{tar}/{x.key}") for tar, own in by_tar for x in own)
    return Listing(_with_one_kind_of_captions(inputs), warnings=_unused_warnings(unused, request))


def _with_one_kind_of_captions(inputs: Sequence[Input]) -> Sequence[Input]:
    """If some samples have lists of captions, lines must separate captions throughout the split."""
    if all(len(each.fields.get("captions", ())) < 2 for each in inputs):
        return inputs
    return SpillList(
        each._replace(fields={k: v for k, v in each.fields.items() if k != MULTILINE})
        for each in inputs
    )


def _require_named_members(
    inputs: Sequence[Input], unused: Collection[str], request: SourceRequest
) -> None:
    options = request.options
    advice = "Correct the column's name in the dataset's `params`."
    if unused:
        advice = f"Its other members are {_quoted(unused)}. {advice}"
    if options.image_column and inputs and not any(each.file for each in inputs):
        raise SourceError(
            f"No sample of {request.path} has a member '{options.image_column}'. {advice}"
        )
    usable = {frozenset(each.fields) for each in inputs if not each.problem}
    for named, fields, tasks in (
        (options.label_column, {"label", "labels"}, (None, "classification", "multilabel")),
        (options.caption_column, {"captions"}, (None, "retrieval")),
    ):
        is_wanted = named and options.task in tasks
        if is_wanted and usable and all(map(fields.isdisjoint, usable)):
            raise NoAnnotationError(
                f"No sample of {request.path} has a member '{named}', or a value for such a field "
                f"in its json. {advice}"
            )


def _unused_warnings(unused: Collection[str], request: SourceRequest) -> list[str]:
    """Name the members that the release drops, but for annotations that `task` leaves out."""
    if request.options.implied_task:
        unused = [suffix for suffix in unused if suffix not in ("cls", "txt")]
    warning = (
        f"The members {_quoted(unused)} of {request.title} are not kept. Name one as "
        "`label_column` or `caption_column`, or use the `tars` recipe, which keeps them all."
    )
    return [warning] if unused else []


def _quoted(suffixes: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(suffixes)[:8])) + ", ..." * (len(suffixes) > 8)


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


def _as_suffix(name: str) -> str:
    return name.lower().removeprefix(".")


def _parse(
    plain: Path, shown: Path, options: SourceOptions
) -> tuple[list[_Row], dict[str, str], list[str]]:
    """A row for each sample, the encodings assumed for members, and the suffixes left unread."""
    rows = []
    assumed: dict[str, str] = {}
    unread: set[str] = set()
    try:
        with open(plain, "rb", buffering=0) as file:
            for sample in scan_open_tar(file.fileno(), str(shown)).index.to_pylist():
                key = sample["key"].removeprefix("./")
                spans = {m["suffix"]: (m["offset"], m["size"]) for m in sample["members"]}
                members = _Members(file.fileno(), spans, options.encoding)
                row = _row(key, members, options, f"{shown}: {key}.json")
                if options.key_column and not row.problem:
                    row = _with_named_key(row, members, options.key_column, shown)
                rows.append(row)
                assumed |= {f"{key}.{s}": name for s, name in members.assumed.items()}
                if not row.problem or options.image_column:
                    unread |= members.unread
    except OSError as error:
        raise unreadable_error(shown, error) from error
    return rows, assumed, sorted(unread)[:MAX_SUFFIXES]


def _row(key: str, members: "_Members", options: SourceOptions, where: str) -> _Row:
    spans = members.spans
    if options.image_column:
        if (image := _as_suffix(options.image_column)) not in spans:
            return _Row(key, key, None, problem=f"it has no member '{image}'")
    elif not (image := _image_among(spans) or _only_dotted_image(spans, options)):
        return _Row(key, key, None, problem=f"it has {explain_no_image(spans)}")
    row = _Row(key, f"{key}.{image}", spans[image], hash_bytes(members.read(image)))
    try:
        fields, text = _annotation(members, options, where)
    except SampleError as error:
        return row._replace(problem=str(error))
    if not (suffix := find_metadata(spans)):
        return row._replace(fields=fields, text=text)
    member = members.read(suffix)
    if not member.isascii() and member.decode(errors="ignore").encode() != member:
        with suppress(ValueError, SampleError):  # the build rejects it, if it keeps metadata
            converted = {metadata.INLINE: parse_metadata(members.text(suffix))}
            return row._replace(fields=fields | converted, text=text)
    return row._replace(fields=fields, text=text, metadata=(*spans[suffix], hash_bytes(member)))


def _with_named_key(row: _Row, members: "_Members", name: str, tar: Path) -> _Row:
    """Take the key from the member `name`, or else from that field of the `json` member."""
    value = None
    try:
        if _as_suffix(name) in members:
            value = members.text(_as_suffix(name))
        elif suffix := find_metadata(members.spans):
            described = parse_metadata(members.text(suffix))
            value = described.get(name) if isinstance(described, dict) else None
    except (ValueError, SampleError) as error:
        return row._replace(problem=f"its '{name}' cannot be read: {error}")
    if isinstance(value, str | int) and (key := str(value).strip()):
        return row._replace(key=safe_key(key))
    if name in ("key", "__key__"):  # WebDataset's own
        return row
    raise SourceError(
        f"{row.key} in {tar} has no member '{name}', and no value for such a field in its json. "
        "Correct or remove `key_column` in the dataset's `params`."
    )


def _only_dotted_image(suffixes: Collection[str], options: SourceOptions) -> str:
    """The suffix of the one image, such as `input.jpg`, beside a member that the user names."""
    found = list(filter(is_image, suffixes))
    is_named = any(name in suffixes for name in named_members(options))
    return found[0] if is_named and len(found) == 1 else ""


class _Members:
    def __init__(
        self, descriptor: int, spans: Mapping[str, tuple[int, int]], encoding: str | None
    ) -> None:
        self.assumed: dict[str, str] = {}
        """By suffix, the encoding used for text that is not Unicode; '' if none could be."""
        self._encoding = encoding
        self._descriptor = descriptor
        self.spans = spans
        self.unread = set(spans)

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.spans

    def read(self, suffix: str) -> bytes:
        self.unread.discard(suffix)
        offset, size = self.spans[suffix]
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

    def annotation(self, suffix: str) -> str:
        """Decode a label or caption. Raises SampleError if that fails."""
        try:
            return self.text(suffix)
        except ValueError as error:
            raise SampleError(undecodable_caption(error)) from error


def _annotation(
    members: _Members, options: SourceOptions, where: str
) -> tuple[dict[str, Any], str]:
    """A sample's fields, from `cls`, `npy`, `txt` or the named members, or else from `json`.

    Also returns the text of its captions, if that has several lines.
    """
    fields: dict[str, Any] = {}
    task, whole = options.implied_task, ""
    if task not in ("retrieval", "none"):
        fields |= _labels(members, options)
    suffix = _as_suffix(options.caption_column or "txt")
    if task in (None, "retrieval") and suffix in members:
        fields["captions"] = captions_in(text := members.annotation(suffix))
        whole = text if len(fields["captions"]) > 1 else ""
    if not fields and task != "none" and (described := find_metadata(members.spans)):
        fields = _from_json(members, described, options, where)
        if len(captions := fields.get("captions", ())) == 1 and captions_in(captions[0])[1:]:
            whole = captions[0]
    return fields, whole


def _labels(members: _Members, options: SourceOptions) -> dict[str, Any]:
    # In a sample with a caption, an `npy` member is more likely an embedding than labels.
    has_vector = "cls" not in members and ("txt" not in members or options.task == "multilabel")
    suffix = _as_suffix(options.label_column or ("npy" if has_vector else "cls"))
    if suffix not in members:
        return {}
    if suffix.rpartition(".")[2] != "npy":
        lines = captions_in(members.annotation(suffix))
        return {"label": as_label(" ".join(lines))} if lines else {}
    vector = decode_npy(members.read(suffix))
    if vector.ndim != 1 or not set(vector.tolist()) <= {0, 1}:
        raise SampleError("its npy is not a 0 or 1 for each class")
    return {"labels": list(map(int, vector))}


def _from_json(
    members: _Members, suffix: str, options: SourceOptions, where: str
) -> dict[str, Any]:
    try:
        row = parse_metadata(members.text(suffix))
    except ValueError as error:
        raise SampleError(f"its json is not JSON ({error})") from error
    return annotation_in(row, options, where)
