"""Images from tars, each over its label or caption."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardyard_assets.previews.canvas import Box, Canvas, cell_width, grid_of
from shardyard_assets.previews.colours import FAINT, PANEL
from shardyard_assets.previews.content import Drawn, Section
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.tar_samples import (
    MOST_TEXT,
    LocatedSample,
    Thumbnail,
    affordable,
    thumbnail,
)
from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy

_SIDE_OF_A_BATCH = 224
_MOST_VECTOR = 512 << 10


def sheet_count(sampler: Sampler) -> int:
    """Captions need wider tiles than labels do."""
    suffixes = sampler.shards[0].details.get("suffixes", ())
    return 15 if sampler.tables.get("task") == "retrieval" or "txt" in suffixes else 24


def contact_sheet(sampler: Sampler, samples: Sequence[LocatedSample]) -> Drawn:
    samples = affordable(samples)
    thumbnails = sampler.folder.map(lambda each: thumbnail(each, len(samples)), samples)
    labels = sampler.folder.map(lambda each: _label(each, sampler.tables), samples)
    captioned = any("txt" in sample.members for sample in samples)
    small = all(max(each.size) <= 64 for each in thumbnails if each.size)
    columns = 5 if captioned else 8 if small and len(samples) > 12 else 6
    shapes = [each.image.height / each.image.width for each in thumbnails if each.image]
    height = cell_width(columns) * float(np.clip(np.median(shapes or [1]), 0.5, 1))
    words = 15 * (3 if captioned else any(labels))
    cells = grid_of(len(samples), columns, height + words + 17)
    canvas = Canvas(sampler.release.ref, sampler.subtitle(len(samples)), cells[-1].bottom)
    rows = []
    for cell, sample, thumb, label in zip(cells, samples, thumbnails, labels, strict=True):
        paste_tile(canvas, cell.inset(bottom=words + 17), thumb)
        below = cell.top + height + 3
        canvas.text((cell.left, below + 7), sample.key, FAINT, 10, most=cell.width, keep_end=True)
        canvas.paragraph(Box(cell.left, below + 14, cell.right, below + 14.1 + words), label)
        rows.append(
            [sample.key, label, "{}x{}".format(*thumb.size) if thumb.size else thumb.problem]
        )
    shown = Section("samples", ["key", "caption" if captioned else "label", "size"], rows, left=2)
    if any(each.problem in ("no image", "cannot be decoded") for each in thumbnails):
        return Drawn(canvas.image, shown, "Samples")
    return Drawn(canvas.image, shown, "Images", size_argument(thumbnails))


def paste_tile(canvas: Canvas, box: Box, thumb: Thumbnail) -> None:
    canvas.fill(box, PANEL)
    if thumb.image:
        canvas.paste(thumb.image, box)
    else:
        canvas.text(box.middle, thumb.problem, FAINT, 11, "mm", box.width)


def size_argument(thumbnails: Sequence[Thumbnail]) -> dict[str, object]:
    """A batch needs one `size`, and the images that were not looked at may have any."""
    size, *others = {each.size for each in thumbnails}
    if others or size is None or math.prod(size) > 1024**2:
        return {"size": _SIDE_OF_A_BATCH}
    return {"size": size[0] if size[0] == size[1] else size[::-1]}


def _label(sample: LocatedSample, tables: Any) -> str:
    classes = tables.get("classes") or ()

    def name(number: int) -> str:
        return str(classes[number] if 0 <= number < len(classes) else number)

    parts = []
    try:
        if "cls" in sample.members:
            parts.append(name(int(sample.read("cls", 64))))
        if tables.get("task") == "multilabel":
            numbers = np.flatnonzero(decode_npy(sample.read("npy", _MOST_VECTOR))).tolist()
            parts.append(", ".join(map(name, numbers)) or "(no class)")
    except (ValueError, SampleError):
        parts.append("(unreadable label)")
    if "txt" in sample.members:
        text = sample.read("txt", MOST_TEXT).decode("utf-8-sig", "replace").strip()
        # Our own tars hold a caption on each line. In others, the lines may be one caption.
        parts.append(text.partition("\n")[0] if "task" in tables else " ".join(text.split()))
    return ": ".join(parts)
