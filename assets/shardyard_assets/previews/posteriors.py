"""Charts of latents: statistics by channel, histograms of values, and principal components."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardyard_assets.previews.charts import (
    Array,
    bars,
    chart_axes,
    format_number,
    heat_maps,
    histogram,
    plottable,
)
from shardyard_assets.previews.content import Drawing, Section
from shardyard_assets.previews.fields import page_of_charts
from shardyard_assets.previews.page import Box, Panel
from shardyard_assets.previews.sampler import Sampler, spread
from shardyard_assets.previews.style import BLUE, MISSING, ORANGE, PALE_BLUE, SERIES
from shardyard_store.formats.records.fields import released_fields

_MAX_SAMPLES = 640
_MAX_FEATURES = 512
_FIELDS = ("latent", "mean", "logvar", "length", "label")
Record = Mapping[str, Any]


def draw(sampler: Sampler) -> Drawing:
    stored = [released_fields(sampler.tables, shard.id) for shard in sampler.shards]
    names = [n for n in _FIELDS if n in sampler.view_columns or all(n in each for each in stored)]
    records = [r for r in sampler.records(names, _MAX_SAMPLES) if r.keys() >= set(names)]
    mean, std = (np.array(sampler.tables["latents"][name]) for name in ("mean", "std"))
    panels = [Panel("Channels", "mean ± std of the draws", partial(_draw_channels, mean, std))]
    rows = [
        ["channels", f"{len(mean):,}"],
        ["their means", _format_range(mean)],
        ["their stds", _format_range(std)],
    ]
    if with_moments := [record for record in records if len(record["mean"])]:
        means, logvars = (_concatenated(with_moments, name) for name in ("mean", "logvar"))
        nats = (0.5 * (means**2 + np.exp(logvars) - 1 - logvars)).mean(0, np.float64)
        panels.append(Panel("KL from N(0, 1)", "nats for each value", partial(_draw_kl, nats)))
        rows += [
            ["their KL in nats", _format_range(nats)],
            ["log-variance", _format_range(logvars)],
        ]
    if records:
        scatter = partial(_draw_components, records, sampler.tables.get("classes") or ())
        panels.append(Panel("Samples", "two principal components", scatter))
        draws = partial(_draw_latents, _concatenated(records, "latent"))
        panels.append(Panel("Stored draws", "% of values; the line is N(0, 1)", draws))
    if with_moments:
        chart = partial(histogram, values=logvars, label="log-variance")
        panels.append(Panel("Log-variance", "% of values", chart))
    if records and "length" in names:
        lengths = np.array([record["length"] for record in records])
        chart = partial(histogram, values=lengths, label="latent steps", integer=True)
        panels.append(Panel("Lengths", "% of samples", chart))
        rows.append(["steps", _format_range(lengths)])
    elif records:
        panels.append(
            Panel("One draw", "its first channels", partial(heat_maps, maps=records[0]["latent"]))
        )
        shapes = sorted({record["latent"].shape for record in records})
        rows.append(["shape", ", ".join(map(str, shapes))])
    subtitle = sampler.subtitle(len(records))
    owner = "base" if sampler.release.manifest.view else "release"
    note = f"The means and stds are the {owner}'s own. The rest is over {subtitle}."
    section = Section("latents", ["statistic", "value"], rows, notes=[note])
    return Drawing(page_of_charts(sampler, subtitle, panels), section, "Posteriors")


def _format_range(values: Array) -> str:
    return f"{format_number(values.min())} to {format_number(values.max())}"


def _by_position(record: Record, name: str) -> Array:
    """A field as (positions, channels): a sequence's unpadded steps, or an image's cells."""
    values = np.asarray(record[name], np.float32)
    return values[: record["length"]] if "length" in record else values.reshape(len(values), -1).T


def _concatenated(records: Sequence[Record], name: str) -> Array:
    return np.concatenate([_by_position(record, name) for record in records])


def _draw_channels(mean: Array, std: Array, box: Box) -> None:
    axes, channels = chart_axes(box, "channel", integer_x=True), np.arange(len(mean))
    bars(axes, channels, 1, mean - std, mean + std, PALE_BLUE)
    axes.plot(channels, mean, ".", color=BLUE, markersize=8 if len(mean) <= 32 else 2)


def _draw_kl(nats: Array, box: Box) -> None:
    heights = np.minimum(nats, 1.1 * np.nanmax(plottable(nats)))  # an infinite bar stays visible
    bars(chart_axes(box, "channel", integer_x=True), np.arange(len(nats)), 1, 0, heights)


def _draw_latents(values: Array, box: Box) -> None:
    """Draw a histogram of the values, and the standard normal density for comparison."""
    axes, bin_width = histogram(box, values, "value")
    x = np.linspace(values.min(), values.max(), 120, dtype=np.float64)
    percentages = 100 * bin_width * np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    axes.plot(x, percentages, color=ORANGE, linewidth=1.5)


def _draw_components(records: Sequence[Record], classes: Sequence[str], box: Box) -> None:
    """Scatter the samples on two principal components, coloured by the most common classes.

    A sample is its posterior's mean if that is stored. A sequence is averaged over its steps,
    and an image of one of several buckets over its cells.
    """
    steps = (
        _by_position(record, "mean" if len(record["mean"]) else "latent") for record in records
    )
    varies = "length" in records[0] or len({record["latent"].shape for record in records}) > 1
    rows = np.array([s.mean(0) if varies else s.reshape(-1) for s in steps], float)
    rows = rows[:, spread(_MAX_FEATURES, rows.shape[1])]
    rows -= rows.mean(0)
    directions = np.linalg.eigh(rows.T @ rows)[1][:, :-3:-1]
    # The sign of an eigenvector is arbitrary, so fix it to get the same picture everywhere.
    directions *= np.sign([each[np.abs(each).argmax()] for each in directions.T])
    points = np.pad(rows @ directions, [(0, 0), (0, 2 - directions.shape[1])])

    labels = [int(r["label"]) if np.ndim(r.get("label", [])) == 0 else None for r in records]
    common = Counter(label for label in labels if label is not None).most_common(len(SERIES))
    colours = dict(zip(sorted(label for label, _ in common), SERIES, strict=False))
    axes = chart_axes(box.inset(right=58 if colours else 0))
    dots = [BLUE if label is None else colours.get(label, MISSING) for label in labels]
    x, y = points.T
    axes.scatter(x, y, 13 if len(points) > 50 else 36, dots, alpha=0.75, linewidths=0)
    if colours:
        names = [str(classes[n] if 0 <= n < len(classes) else n) for n in colours]
        box.inset(left=box.width - 58).legend(list(zip(names, SERIES, strict=False)), size=9)
