"""Maps of some channels of a grid at one time, in the source's units, with land masked."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator, MultipleLocator

from shardyard_assets.previews.arrow_ranges import ArrowRanges, read_exactly
from shardyard_assets.previews.charts import (
    COLOUR_BAR_HEIGHT,
    ROUND_STEPS,
    Y_LABEL_WIDTH,
    Array,
    colour_bar,
    format_number,
    plottable,
)
from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.previews.page import TITLE_HEIGHT, Box, Panel, draw_page, panel_width
from shardyard_assets.previews.sampler import MAX_SAMPLE_BYTES, Sampler, spread
from shardyard_assets.previews.style import MISSING
from shardyard_store.formats.grids.packed import chunk_name, stored_type
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.shards import SAMPLE_TABLE

_MAX_MAPS = 6
_MAX_ROWS = 180
"""Rows read from a field that is too large to read whole. Each row costs one request."""
_DEFAULT_WINDOW = 10  # the times in one item of `Windows`, with its default `hist` and `steps`
_BYTES_PER_CELL = 5  # a float32 value and its mask
_BELOW_MAP = COLOUR_BAR_HEIGHT + 24


def draw(sampler: Sampler) -> Drawing:
    tables, stored = sampler.tables, sampler.release.dataset
    arrays = ArrayFiles.of_releases(stored)
    axes = arrays.load({name: tables[name] for name in ("latitudes", "longitudes")})
    latitudes, longitudes = axes["latitudes"], axes["longitudes"]
    if latitudes.ndim == 2:  # a curvilinear grid is drawn cell by cell, with north up
        rows_run_north = np.nanmean(latitudes[-1]) >= np.nanmean(latitudes[0])
        latitudes, longitudes = (np.arange(size, dtype=float) for size in latitudes.shape)
        latitudes = latitudes if rows_run_north else -latitudes
    elif _in_degrees(latitudes, longitudes):
        longitudes = np.unwrap(longitudes, period=360)
    names = [*tables["prognostic"], *tables["boundary"]]
    units = tables.get("units") or [""] * len(names)
    means, stds = tables["statistics"]["mean"], tables["statistics"]["std"]
    [(shard, time)] = sampler.positions(1)
    [key] = sampler.open(shard, SAMPLE_TABLE).column("key", time, time + 1)

    height, width = len(latitudes), len(longitudes)
    channels, rows = _choose_channels(names), list(range(height))
    if _BYTES_PER_CELL * height * width * len(channels) > MAX_SAMPLE_BYTES:
        channels = channels[:2]
    if _BYTES_PER_CELL * height * width * len(channels) > MAX_SAMPLE_BYTES:
        rows_in_budget = MAX_SAMPLE_BYTES // (_BYTES_PER_CELL * width * len(channels))
        rows = spread(max(1, min(_MAX_ROWS, rows_in_budget)), height)
    mask_file = arrays.files(tables)["mask"]
    mask_table = ArrowRanges(sampler.folder, mask_file, sampler.folder.size(mask_file), 1 << 20)

    def read(file: str, offset: int, dtype: str, channel: int) -> Array:
        size = np.dtype(dtype).itemsize * width
        spans = [(0, height)] if len(rows) == height else [(row, 1) for row in rows]
        start = offset + channel * height * size
        pieces = sampler.folder.map(
            lambda span: read_exactly(sampler.folder, file, start + span[0] * size, span[1] * size),
            spans,
        )
        return np.frombuffer(b"".join(pieces), dtype).reshape(len(rows), width)

    panels, table, dtype = [], [], stored_type(tables).str
    for channel in channels:
        name, unit, mean, std = (each[channel] for each in (names, units, means, stds))
        water = read(mask_file, mask_table.offset_of("values"), "?", channel)
        normalised = read(stored.shard_file(shard, chunk_name(time)), 0, dtype, channel)
        field = np.where(water, normalised * np.float64(std) + mean, np.nan)
        panels.append(Panel(name, unit, partial(_draw_map, field, latitudes[rows], longitudes)))
        extremes = (f(field[water]) if water.any() else np.nan for f in (np.min, np.max))
        numbers = map(format_number, (*extremes, mean, std))
        table.append([name, unit, *numbers, f"{water.mean():.0%}"])

    columns = 1 if len(channels) == 1 else 2
    aspect = np.ptp(_edges(np.sort(latitudes))) / np.ptp(_edges(np.sort(longitudes)))
    map_height = float(np.clip((panel_width(columns) - Y_LABEL_WIDTH) * aspect, 80, 380))
    subtitle = f"{len(channels)} of {len(names):,} channels at {key}, in {sampler.split}"
    panel_height, legend = TITLE_HEIGHT + map_height + _BELOW_MAP, [("land, or masked", MISSING)]
    picture = draw_page(sampler.release.ref, subtitle, panels, columns, panel_height, legend)

    header = ["channel", "units", "min", "max", "mean", "std", "water"]
    note = f"{height:,} x {width:,} cells. Min and max are those at {key}."
    clipped = "Mean and std are the release's. Colours span the 1st to the 99th percentile."
    section = Section("channels", header, table, 2, [note, clipped])
    arguments = {} if sampler.samples >= _DEFAULT_WINDOW else {"hist": 0, "steps": 1}
    return Drawing(picture, section, "Windows" if sampler.samples > 1 else None, arguments)


def _choose_channels(names: Sequence[str]) -> list[int]:
    """Pick the channels to draw, preferring the first level of each variable."""
    variables = [re.sub(r"_\d+$|@.*", "", name) for name in names]
    ranked = sorted(range(len(names)), key=lambda n: variables.index(variables[n]) != n)
    return sorted(ranked[:_MAX_MAPS])


def _in_degrees(latitudes: Array, longitudes: Array) -> bool:
    """False for grids that number their cells, or measure them in metres."""
    if np.array_equal(np.abs(latitudes), np.arange(len(latitudes))) and len(latitudes) > 1:
        return not np.array_equal(longitudes, np.arange(len(longitudes)))
    return bool(np.abs(latitudes).max() <= 90 and np.ptp(longitudes) <= 400)


def _edges(centres: Array) -> Array:
    """The edges of the cells around ascending `centres`, which may be unevenly spaced."""
    first, last = np.diff(centres)[[0, -1]] if len(centres) > 1 else (1, 1)
    padded = np.r_[centres[0] - (first or 1), centres, centres[-1] + (last or 1)]
    return np.asarray((padded[1:] + padded[:-1]) / 2)


def _draw_map(field: Array, latitudes: Array, longitudes: Array, box: Box) -> None:
    rows, columns = np.argsort(latitudes), np.argsort(longitudes)
    x, y = _edges(longitudes[columns]), _edges(latitudes[rows])
    field = plottable(field[np.ix_(rows, columns)])
    box = box.inset(left=Y_LABEL_WIDTH)
    colours, area = colour_bar(box, field), box.inset(bottom=_BELOW_MAP)
    axes = area.axes()
    axes.pcolorfast(x, y, field, **colours)
    if _in_degrees(latitudes, longitudes):
        _label_in_degrees(axes.xaxis, np.ptp(x), area.width / 48, "WE")
        _label_in_degrees(axes.yaxis, np.ptp(y), area.height / 26, "SN")
    else:
        axes.ticklabel_format(style="plain", useOffset=False)
        axes.locator_params(nbins=6, steps=ROUND_STEPS)


def _label_in_degrees(axis: Axis, span: float, max_ticks: float, hemispheres: str) -> None:
    """Write ticks such as 30°N. `hemispheres` has the letters for below and above zero."""

    def label(value: float, _: float) -> str:
        degrees = round((value + 180) % 360 - 180, 6)
        return f"{abs(degrees):g}°{hemispheres[int(degrees > 0)] if degrees % 180 else ''}"

    axis.set_major_formatter(label)
    if (least := span / max_ticks) > 10:
        step = next(each for each in (15, 30, 60, 90, 180, 360) if each >= least)
        axis.set_major_locator(MultipleLocator(step))
    else:
        axis.set_major_locator(MaxNLocator(max(4, int(max_ticks)), steps=ROUND_STEPS))
