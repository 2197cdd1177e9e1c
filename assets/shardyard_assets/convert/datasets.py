"""Converting a Python dataset of (image, label) or (image, captions) pairs."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.convert.shards import Limits, Members, in_order, report, write_shards
from shardyard_assets.convert.transforms import Format, ImageEncoder, checked_format, path_to_bytes
from shardyard_assets.export.clip_layout import ClipMetadata, drafting
from shardyard_assets.progress import LineProgress, Progress
from shardyard_assets.recipes.images.annotations import captioned, several_classes, single_class
from shardyard_assets.recipes.images.sources.class_names import template_problem
from shardyard_assets.recipes.images.sources.labels import as_label, plain
from shardyard_assets.recipes.images.sources.python_values import as_image, iterate, names_of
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

    A label is a class's number or, with `multilabel`, a 0 or 1 for each class. The dataset's
    `classes` and `templates` are written too. After `transform`, bytes and files are copied, and
    pixels are encoded as `image_format`.
    """
    task = "multilabel" if multilabel else "classification"
    description = ClipMetadata(task, names_of(dataset, "classes"), names_of(dataset, "templates"))
    if problem := next(filter(None, map(template_problem, description.templates)), None):
        raise UsageError(f"In the dataset's `templates`, {problem}.")
    pairs = _Pairs(description, transform, checked_format(image_format))
    _convert(dataset, split, Path(output_folder), pairs, Limits(max_count, max_size), verbose)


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
    """As `convert_dataset`, for pairs of an image and its caption, or its list of captions."""
    pairs = _Pairs(ClipMetadata("retrieval"), transform, checked_format(image_format))
    _convert(dataset, split, Path(output_folder), pairs, Limits(max_count, max_size), verbose)


def _convert(
    dataset: Any, split: str, root: Path, pairs: "_Pairs", limits: Limits, verbose: bool
) -> None:
    progress = LineProgress(partial(print, file=sys.stderr)) if verbose else Progress()
    with drafting(root, [split]) as layout:
        layout.require_fit(pairs.description)
        pairs.class_count = pairs.class_count or len(layout.shared_classes())
        with progress.stage("converting", _length(dataset), "samples") as advance:
            samples = write_shards(in_order(pairs.jobs(dataset)), layout, split, limits, advance)
        shards = layout.commit(pairs.description)
    if pairs.unknown:
        warnings.warn(
            f"{len(pairs.unknown):,} samples, the first being number {min(pairs.unknown)}, hold "
            "bytes that are no image in a known format. They were written as they are.",
            stacklevel=3,
        )
    if verbose:
        print(report(layout, samples, shards, pairs.description))


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


class _Pairs:
    """Turns a dataset's pairs into members. The user's code runs in the calling thread alone."""

    def __init__(
        self, description: ClipMetadata, transform: Transform, image_format: Format
    ) -> None:
        self.description = description
        self.class_count = len(description.classes)
        self.unknown: list[int] = []
        """The samples whose bytes were passed through although they are no image."""
        self._transform = transform
        self._format = image_format

    def jobs(self, dataset: Any) -> Iterator[Members | Callable[[], Members]]:
        for number, pair in enumerate(iterate(dataset)):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise UsageError(
                    f"Sample {number} is no pair of an image and a label: {pair!r:.60}"
                )
            try:
                yield self._job(number, pair[0], self._annotation(plain(pair[1])))
            except SampleError as error:
                raise _refused(number, pair[0], error) from error

    def _job(self, number: int, given: Any, rest: Members) -> Members | Callable[[], Members]:
        """The members, or the work of encoding them."""
        transform = self._transform
        if isinstance(transform, ImageEncoder):
            return partial(self._encoded, number, given, as_image(given), transform, rest)
        image = as_image(transform(given) if transform else given)
        is_file = isinstance(image, Path) or transform is path_to_bytes
        if isinstance(image, Path):
            image = path_to_bytes(image)
        if not isinstance(image, bytes):
            return partial(self._encoded, number, given, image, ImageEncoder(self._format), rest)
        if suffix := suffix_if_kept(image):
            return {suffix: image, **rest}
        try:
            pixels = decode_image(image)
        except SampleError:
            if is_file or not image:
                raise
            self.unknown.append(number)
            return {self._format: image, **rest}
        lossless = ImageEncoder("png" if self._format == "jpg" else self._format)
        return partial(self._encoded, number, given, pixels, lossless, rest)

    @staticmethod
    def _encoded(
        number: int, given: Any, image: bytes | Path | Pixels, encoder: ImageEncoder, rest: Members
    ) -> Members:
        try:
            return {encoder.image_format: encoder.encode(image), **rest}
        except SampleError as error:
            raise _refused(number, given, error) from error

    def _annotation(self, target: Any) -> Members:
        several = target if isinstance(target, list) else [target]
        if self.description.task == "retrieval":
            if not all(isinstance(each, str) for each in several):
                raise SampleError(f"its captions {target!r:.60} are not text")
            return captioned(several).members
        if self.description.task == "multilabel":
            count = self.class_count = self.class_count or len(several)
            if not count or len(several) != count or not all(each in (0, 1) for each in several):
                raise SampleError(f"{target!r:.60} is not a 0 or 1 for each of {count} classes")
            return several_classes((n for n, on in enumerate(several) if on), count).members
        if len(several) != 1:
            raise SampleError(f"it has {len(several)} labels, and multilabel is not set")
        label = as_label(several[0])
        if isinstance(label, str):
            raise SampleError(f"its label '{label}' is no class number")
        if label < 0 or (self.class_count and label >= self.class_count):
            known = f" for {self.class_count:,} classes" if self.class_count else ""
            raise SampleError(f"its label {label} is out of range{known}")
        return single_class(label).members


def _refused(number: int, image: Any, error: SampleError) -> SourceError:
    file = f" ({os.fspath(image)})" if isinstance(image, str | os.PathLike) else ""
    return SourceError(
        f"Sample {number}{file}: {error}. Nothing was written; mend the sample or leave it out."
    )
