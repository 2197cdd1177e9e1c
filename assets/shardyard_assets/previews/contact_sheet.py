"""A contact sheet: images from tars, each above its key and its label or caption."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.previews.page import LINE_HEIGHT, Box, Panel, draw_page, panel_width
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.tar_samples import (
    MAX_TEXT_BYTES,
    LocatedSample,
    Thumbnail,
    thumbnail,
    within_budget,
)
from shardyard_store.errors import SampleError
from shardyard_store.formats.npy import decode_npy
from shardyard_store.releases.tar_shards import TarContents
from shardyard_store.releases.views import ROLE_MEMBERS

_DEFAULT_SIZE = 224
_MAX_COLUMNS = 6
_MAX_MULTILABEL_BYTES = 512 << 10


def images_per_sheet(sampler: Sampler) -> int:
    """How many images a sheet shows: fewer with captions, which need wider tiles than labels."""
    suffixes = sampler.shards[0].details.get("suffixes", ())
    has_text = "txt" in suffixes or "text" in sampler.view_columns
    return 15 if has_text or sampler.tables.get("task") == "retrieval" else 24


def contact_sheet(
    sampler: Sampler, samples: Sequence[LocatedSample], subject: Sampler | None = None
) -> Drawing:
    """Draw the samples. `subject` gives the heading, if they stand for another release's."""
    subject = subject or sampler
    samples = within_budget(samples)
    thumbnails = sampler.folder.map(lambda each: thumbnail(each, len(samples)), samples)
    by_line = TarContents.of(sampler.tables, sampler.shards).captions_by_line
    labels = sampler.folder.map(lambda each: _label(each, sampler.tables, by_line), samples)
    captioned = any("txt" in sample.names() or "text" in sample.replaced for sample in samples)
    results = [", ".join(f"{n} {_cell(v)}" for n, v in each.results.items()) for each in samples]
    small = all(max(each.size) <= 64 for each in thumbnails if each.size)
    columns = 5 if captioned else 8 if small and len(samples) > 12 else 6
    aspects = [each.image.height / each.image.width for each in thumbnails if each.image]
    image_height = panel_width(columns) * float(np.clip(np.median(aspects or [1]), 0.5, 1))
    label_lines = 3 if captioned else int(any(labels)) + any(results)

    def draw_tile(key: str, thumb: Thumbnail, label: str, box: Box) -> None:
        draw_thumbnail(box.inset(bottom=box.height - image_height), thumb)
        box.inset(top=image_height + 2).text(key, 9, keep_end=True)
        box.inset(top=image_height + LINE_HEIGHT + 1).paragraph(label, 11)

    tiles = list(zip((sample.key for sample in samples), thumbnails, labels, strict=True))
    panels = [
        Panel(None, "", partial(draw_tile, key, thumb, "; ".join(filter(None, [result, label]))))
        for (key, thumb, label), result in zip(tiles, results, strict=True)
    ]
    height = image_height + LINE_HEIGHT * (1 + label_lines) + 2
    picture = draw_page(subject.release.ref, subject.subtitle(len(tiles)), panels, columns, height)
    rows = [
        [key, label, "{}x{}".format(*thumb.size) if thumb.size else thumb.problem]
        for key, thumb, label in tiles
    ]
    own = [name for name in sampler.view_columns if name not in ROLE_MEMBERS]
    extra = list(dict.fromkeys([*samples[0].results, *own]))[:_MAX_COLUMNS]
    for row, sample in zip(rows, samples, strict=True):
        values = {**sample.replaced, **sample.results}
        row += [_cell(values[name]) for name in extra]
    table = Section(
        "samples", ["key", "caption" if captioned else "label", "size", *extra], rows, 2
    )
    if any(each.problem in ("no image", "cannot be decoded") for each in thumbnails):
        return Drawing(picture, table, "Samples")
    return Drawing(picture, table, "Images", size_argument(thumbnails))


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def draw_thumbnail(box: Box, thumb: Thumbnail) -> None:
    """Draw the image, or the reason why there is none."""
    box.fill()
    if thumb.image:
        box.image(thumb.image)
    else:
        box.inset(top=(box.height - LINE_HEIGHT) / 2).text(thumb.problem, align="center")


def size_argument(thumbnails: Sequence[Thumbnail]) -> dict[str, object]:
    """The `size` for the loading code: the images' own, if they share one that is not huge.

    It is always given, because a batch needs one size and unsampled images may have any.
    """
    size, *others = {each.size for each in thumbnails}
    if others or size is None or math.prod(size) > 1024**2:
        return {"size": _DEFAULT_SIZE}
    return {"size": size[0] if size[0] == size[1] else size[::-1]}


def _label(sample: LocatedSample, tables: Any, by_line: bool) -> str:
    classes = tables.get("classes") or ()

    def name(number: int) -> str:
        return str(classes[number] if 0 <= number < len(classes) else number)

    parts = []
    try:
        if "label" in sample.replaced:
            parts.append(name(sample.replaced["label"]))
        elif "cls" in sample.names():
            parts.append(name(int(sample.head("cls", 64))))
        elif tables.get("task") == "multilabel" and "npy" in sample.names():
            numbers = np.flatnonzero(decode_npy(sample.head("npy", _MAX_MULTILABEL_BYTES))).tolist()
            parts.append(", ".join(map(name, numbers)) or "(no class)")
    except (ValueError, SampleError):
        parts.append("(unreadable label)")
    if "text" in sample.replaced:
        parts.append(" ".join(sample.replaced["text"][:MAX_TEXT_BYTES].split()))
    elif "txt" in sample.names():
        text = sample.head("txt", MAX_TEXT_BYTES).decode("utf-8-sig", "replace").strip()
        parts.append(text.partition("\n")[0] if by_line else " ".join(text.split()))
    return ": ".join(parts)
