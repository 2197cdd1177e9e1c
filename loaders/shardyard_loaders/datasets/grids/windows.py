"""Windows of time from a grid, to train an emulator on."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.datasets.base import Batch, Identity, Request
from shardyard_loaders.datasets.grids.base import GridDataset, require_window_fits
from shardyard_loaders.storage.grids.opening import Opening, OpenStates, Statistics
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SourceError
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.times import Date


class Windows(GridDataset):
    """One sample for each starting time: `prognostic`, `boundary` and `label` at every step.

    They are float32 of (steps, channels, H, W), with `hist` + 1 times folded into the channels,
    oldest first. On one grid, `prognostic` and `label` are views of the same memory.

    Args:
        data: A REF, or a Zarr store, NetCDF file, glob or xarray dataset to read in place.
        hist: How many earlier times an input has beside its newest.
        steps: How many times in a row the model is applied to one sample.
        stride: The spacing of the times inside a sample. Samples start one time apart.
        prognostic: With `boundary`, a preset or a list of channels. A release has its own.
        means: With `stds`, the statistics of data in place: a store, a file or a mapping.
            For OM4.zarr they default to OM4_means.zarr and OM4_stds.zarr beside it.
        start: With `end`, which is excluded, the dates to keep to, in the data's calendar.
        climatology: In place, the (start, end) over which derived anomalies take their daily
            means. It defaults to the dataset's own times; for validation, give those of training.
        labels: A REF, store or dataset with the same times, whose grid the labels come from.
        normalize_before_mask: If false, `masked_fill_value` is normalised too.
        masked_fill_value: The value on land.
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
    ) -> None:
        hist = whole_number("hist", hist, least=0)
        self._steps = steps = whole_number("steps", steps, least=1)
        self._stride = stride = whole_number("stride", stride, least=1)
        given = Opening(data, split, store, prognostic, boundary, means, stds, start, end)
        given = data if isinstance(data, Opening) else replace(given, climatology=climatology)
        inputs = OpenStates(given)
        span = stride * (steps * (hist + 1) + hist) + 1
        require_window_fits(inputs.states, span, f"hist={hist}, steps={steps}, stride={stride}")
        arguments = inputs.opening.arguments() | {"hist": hist, "steps": steps, "stride": stride}
        targets = inputs if labels is None else _open_labels(labels, given, inputs)
        if targets is not inputs:
            arguments["labels"] = targets.opening.arguments()
        super().__init__(
            Identity("Windows", arguments),
            inputs,
            targets,
            len(inputs.states.times) - span + 1,
            hist=hist,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
            limit=limit,
        )

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        return self._read_steps(request.indices, buffers)

    def _first_time(self, index: int) -> int:
        return index


def _open_labels(labels: Any, given: Opening, inputs: OpenStates) -> OpenStates:
    if _same(labels, given.data):
        return inputs  # with the statistics that were given for it
    if isinstance(labels, GridDataset):
        opening = labels._opening
    elif isinstance(labels, Opening):
        opening = labels
    elif isinstance(labels, dict):  # as a saved state has it
        opening = Opening(**labels, store=given.store)
    else:
        opening = Opening(labels, store=given.store)
        opening = replace(opening, split=given.split) if opening.is_release else opening
    ours = inputs.states
    channels = ours.grid.channels
    start, end = opening.start or given.start, opening.end or given.end
    opened = OpenStates(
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


def _same_states(ours: Opening, theirs: Opening) -> bool:
    names = ("data", "split", "means", "stds", "mask")
    return all(_same(getattr(ours, name), getattr(theirs, name)) for name in names)


def _same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str | os.PathLike) and str(one) == str(other))
