"""A panel for each field of some samples, chosen by what the field holds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardyard_assets.previews.canvas import Box, Canvas, grid_of
from shardyard_assets.previews.charts import curves, figure, heat_maps, histogram, titled
from shardyard_assets.previews.colours import FAINT, PALE_BLUE, PANEL
from shardyard_assets.previews.content import Section
from shardyard_assets.previews.sampler import Sampler, spread
from shardyard_assets.printable import printable_line

_MOST_PANELS, MOST_FIELDS = 9, 24
_MOST_CURVES = 6


class Size(int):
    """Stands for so many bytes, which were not read."""

    def __len__(self) -> int:
        return self


class Panel(NamedTuple):
    title: str
    detail: str
    draw: Callable[[Canvas, Box], object]


def page_of(sampler: Sampler, subtitle: str, panels: Sequence[Panel]) -> Image.Image:
    columns = 2 if len(panels) in (1, 2, 4) else 3
    cells = grid_of(len(panels), columns, 230 if columns == 2 else 200)
    canvas = Canvas(sampler.release.ref, subtitle, cells[-1].bottom)
    for cell, panel in zip(cells, panels, strict=True):
        panel.draw(canvas, titled(canvas, cell, panel.title, panel.detail))
    return canvas.image


def draw_fields(
    sampler: Sampler, fields: Mapping[str, Sequence[Any]], count: int, kinds: Mapping[str, str]
) -> tuple[Image.Image | None, Section]:
    """`fields` has the values that were found in `count` samples, and `kinds` their types."""
    panels = [panel for name, values in fields.items() for panel in _panels(name, values)]
    rows = [[name, kinds[name], _summary(values)] for name, values in fields.items()]
    notes = [f"Over {sampler.subtitle(count)}."]
    if len(kinds) > len(fields):
        notes.append(f"{len(kinds) - len(fields):,} more are not shown.")
    if len(panels) > _MOST_PANELS:  # then one for each field
        panels = list({panel.title: panel for panel in reversed(panels)}.values())[::-1]
    picture = page_of(sampler, sampler.subtitle(count), panels[:_MOST_PANELS]) if panels else None
    return picture, Section("fields", ["field", "type", "values"], rows, 3, notes)


def _panels(name: str, values: Sequence[Any]) -> list[Panel]:
    if not len(values):
        return []
    first = values[0]
    if isinstance(first, bytes | Size):
        return [_spread_of(name, [len(each) for each in values], "bytes")]
    if isinstance(first, str | list):
        texts = [each if isinstance(each, str) else " | ".join(map(str, each)) for each in values]
        if 2 * len(counts := Counter(texts)) <= len(texts):
            return [Panel(name, "% of samples", partial(_categories, counts))]
        unit = "characters" if isinstance(first, str) else "items"
        examples = Panel(name, "examples", partial(_examples, texts))
        return [examples, _spread_of(name, [len(each) for each in values], unit)]
    if not np.ndim(first):
        return [_spread_of(name, values, "value")]
    arrays = [each for each in values if each.size]
    if not arrays:
        return []
    panels = [_array_panel(name, arrays)]
    panels.append(_spread_of(name, np.concatenate([a.reshape(-1) for a in arrays]), "value"))
    if len({len(each) for each in values}) > 1:
        panels.append(_spread_of(name, [len(each) for each in values], "length"))
    return panels


def _spread_of(name: str, values: Any, label: str) -> Panel:
    whole = np.asarray(values).dtype.kind in "biu"
    detail = "% of values" if label == "value" else "% of samples"
    return Panel(name, detail, partial(histogram, values=values, label=label, whole=whole))


def _array_panel(name: str, arrays: Sequence[Any]) -> Panel:
    first, some = arrays[0], [arrays[at] for at in spread(_MOST_CURVES, len(arrays))]
    if first.ndim == 1:
        series = some[:4] if len(first) > 50 else some
        return Panel(name, f"{len(series)} samples", partial(curves, series=series, label="index"))
    if all(map(_is_image, some)):
        return Panel(name, f"{len(some)} samples", partial(_images, some))
    if first.ndim == 2 and first.shape[1] <= _MOST_CURVES < len(first):
        draw = partial(curves, series=list(first.T), label="row")
        return Panel(name, "the columns of one sample", draw)
    maps = first.reshape(-1, *first.shape[-2:])
    where = "one sample" if len(maps) == 1 else "the first planes of one sample"
    return Panel(name, where, partial(heat_maps, maps=maps))


def _is_image(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and 3 in (array.shape[0], array.shape[2])


def _images(arrays: Sequence[Any], canvas: Canvas, box: Box) -> None:
    width, height = box.width / 3, box.height / 2
    for at, array in enumerate(arrays):
        x, y = box.left + at % 3 * width, box.top + at // 3 * height
        pixels = array if array.shape[2] == 3 else array.transpose(1, 2, 0)
        canvas.paste(Image.fromarray(pixels), Box(x, y, x + width - 4, y + height - 4))


def _categories(counts: Counter[str], canvas: Canvas, box: Box) -> None:
    usual = counts.most_common(int(box.height // 22))
    for row, (text, count) in enumerate(usual):
        bar = Box(box.left, box.top + 22 * row, box.right - 36, box.top + 22 * row + 19)
        canvas.fill(bar, PANEL)
        canvas.fill(bar.inset(right=bar.width * (1 - count / usual[0][1])), PALE_BLUE)
        y = bar.middle[1]
        canvas.text((bar.left + 5, y), text or "(empty)", size=11, most=bar.width - 10)
        canvas.text((box.right, y), f"{100 * count / counts.total():.1f}", FAINT, 11, "rm")


def _examples(texts: Sequence[str], canvas: Canvas, box: Box) -> None:
    for row, at in enumerate(spread(int(box.height // 42), len(texts))):
        card = Box(box.left, box.top + 42 * row, box.right, box.top + 42 * row + 38)
        canvas.fill(card, PANEL)
        if text := " ".join(texts[at][:400].split()):
            canvas.paragraph(card.inset(6, 4, 6, 3), text, size=11)
        else:
            canvas.paragraph(card.inset(6, 4, 6, 3), "(empty)", FAINT, 11)


def _summary(values: Sequence[Any]) -> str:
    if not len(values):
        return "none read"
    if isinstance(values[0], bytes | Size):
        return f"{min(map(len, values)):,} to {max(map(len, values)):,} bytes"
    if isinstance(values[0], str | list):
        return f"such as {printable_line(str(values[0]), 50)}"
    flat = np.concatenate([np.asarray(each).reshape(-1) for each in values])
    known = flat[np.isfinite(flat)].astype(np.float64)
    words = [f"{flat.size - known.size:,} not finite"] * (known.size < flat.size)
    if known.size:
        span = f"{figure(known.min())} to {figure(known.max())}"
        words.insert(0, f"{span}, mean {figure(known.mean())}")
    return ", ".join(words) or "empty"
