"""Convert a Python dataset of (image, label) or (image, captions) pairs."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.convert.image_bytes import Format, ImageEncoder, checked_format, path_to_bytes
from shardyard_assets.convert.sharding import (
    Members,
    ShardLimits,
    format_report,
    run_in_order,
    write_shards,
)
from shardyard_assets.export.clip_layout import ClipMetadata, clip_folder
from shardyard_assets.progress import LineProgress, Progress
from shardyard_assets.recipes.images.annotations import captioned, several_classes, single_class
from shardyard_assets.recipes.images.sources.class_names import template_problem
from shardyard_assets.recipes.images.sources.labels import as_label, to_python
from shardyard_assets.recipes.images.sources.python.values import as_image, iterate, names_of
from shardyard_store.errors import SampleError, SourceError, UsageError
from shardyard_store.formats.images.decoding import Pixels, decode_image
from shardyard_store.formats.images.encoding import suffix_if_kept

Transform = Callable[[Any], Any] | None


def convert_dataset(
    dataset: Any,
    split: str,
    output_folder: str | os.PathLike[str],
    *,
    transform: Transform = None,
    image_format: str = "webp",
    max_count: int = 10_000,
    max_size: int = 1_000_000_000,
    multilabel: bool = False,
    verbose: bool = True,
) -> None:
    """Write (image, label) pairs as `output_folder/split`. A failure leaves the folder as it was.

    A label is a class index or, with `multilabel`, a 0 or 1 for each class. The dataset's
    `classes` and `templates` are written too. After `transform`, bytes and files are copied, and
    pixels are encoded as `image_format`.
    """
    task = "multilabel" if multilabel else "classification"
    metadata = ClipMetadata(task, names_of(dataset, "classes"), names_of(dataset, "templates"))
    if problem := next(filter(None, map(template_problem, metadata.templates)), None):
        raise UsageError(f"In the dataset's `templates`, {problem}.")
    pair_encoder = _PairEncoder(metadata, transform, checked_format(image_format))
    _convert(
        dataset, split, Path(output_folder), pair_encoder, ShardLimits(max_count, max_size), verbose
    )


def convert_retrieval_dataset(
    dataset: Any,
    split: str,
    output_folder: str | os.PathLike[str],
    *,
    transform: Transform = None,
    image_format: str = "webp",
    max_count: int = 10_000,
    max_size: int = 1_000_000_000,
    verbose: bool = True,
) -> None:
    """Like `convert_dataset`, for pairs of an image and its caption or list of captions."""
    pair_encoder = _PairEncoder(ClipMetadata("retrieval"), transform, checked_format(image_format))
    _convert(
        dataset, split, Path(output_folder), pair_encoder, ShardLimits(max_count, max_size), verbose
    )


def _convert(
    dataset: Any,
    split: str,
    root: Path,
    pair_encoder: "_PairEncoder",
    limits: ShardLimits,
    verbose: bool,
) -> None:
    progress = LineProgress(partial(print, file=sys.stderr)) if verbose else Progress()
    with clip_folder(root, [split]) as layout:
        layout.require_compatible(pair_encoder.metadata)
        pair_encoder.class_count = pair_encoder.class_count or len(layout.shared_classes())
        with progress.stage("converting", _length(dataset), "samples") as advance:
            samples = write_shards(
                run_in_order(pair_encoder.jobs(dataset)), layout, split, limits, advance
            )
        shards = layout.commit(pair_encoder.metadata)
    if not_images := pair_encoder.not_images:
        warnings.warn(
            f"{len(not_images):,} samples, the first being number {min(not_images)}, hold "
            "bytes that are no image in a known format. They were written as they are.",
            stacklevel=3,
        )
    if verbose:
        print(format_report(layout, samples, shards, pair_encoder.metadata))


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


class _PairEncoder:
    """Turns a dataset's pairs into tar members. The user's code runs only in the calling thread."""

    def __init__(self, metadata: ClipMetadata, transform: Transform, image_format: Format) -> None:
        self.metadata = metadata
        self.class_count = len(metadata.classes)
        self.not_images: list[int] = []
        """The indices of the samples whose bytes are not an image, and were written unchanged."""
        self._transform = transform
        self._format = image_format

    def jobs(self, dataset: Any) -> Iterator[Members | Callable[[], Members]]:
        for number, pair in enumerate(iterate(dataset)):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise UsageError(
                    f"Sample {number} is no pair of an image and a label: {pair!r:.60}"
                )
            try:
                yield self._job(number, pair[0], self._annotation(to_python(pair[1])))
            except SampleError as error:
                raise _sample_error(number, pair[0], error) from error

    def _job(
        self, number: int, original: Any, annotation: Members
    ) -> Members | Callable[[], Members]:
        """Return the sample's members, or a function that returns them if it needs encoding."""
        transform = self._transform
        if isinstance(transform, ImageEncoder):
            return partial(
                self._encode, number, original, as_image(original), transform, annotation
            )
        image = as_image(transform(original) if transform else original)
        is_file = isinstance(image, Path) or transform is path_to_bytes
        if isinstance(image, Path):
            image = path_to_bytes(image)
        if not isinstance(image, bytes):
            return partial(
                self._encode, number, original, image, ImageEncoder(self._format), annotation
            )
        if suffix := suffix_if_kept(image):
            return {suffix: image, **annotation}
        try:
            pixels = decode_image(image)
        except SampleError:
            if is_file or not image:
                raise
            self.not_images.append(number)
            return {self._format: image, **annotation}
        lossless = ImageEncoder("png" if self._format == "jpg" else self._format)
        return partial(self._encode, number, original, pixels, lossless, annotation)

    @staticmethod
    def _encode(
        number: int,
        original: Any,
        image: bytes | Path | Pixels,
        encoder: ImageEncoder,
        annotation: Members,
    ) -> Members:
        try:
            return {encoder.image_format: encoder.encode(image), **annotation}
        except SampleError as error:
            raise _sample_error(number, original, error) from error

    def _annotation(self, target: Any) -> Members:
        values = target if isinstance(target, list) else [target]
        if self.metadata.task == "retrieval":
            if not all(isinstance(each, str) for each in values):
                raise SampleError(f"its captions {target!r:.60} are not text")
            return captioned(values).members
        if self.metadata.task == "multilabel":
            count = self.class_count = self.class_count or len(values)
            if not count or len(values) != count or not all(each in (0, 1) for each in values):
                raise SampleError(f"{target!r:.60} is not a 0 or 1 for each of {count} classes")
            return several_classes((n for n, on in enumerate(values) if on), count).members
        if len(values) != 1:
            raise SampleError(f"it has {len(values)} labels, and multilabel is not set")
        label = as_label(values[0])
        if isinstance(label, str):
            raise SampleError(f"its label '{label}' is no class number")
        if label < 0 or (self.class_count and label >= self.class_count):
            known = f" for {self.class_count:,} classes" if self.class_count else ""
            raise SampleError(f"its label {label} is out of range{known}")
        return single_class(label).members


def _sample_error(number: int, image: Any, error: SampleError) -> SourceError:
    file = f" ({os.fspath(image)})" if isinstance(image, str | os.PathLike) else ""
    return SourceError(
        f"Sample {number}{file}: {error}. Nothing was written; fix the sample or leave it out."
    )
