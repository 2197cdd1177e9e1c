"""Panels for the fields of some samples. The type of a field decides its kind of chart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from shardyard_assets.previews.charts import curves, format_number, heat_maps, histogram
from shardyard_assets.previews.content import Section
from shardyard_assets.previews.page import Box, Panel, draw_page
from shardyard_assets.previews.sampler import Sampler, spread
from shardyard_assets.previews.style import MUTED, PALE_BLUE, TEXT
from shardyard_store.errors.messages import one_line

_MAX_PANELS, MAX_FIELDS = 9, 24
_MAX_CURVES = 6


class ByteCount(int):
    """The length of a value that was not read. It stands in for the value's bytes."""

    def __len__(self) -> int:
        return self


def page_of_charts(sampler: Sampler, subtitle: str, panels: Sequence[Panel]) -> Image.Image:
    columns, height = (2, 230) if len(panels) in (1, 2, 4) else (3, 200)
    return draw_page(sampler.release.ref, subtitle, panels, columns, height)


def draw_fields(
    sampler: Sampler, fields: Mapping[str, Sequence[Any]], count: int, types: Mapping[str, str]
) -> tuple[Image.Image | None, Section]:
    """Draw and summarise the `fields` of `count` samples. `types` names every field's type."""
    panels = [panel for name, values in fields.items() for panel in _panels(name, values)]
    rows = [[name, types[name], _summary(values)] for name, values in fields.items()]
    notes = [f"Over {sampler.subtitle(count)}."]
    if len(types) > len(fields):
        notes.append(f"{len(types) - len(fields):,} more are not shown.")
    if len(panels) > _MAX_PANELS:  # keep only the first panel of each field
        panels = list({panel.title: panel for panel in reversed(panels)}.values())[::-1]
    panels = panels[:_MAX_PANELS]
    picture = page_of_charts(sampler, sampler.subtitle(count), panels) if panels else None
    return picture, Section("fields", ["field", "type", "values"], rows, 3, notes)


def _panels(name: str, values: Sequence[Any]) -> list[Panel]:
    if not len(values):
        return []
    first = values[0]
    if isinstance(first, bytes | ByteCount):
        return [_histogram_panel(name, [len(each) for each in values], "bytes")]
    if isinstance(first, str | list):
        texts = [each if isinstance(each, str) else " | ".join(map(str, each)) for each in values]
        if 2 * len(counts := Counter(texts)) <= len(texts):
            return [Panel(name, "% of samples", partial(_draw_categories, counts))]
        unit = "characters" if isinstance(first, str) else "items"
        examples = Panel(name, "examples", partial(_draw_examples, texts))
        lengths = [len(each) for each in values]
        if len(set(lengths)) == 1:  # as of hashes, whose histogram would be one bar
            return [examples]
        return [examples, _histogram_panel(name, lengths, unit)]
    if not np.ndim(first):
        return [_histogram_panel(name, values, "value")]
    arrays = [each for each in values if each.size]
    if not arrays:
        return []
    panels = [_array_panel(name, arrays)]
    panels.append(_histogram_panel(name, np.concatenate([a.reshape(-1) for a in arrays]), "value"))
    if len({len(each) for each in values}) > 1:
        panels.append(_histogram_panel(name, [len(each) for each in values], "length"))
    return panels


def _histogram_panel(name: str, values: Any, label: str) -> Panel:
    integer = np.asarray(values).dtype.kind in "biu"
    subtitle = "% of values" if label == "value" else "% of samples"
    return Panel(name, subtitle, partial(histogram, values=values, label=label, integer=integer))


def _array_panel(name: str, arrays: Sequence[Any]) -> Panel:
    first, chosen = arrays[0], [arrays[index] for index in spread(_MAX_CURVES, len(arrays))]
    if first.ndim == 1:
        series = chosen[:4] if len(first) > 50 else chosen
        return Panel(name, f"{len(series)} samples", partial(curves, series=series, label="index"))
    if all(map(_is_image, chosen)):
        return Panel(name, f"{len(chosen)} samples", partial(_draw_images, chosen))
    if first.ndim == 2 and first.shape[1] <= _MAX_CURVES < len(first):
        draw = partial(curves, series=list(first.T), label="row")
        return Panel(name, "the columns of one sample", draw)
    maps = first.reshape(-1, *first.shape[-2:])
    subtitle = "one sample" if len(maps) == 1 else "the first planes of one sample"
    return Panel(name, subtitle, partial(heat_maps, maps=maps))


def _is_image(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and 3 in (array.shape[0], array.shape[2])


def _draw_images(arrays: Sequence[Any], box: Box) -> None:
    for cell, array in zip(box.split(3, 2), arrays, strict=False):
        cell.image(array if array.shape[2] == 3 else array.transpose(1, 2, 0))


def _draw_categories(counts: Counter[str], box: Box) -> None:
    """Draw a bar for each of the most common values, with its percentage."""
    rows = box.split(1, int(box.height // 22), gap=3)
    for row, (text, count) in zip(rows, counts.most_common(len(rows)), strict=False):
        bar = row.inset(right=36)
        bar.fill()
        replace(bar, width=bar.width * count / max(counts.values())).fill(PALE_BLUE)
        bar.inset(5, 3, 5).text(text or "(empty)", colour=TEXT)
        row.inset(top=3).text(f"{100 * count / counts.total():.1f}", align="right")


def _draw_examples(texts: Sequence[str], box: Box) -> None:
    cards = box.split(1, int(box.height // 42))
    for card, index in zip(cards, spread(len(cards), len(texts)), strict=False):
        card.fill()
        text = " ".join(texts[index][:400].split())
        card.inset(6, 4, 6, 3).paragraph(text or "(empty)", colour=TEXT if text else MUTED)


def _summary(values: Sequence[Any]) -> str:
    if not len(values):
        return "none read"
    if isinstance(values[0], bytes | ByteCount):
        return f"{min(map(len, values)):,} to {max(map(len, values)):,} bytes"
    if isinstance(values[0], str | list):
        return f"such as {one_line(str(values[0]), 50)}"
    flat = np.concatenate([np.asarray(each).reshape(-1) for each in values])
    finite = flat[np.isfinite(flat)].astype(np.float64)
    parts = [f"{flat.size - finite.size:,} not finite"] * (finite.size < flat.size)
    if finite.size:
        span = f"{format_number(finite.min())} to {format_number(finite.max())}"
        parts.insert(0, f"{span}, mean {format_number(finite.mean())}")
    return ", ".join(parts) or "empty"
