"""The converter's command line, which takes any source of the `images` recipe."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardyard_assets.convert.image_bytes import checked_format
from shardyard_assets.convert.sharding import (
    Members,
    ShardLimits,
    format_report,
    run_in_order,
    write_shards,
)
from shardyard_assets.export.clip_layout import ClipFolder, ClipMetadata, clip_folder
from shardyard_assets.export.output_folder import require_outside
from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import canonical_split, split_in_name, unread_row_warnings
from shardyard_assets.messages import first_few
from shardyard_assets.progress import LineProgress, Progress
from shardyard_assets.recipes.images.annotations import Annotator
from shardyard_assets.recipes.images.encoding import ImageFormat, encode_image
from shardyard_assets.recipes.images.sources import SourceOptions, list_source
from shardyard_assets.recipes.images.sources.python import torchvision_names
from shardyard_assets.recipes.images.sources.request import Task
from shardyard_assets.recipes.images.split_listing import with_lines_as_captions, with_warnings
from shardyard_assets.recipes.images.summary import (
    LabelSummary,
    resolve_classes,
    without_annotations,
)
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.source_text import ASSUMED_ENCODINGS, SET_ENCODING, encoding_warnings
from shardyard_store.errors import (
    SampleError,
    ShardyardError,
    SourceError,
    UsageError,
    nearest_hint,
)
from shardyard_store.errors.messages import Lines, as_lines
from shardyard_store.formats.images import decoding as images
from shardyard_store.releases.store import Store

_MAX_SHOWN = 20
_Outcome = tuple[Members, bool] | str
"""A sample's tar members and whether its image was a JPEG, or the reason it is rejected."""


def get_parser_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Convert a dataset for CLIP_benchmark.")
    add = parser.add_argument
    add("--dataset", "-d", required=True, help="a source of the images recipe, or a known name")
    add("--split", "-s", default="test")
    add("--dataset-root", "-r", default="data", help="where a named dataset keeps its files")
    add("--output", "-o", required=True, help="the folder to write to")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--retrieval", action="store_true", help="the samples have captions")
    task.add_argument("--multilabel", action="store_true", help="each sample has several labels")
    add("--image-format", default="webp", help="webp (lossless), png, jpg or keep")
    add("--max-count", default=10_000, type=int, help="maximum samples in a shard")
    add("--max-size", default=1_000_000_000, type=int, help="bytes after which a shard ends")
    add("--encoding", help="the encoding of text that is not Unicode, such as cp1250")
    return parser.parse_args(argv)


def main() -> None:
    try:
        run(get_parser_args())
    except ShardyardError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def run(args: argparse.Namespace) -> None:
    """Convert one split, given the arguments from `get_parser_args`."""
    print(convert_source(args, LineProgress(partial(print, file=sys.stderr))))


def convert_source(args: argparse.Namespace, progress: Progress) -> str:
    """Convert one split, and return a report for the user."""
    if args.retrieval and args.multilabel:
        raise UsageError("--retrieval and --multilabel exclude each other.")
    task: Task | None = "retrieval" if args.retrieval else "multilabel" if args.multilabel else None
    image_format: ImageFormat = (
        "keep" if args.image_format == "keep" else checked_format(args.image_format, "keep")
    )
    limits, split = ShardLimits(args.max_count, args.max_size), args.split
    encoding = getattr(args, "encoding", None)  # CLIP_benchmark's own arguments lack it
    try:
        options = SourceOptions(
            task=task, dataset_root=os.fspath(args.dataset_root), encoding=encoding
        )
    except ValueError:
        raise UsageError(
            f"--encoding {encoding} should name a text encoding, such as cp1250."
        ) from None
    source = SplitSource(
        split, _resolve_source(os.fspath(args.dataset).replace("{split}", split)), Path.cwd()
    )
    require_outside(Path(args.output), source.location)
    with clip_folder(Path(args.output), [split]) as layout:
        listing = with_warnings(_list_inputs(source, options, layout, progress), split)
        if args.retrieval:
            listing = with_lines_as_captions(listing)
        summary = _summarise(listing, task, layout)
        metadata = ClipMetadata(summary["task"], summary["classes"], summary["templates"])
        layout.require_compatible(metadata)
        is_annotated = "unannotated" not in summary
        annotator = Annotator(summary if is_annotated else without_annotations(), by_line=True)
        samples = _EncodedSamples(listing.inputs, annotator, image_format, layout.drafts)
        with progress.stage("converting", len(listing.inputs), "samples") as advance:
            count = write_shards(samples, layout, split, limits, advance)
        lines = [format_report(layout, count, layout.commit(metadata), metadata)]
    lines += [*listing.warnings, *unread_row_warnings([listing.facts])]
    lines += encoding_warnings(listing.facts.get(ASSUMED_ENCODINGS, {}), "pass --encoding")
    named = split_in_name(Path(source.location).name) or ""
    if "division" not in listing.facts and canonical_split(named) not in (
        None,
        canonical_split(split),
    ):
        lines.append(f"The source is named like the split '{named}'. If so, pass --split {named}.")
    if listing.passed_over:
        lines.append(f"Skipped, as they are not samples: {first_few(listing.passed_over, 1)}.")
    if guessed := samples.guessed:
        lines.append(
            f"The range of {len(guessed):,} of the images was guessed from their own values, such "
            f"as 0..{guessed[min(guessed)]} for {min(guessed)}. To give all one scale, use "
            "`shardyard build` with `pixel_range`, and then `shardyard export`."
        )
    before, after = samples.jpeg_bytes_in, samples.jpeg_bytes_out
    if after > 1.5 * before > 0:
        lines.append(
            f"The JPEGs grew to {after / before:.1f} times their size. "
            "--image-format keep copies them as they are."
        )
    return as_lines(*lines)


def _resolve_source(dataset: str) -> str:
    """Turn `--dataset` into a source.

    A bare name goes to CLIP_benchmark if that is installed, as it has class names and templates.
    """
    if os.path.exists(os.path.expanduser(dataset)) or re.search(r"[:.*?\[{]|^[/~]", dataset):
        return dataset
    top, slash, _ = dataset.partition("/")
    if slash and top not in ("wds", "tfds", "vtab", "sugar_crepe"):
        raise UsageError(f"There is no file or folder '{dataset}'. Correct --dataset.")
    # CLIP_benchmark can build ImageNet-W only from a model's own transform.
    if find_spec("clip_benchmark") and dataset != "imagenet-w":
        return f"clip_benchmark:{dataset}"
    if dataset.lower() in torchvision_names.NAMES:
        return f"torchvision:{dataset}"
    raise UsageError(
        f"There is no file or folder '{dataset}', and no torchvision dataset of that name. "
        f"{nearest_hint(dataset, torchvision_names.NAMES)} For CLIP_benchmark's other names, "
        "install clip-benchmark."
    )


def _list_inputs(
    source: SplitSource, options: SourceOptions, layout: ClipFolder, progress: Progress
) -> Listing:
    stored = Store(layout.drafts / "store").dataset("source")
    try:
        listing = list_source(
            source, SourceAccess(stored, progress, may_fetch=True), options, pick_split=True
        )
    except SourceError as error:
        raise _with_catalog_hint(error) from error
    target = (layout.root / source.split).resolve()
    for folder in {os.path.dirname(each.file.path) for each in listing.inputs if each.file}:
        if Path(folder).resolve().is_relative_to(target):
            raise UsageError(
                f"{target} holds the source, which is never written to. Change --output."
            )
    return listing


def _summarise(listing: Listing, task: Task | None, layout: ClipFolder) -> dict[str, Any]:
    labelled, facts = LabelSummary.of(listing.inputs), dict(listing.facts)
    # A split that lacks a class must still number its classes as the existing splits do.
    shared = layout.shared_classes()
    names = {label for label in labelled.labels if isinstance(label, str)}
    if shared and not facts.get("classes") and names <= set(shared):
        facts["given_classes"] = shared
    # The default template must not replace the templates of the existing splits.
    facts["templates"] = facts.get("templates") or layout.shared_templates() or None
    if not task and labelled.labels:  # captions are used only with --retrieval, or if alone
        task = "multilabel" if "labels" in labelled.fields else "classification"
    return resolve_classes(task if listing.inputs else "none", {"": labelled}, {"": facts})


def _with_catalog_hint(error: SourceError) -> SourceError:
    """If an error suggests `params`, add that this command has no flags for them."""
    if SET_ENCODING in str(error):
        return SourceError(Lines(str(error).replace(SET_ENCODING, "pass --encoding")))
    if "`params`" not in str(error):
        return error
    return SourceError(
        str(error) + " Those are set in a catalog: use `shardyard init`, `build` and `export`."
    )


class _EncodedSamples:
    """Yields each input's tar members. Rejects are raised together at the end, to list them all."""

    def __init__(
        self, inputs: Sequence[Input], annotator: Annotator, image_format: ImageFormat, folder: Path
    ) -> None:
        self._inputs = inputs
        self._annotator = annotator
        self._format = image_format
        self._job = ShardJob(inputs, {}, folder, lambda count: None)
        self.jpeg_bytes_in = self.jpeg_bytes_out = 0
        """The total size of the source's JPEGs, before and after conversion."""
        self.guessed: dict[str, int] = {}
        """The value that was guessed to be white in each source file that needed a guess."""

    def __iter__(self) -> Iterator[Members]:
        rejects = []
        outcomes: Iterator[_Outcome] = run_in_order(partial(self._encode, x) for x in self._inputs)
        for each, outcome in zip(self._inputs, outcomes, strict=True):
            if isinstance(outcome, str):
                rejects.append(
                    f"  {each.source}: {outcome}" + f" ({each.origin})" * bool(each.origin)
                )
            elif not rejects:
                members, was_jpeg = outcome
                self.jpeg_bytes_in += was_jpeg * each.size
                self.jpeg_bytes_out += was_jpeg * sum(map(len, members.values()))
                yield members
        if rejects:
            more = [f"  and {len(rejects) - _MAX_SHOWN:,} more"] * (len(rejects) > _MAX_SHOWN)
            raise SourceError(
                as_lines(
                    f"{len(rejects):,} of {len(self._inputs):,} samples cannot be converted, so "
                    "nothing was written.",
                    *rejects[:_MAX_SHOWN],
                    *more,
                    "Fix or remove them, or use `shardyard build` with `max_rejected`, and then "
                    "`shardyard export`.",
                )
            )

    def _encode(self, each: Input) -> _Outcome:
        if each.problem:
            return each.problem
        try:
            annotation = self._annotator.annotate(each.fields)
            image = encode_image(data := self._job.read(each), self._format)
        except SampleError as error:
            return str(error)
        if image.assumed_max:
            self.guessed[each.source] = image.assumed_max
        return {image.suffix: image.data, **annotation.members}, images.image_format(data) == "jpg"
