"""Latent statistics: what each channel carries, and how the values and the samples are spread."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardyard_assets.previews.canvas import Box, Canvas
from shardyard_assets.previews.charts import Array, Axes, figure, heat_maps, histogram, range_of
from shardyard_assets.previews.colours import BLUE, NO_VALUE, ORANGE, PALE_BLUE, SERIES
from shardyard_assets.previews.content import Drawn, Section
from shardyard_assets.previews.fields import Panel, page_of
from shardyard_assets.previews.sampler import Sampler, spread

_MOST_SAMPLES = 640
_MOST_FEATURES = 512
_FIELDS = ("latent", "mean", "logvar", "length", "label")
Record = Mapping[str, Any]


def draw(sampler: Sampler) -> Drawn:
    names = [name for name in _FIELDS if name in sampler.tables["fields"]]
    records = [r for r in sampler.records(names, _MOST_SAMPLES) if r.keys() >= set(names)]
    mean, std = (np.array(sampler.tables["latents"][name]) for name in ("mean", "std"))
    panels = [Panel("Channels", "mean ± std of the draws", partial(_channels, mean, std))]
    rows = [
        ["channels", f"{len(mean):,}"],
        ["their means", _span(mean)],
        ["their stds", _span(std)],
    ]
    if with_moments := [record for record in records if len(record["mean"])]:
        means, logvars = (_joined(with_moments, name) for name in ("mean", "logvar"))
        nats = (0.5 * (means**2 + np.exp(logvars) - 1 - logvars)).mean(0, np.float64)
        panels.append(Panel("KL from N(0, 1)", "nats for each value", partial(_bars, nats)))
        rows += [["their KL in nats", _span(nats)], ["log-variance", _span(logvars)]]
    if records:
        cloud = partial(_cloud, records, sampler.tables.get("classes") or ())
        panels.append(Panel("Samples", "two principal components", cloud))
        draws = partial(_draws, _joined(records, "latent"))
        panels.append(Panel("Stored draws", "% of values; the line is N(0, 1)", draws))
    if with_moments:
        spread_of = partial(histogram, values=logvars, label="log-variance")
        panels.append(Panel("Log-variance", "% of values", spread_of))
    if records and "length" in names:
        lengths = np.array([record["length"] for record in records])
        spread_of = partial(histogram, values=lengths, label="latent steps", whole=True)
        panels.append(Panel("Lengths", "% of samples", spread_of))
        rows.append(["steps", _span(lengths)])
    elif records:
        panels.append(
            Panel("One draw", "its first channels", partial(heat_maps, maps=records[0]["latent"]))
        )
        rows.append(["shape", str(records[0]["latent"].shape)])
    subtitle = sampler.subtitle(len(records))
    note = f"The means and stds are the release's own. The rest is over {subtitle}."
    section = Section("latents", ["figure", "value"], rows, notes=[note])
    return Drawn(page_of(sampler, subtitle, panels), section, "Posteriors")


def _span(values: Array) -> str:
    return f"{figure(values.min())} to {figure(values.max())}"


def _by_step(record: Record, name: str) -> Array:
    """The valid steps of a sequence, or the cells of an image, by channels."""
    values = np.asarray(record[name], np.float32)
    return values[: record["length"]] if "length" in record else values.reshape(len(values), -1).T


def _joined(records: Sequence[Record], name: str) -> Array:
    return np.concatenate([_by_step(record, name) for record in records])


def _channel_axes(canvas: Canvas, box: Box, count: int, span: tuple[float, float]) -> Axes:
    return Axes(canvas, box, (-0.7, count - 0.3), span, "channel", whole="x")


def _channels(mean: Array, std: Array, canvas: Canvas, box: Box) -> None:
    axes = _channel_axes(canvas, box, len(mean), range_of([mean - std, mean + std]))
    for at, (middle, reach) in enumerate(zip(mean, std, strict=True)):
        canvas.fill(axes.bar(at - 0.4, at + 0.4, middle - reach, middle + reach), PALE_BLUE)
    for at, middle in enumerate(mean):
        canvas.dot(axes.at(at, middle), BLUE, 2.5 if len(mean) <= 32 else 1)


def _bars(values: Array, canvas: Canvas, box: Box) -> None:
    axes = _channel_axes(canvas, box, len(values), (0, 1.1 * range_of(values, 0)[1]))
    for at, value in enumerate(values):
        canvas.fill(axes.bar(at - 0.4, at + 0.4, 0, value), BLUE)


def _draws(values: Array, canvas: Canvas, box: Box) -> None:
    axes, width = histogram(canvas, box, values, "value")
    xs = np.linspace(values.min(), values.max(), 120, dtype=np.float64)
    shares = 100 * width * np.exp(-(xs**2) / 2) / np.sqrt(2 * np.pi)
    canvas.line(map(axes.at, xs, shares), ORANGE, 1.5)


def _cloud(records: Sequence[Record], classes: Sequence[str], canvas: Canvas, box: Box) -> None:
    """By the posterior's mean, if it is known. A sequence is averaged over its steps."""
    steps = (_by_step(record, "mean" if len(record["mean"]) else "latent") for record in records)
    rows = np.array([s.mean(0) if "length" in records[0] else s.reshape(-1) for s in steps], float)
    rows = rows[:, spread(_MOST_FEATURES, rows.shape[1])]
    rows -= rows.mean(0)
    directions = np.linalg.eigh(rows.T @ rows)[1][:, :-3:-1]
    # Either sign is right, and libraries differ in which they give.
    directions *= np.sign([each[np.abs(each).argmax()] for each in directions.T])
    points = np.pad(rows @ directions, [(0, 0), (0, 2 - directions.shape[1])])

    labels = [int(r["label"]) if np.ndim(r.get("label", [])) == 0 else None for r in records]
    usual = Counter(label for label in labels if label is not None).most_common(len(SERIES))
    colours = dict(zip(sorted(label for label, _ in usual), SERIES, strict=False))
    plot = box.inset(right=58 if colours else 0, bottom=14)
    axes = Axes(canvas, plot, range_of(points[:, 0]), range_of(points[:, 1]))
    for point, label in zip(points, labels, strict=True):
        colour = BLUE if label is None else colours.get(label, NO_VALUE)
        canvas.dot(axes.at(*point), f"{colour}c0", 1.8 if len(points) > 50 else 3)
    for row, (label, colour) in enumerate(colours.items()):
        y = axes.box.top + 7 + 14.5 * row
        canvas.dot((plot.right + 5, y), colour, 3)
        name = classes[label] if 0 <= label < len(classes) else str(label)
        canvas.text((plot.right + 12, y), name, size=10, most=48)
