"""Windows of time cut from a grid: `Windows` to train an emulator, and `Rollout` to run one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.datasets.grids.base import GridDataset, opening_of
from shardyard_loaders.datasets.grids.reader import (
    CellOptions,
    RolloutReader,
    WindowShape,
    WindowsReader,
)
from shardyard_loaders.datasets.reader import Identity
from shardyard_loaders.storage.grids.opening import GridArguments, ReopenableStates, Statistics
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.times import Date, Frequency, Gaps

Options = dict[str, int]


class Windows(GridDataset):
    """One sample for each starting time, with `prognostic`, `boundary` and `label` at every step.

    Each is float32 of (steps, channels, H, W), with its times folded into the channels, oldest
    first. If inputs and labels come from one grid, `prognostic` and `label` share memory.

    Args:
        data: A REF, or a Zarr store, NetCDF file, glob or xarray dataset to read in place.
        hist: How many earlier times an input has besides its newest. A label has as many times.
        inputs: With `targets`, the numbers of input and label times, in place of `hist`.
        steps: How many times in a row the model is applied to one sample.
        stride: The spacing of the times inside a sample. Samples start one time apart.
        prognostic: Like `boundary`, a preset or a list of channels. A release has its own.
        means: With `stds`, the statistics of data in place: a store, a file or a mapping.
            For OM4.zarr they default to OM4_means.zarr and OM4_stds.zarr beside it.
        start: With `end`, which is excluded, the range of dates to use, in the data's calendar.
        climatology: For data in place, the (start, end) over which the daily means of derived
            anomalies are taken. It defaults to the dataset's own times; for validation, give
            those of training.
        labels: A REF, store or dataset with the same times, to take the labels from.
        normalize_before_mask: If false, `masked_fill_value` is normalised too.
        masked_fill_value: The value on land.
        static: The fields with no time that `static` has. A release has its own.
        select: For data in place, one value of each further dimension, as in {"number": 0}, and
            ranges of `lat` and `lon`.
        frequency: Take only every so many times, such as "6h", or with a number every n-th.
        gaps: With "skip", missing times are no error, and no window spans one.
        crop: The (height, width) of a seeded random part of the grid, at `crop_top_left`.
        valid: Whether to add `valid`, which is false for label cells that are land or NaN.
    """

    def __init__(
        self,
        data: Any,
        split: str | None = None,
        *,
        hist: int = 1,
        steps: int = 4,
        stride: int = 1,
        prognostic: Names = None,
        boundary: Names = None,
        means: Statistics | None = None,
        stds: Statistics | None = None,
        start: Date | None = None,
        end: Date | None = None,
        climatology: Sequence[Date | None] | None = None,
        labels: Any = None,
        normalize_before_mask: bool = True,
        masked_fill_value: float = 0.0,
        store: str | os.PathLike[str] | None = None,
        limit: int | None = None,
        inputs: int | None = None,
        targets: int | None = None,
        static: Names = None,
        select: Mapping[str, Any] | None = None,
        frequency: Frequency | None = None,
        gaps: Gaps | None = None,
        crop: tuple[int, int] | None = None,
        valid: bool = False,
    ) -> None:
        inputs, targets, options = _times_per_step(hist, inputs, targets)
        steps = whole_number("steps", steps, minimum=1)
        stride = whole_number("stride", stride, minimum=1)
        options |= {"steps": steps, "stride": stride}
        cells = CellOptions.of(normalize_before_mask, masked_fill_value, crop, valid)
        given = data
        if not isinstance(data, GridArguments):
            given = GridArguments(data, split, store, prognostic, boundary, means, stds, start, end)
            given = replace(given, climatology=climatology, static=static, select=select)
            given = replace(given, frequency=frequency, gaps=gaps)
        opened = ReopenableStates(given)
        shape = WindowShape(inputs, targets, steps, stride, 1, _shown(options))
        arguments = opened.opening.arguments() | options
        labelled = opened if labels is None else _open_labels(labels, given, opened)
        if labelled is not opened:
            arguments["labels"] = labelled.opening.arguments()
        reader = WindowsReader(Identity("Windows", arguments), opened, labelled, shape, cells)
        super().__init__(reader, limit)


class Rollout(GridDataset):
    """Consecutive windows: the `label` of each has the newest times of the next `prognostic`.

    `prognostic`, `boundary` and `label` are float32 of (channels, H, W). Times at the end that do
    not fill a window are unused. After a gap the windows start anew. The arguments are those of
    `Windows`.
    """

    def __init__(
        self,
        data: Any,
        split: str | None = None,
        *,
        hist: int = 1,
        prognostic: Names = None,
        boundary: Names = None,
        means: Statistics | None = None,
        stds: Statistics | None = None,
        start: Date | None = None,
        end: Date | None = None,
        climatology: Sequence[Date | None] | None = None,
        normalize_before_mask: bool = True,
        masked_fill_value: float = 0.0,
        store: str | os.PathLike[str] | None = None,
        limit: int | None = None,
        inputs: int | None = None,
        targets: int | None = None,
        stride: int = 1,
        static: Names = None,
        select: Mapping[str, Any] | None = None,
        frequency: Frequency | None = None,
        gaps: Gaps | None = None,
    ) -> None:
        inputs, targets, options = _times_per_step(hist, inputs, targets)
        if (stride := whole_number("stride", stride, minimum=1)) > 1:
            options["stride"] = stride
        cells = CellOptions.of(normalize_before_mask, masked_fill_value)
        given = data
        if not isinstance(data, GridArguments):
            given = GridArguments(data, split, store, prognostic, boundary, means, stds, start, end)
            given = replace(given, climatology=climatology, static=static, select=select)
            given = replace(given, frequency=frequency, gaps=gaps)
        opened = ReopenableStates(given)
        shape = WindowShape(inputs, targets, 1, stride, stride * targets, _shown(options))
        identity = Identity("Rollout", opened.opening.arguments() | options)
        super().__init__(RolloutReader(identity, opened, opened, shape, cells), limit)


def _times_per_step(hist: int, inputs: int | None, targets: int | None) -> tuple[int, int, Options]:
    """Return the numbers of input and label times, and the arguments that state them."""
    hist = whole_number("hist", hist, minimum=0)
    if inputs is None and targets is None:
        return hist + 1, hist + 1, {"hist": hist}
    if hist != 1:
        raise UsageError("inputs and targets take the place of hist. Leave hist out.")
    inputs = whole_number("inputs", hist + 1 if inputs is None else inputs, minimum=1)
    targets = whole_number("targets", inputs if targets is None else targets, minimum=1)
    return inputs, targets, {"inputs": inputs, "targets": targets}


def _shown(options: Options) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def _open_labels(labels: Any, given: GridArguments, inputs: ReopenableStates) -> ReopenableStates:
    """Open the `labels` argument of `Windows`. Return `inputs` itself if it is the same data."""
    if _same(labels, given.data):
        return inputs  # so the labels use the statistics that were given for the inputs
    if isinstance(labels, GridDataset):
        opening = opening_of(labels)
    elif isinstance(labels, GridArguments):
        opening = labels
    elif isinstance(labels, dict):  # from a saved state
        opening = GridArguments(**labels, store=given.store)
    else:
        opening = GridArguments(labels, store=given.store)
        own = {"split": given.split} if opening.is_release else {"select": given.select}
        opening = replace(opening, frequency=given.frequency, gaps=given.gaps, **own)
    ours = inputs.states
    channels = ours.grid.channels
    start, end = opening.start or given.start, opening.end or given.end
    opened = ReopenableStates(
        replace(opening, prognostic=channels.prognostic, boundary=(), start=start, end=end)
    )
    theirs = opened.states
    for mine, other in zip_longest(ours.times.keys(), theirs.times.keys(), fillvalue="no more"):
        if mine != other:
            raise SourceError(
                f"The times of the labels do not match: {theirs.title} has {other} where "
                f"{ours.title} has {mine}. Set `start` and `end` to times that both have."
            )
    return inputs if _same_states(opened.opening, inputs.opening) else opened


def _same_states(ours: GridArguments, theirs: GridArguments) -> bool:
    names = ("data", "split", "means", "stds", "mask")
    is_same = all(_same(getattr(ours, name), getattr(theirs, name)) for name in names)
    return is_same and ours.select == theirs.select


def _same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str | os.PathLike) and str(one) == str(other))
