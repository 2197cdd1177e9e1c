"""Cutting windows of time, and crops of space, out of a grid's states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.reader import Batch, BatchReader, DatasetInfo, Identity, Request
from shardyard_loaders.sampling.order import Indices, draw_many
from shardyard_loaders.storage.base import SampleOrigin
from shardyard_loaders.storage.grids.opening import ReopenableStates
from shardyard_loaders.storage.grids.released import RemoteStates
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.formats.grids.grid import ALL_CELLS, Cells, Floats, States
from shardyard_store.formats.grids.times import NO_CALENDAR
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH

Kind = Literal["prognostic", "boundary", "label"]


@dataclass(frozen=True)
class WindowShape:
    """Which of a grid's times make up each window."""

    inputs: int
    targets: int
    """How many times are folded into the channels of one step's input, and of its label."""
    steps: int
    stride: int
    """The distance between two times inside a window."""
    spacing: int
    """The distance between the first times of two consecutive windows."""
    arguments: str
    """The user's arguments that gave this shape, for errors."""

    @property
    def offsets(self) -> Indices:
        """Each time of a window, counted from its first."""
        return self.stride * np.arange(self.inputs + self.steps * self.targets)

    @property
    def input_offsets(self) -> Indices:
        """The input times of each step in turn."""
        places = self.targets * np.arange(self.steps)[:, None] + np.arange(self.inputs)
        offsets: Indices = self.offsets[places.ravel()]
        return offsets

    def starts(self, states: States) -> Indices:
        """The first time of each window. None spans a gap."""
        span, runs = int(self.offsets[-1]) + 1, states.times.runs()
        if (longest := max(map(len, runs))) < span:
            between = " between gaps" if runs[1:] else ""
            raise UsageError(
                f"{states.title} has {longest} times{between}, and one window with "
                f"{self.arguments} is longer: it spans {span}. Lower these, or take a longer split."
            )
        return np.concatenate([np.arange(r.start, r.stop - span + 1, self.spacing) for r in runs])


@dataclass(frozen=True)
class CellOptions:
    """Which cells a batch has, and what those without a value hold."""

    normalize_before_mask: bool
    masked_fill_value: float
    crop: tuple[int, int] | None = None
    valid: bool = False

    @classmethod
    def of(
        cls, normalize_before_mask: bool, fill: object, crop: object = None, valid: bool = False
    ) -> "CellOptions":
        check_choice("normalize_before_mask", normalize_before_mask, True, False)
        check_choice("valid", valid, True, False)
        if isinstance(fill, bool) or not isinstance(fill, Real):
            raise UsageError(f"masked_fill_value must be a number, not {fill!r}.")
        if crop is None:
            return cls(normalize_before_mask, float(fill), None, valid)
        if not isinstance(crop, Sequence) or len(crop) != 2:
            raise UsageError(f"crop must be (height, width), not {crop!r}.")
        height, width = (whole_number("A side of crop", each, minimum=1) for each in crop)
        return cls(normalize_before_mask, float(fill), (height, width), valid)


class WindowsReader(BatchReader):
    """Reads tensors of (sample, step, channels, H, W)."""

    def __init__(
        self,
        identity: Identity,
        inputs: ReopenableStates,
        labels: ReopenableStates,
        window: WindowShape,
        options: CellOptions,
    ) -> None:
        self.inputs, self.labels, self.window, self.options = inputs, labels, window, options
        self._require_crop_fits()

        self._starts = window.starts(inputs.states)
        version = inputs.states.version
        if labels is not inputs:
            version = hash_json([version, labels.states.version])[:VERSION_LENGTH]
        self.info = DatasetInfo(
            identity,
            version,
            length=len(self._starts),
            remote=any(isinstance(each.states, RemoteStates) for each in (inputs, labels)),
            # Data in place is normalised as it is read, by many short calls that need the GIL.
            backend="threads" if inputs.opening.is_release else "processes",
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        window, starts = self.window, self._starts[request.indices, None]
        corners = self._corners(request)
        input_times, all_times = starts + window.input_offsets, starts + window.offsets

        def fold(states: torch.Tensor, width: int) -> torch.Tensor:
            """View (sample, time, C, H, W) as steps of `width` times each."""
            samples, _, channels, *field = states.shape
            return states.view(samples, window.steps, width * channels, *field)

        if self.labels is self.inputs:
            # Each step's label is in the next step's input, so one buffer holds both.
            states, valid = self._gather("label", all_times, corners, buffers)
            label, valid = (each[:, window.inputs :] for each in (states, valid))
            prognostic = states.as_strided(
                (len(states), window.steps, window.inputs * states.shape[2], *states.shape[3:]),
                (states.stride(0), window.targets * states[0, 0].numel(), *states.stride()[2:]),
            )
        else:
            states, _ = self._gather("prognostic", input_times, corners, buffers)
            prognostic = fold(states, window.inputs)
            label, valid = self._gather("label", all_times[:, window.inputs :], corners, buffers)
        boundary, _ = self._gather("boundary", input_times, corners, buffers)
        batch = {
            "key": self.inputs.states.times[starts[:, 0]].keys(),
            "prognostic": prognostic,
            "boundary": fold(boundary, window.inputs),
            "label": fold(label, window.targets),
        }
        if self.options.valid:
            batch["valid"] = fold(valid, window.targets)
        if self.options.crop:
            batch["crop_top_left"] = torch.from_numpy(corners)
        return batch

    def ranges(self, request: Request) -> Iterator[Range]:
        window, starts = self.window, self._starts[request.indices, None]
        offsets: dict[Kind, Indices] = {
            "prognostic": window.input_offsets,
            "boundary": window.input_offsets,
            "label": window.offsets[window.inputs :],
        }
        for kind, each in offsets.items():
            states, channels = self.channels_of(kind)
            if isinstance(states, RemoteStates):
                yield from states.ranges(channels, np.unique(starts + each).tolist())

    def origin(self, index: int) -> SampleOrigin:
        states, time = self.inputs.states, int(self._starts[index])
        return SampleOrigin(states.times.key(time), *states.origin(time))

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """The key of each window, and the parts of its first date."""
        times = self.inputs.states.times[self._starts]
        table = {"key": pa.array(times.keys(), pa.string())}
        if times.calendar != NO_CALENDAR:
            dates = times.dates()
            for part in ("year", "month", "day", "hour"):
                table[part] = pa.array([getattr(date, part) for date in dates], pa.int64())
        return pa.table(table)

    def channels_of(self, kind: Kind) -> tuple[States, range]:
        """Return the states that a kind of tensor is read from, and its channels in them."""
        states = (self.labels if kind == "label" else self.inputs).states
        channels = states.grid.channels
        split = len(channels.prognostic)
        return states, range(split, len(channels.names)) if kind == "boundary" else range(split)

    def _require_crop_fits(self) -> None:
        crop, states = self.options.crop, self.inputs.states
        if crop and self.labels.states.grid.shape != states.grid.shape:
            raise UsageError("crop needs the labels on a grid of the same shape as the inputs'.")
        if crop and any(np.greater(crop, states.grid.shape)):
            raise UsageError(f"crop is {crop}, and {states.title} has only {states.grid.shape}.")

    def _corners(self, request: Request) -> Indices:
        """The first row and column of each sample's crop."""
        corners = np.zeros((len(request), 2), np.int64)
        for axis, size in enumerate(self.options.crop or ()):
            places = self.inputs.states.grid.shape[axis] - size + 1
            corners[:, axis] = draw_many(request.seeds, axis) % np.uint64(places)
        return corners

    def _gather(
        self, kind: Kind, times: Indices, corners: Indices, buffers: Buffers
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Read (sample, time, C, H, W) at `times`, and each distinct state only once.

        Also returns which of those cells have a value, if the batch needs that; else the states.
        """
        states, channels = self.channels_of(kind)
        height, width = self.options.crop or states.grid.shape
        tensor = buffers.empty((*times.shape, len(channels), height, width), torch.float32)
        needs_valid = self.options.valid and kind == "label"
        valid = buffers.empty(tensor.shape, torch.bool) if needs_valid else tensor
        values = tensor.numpy()
        by_corner: dict[tuple[int, int], dict[int, tuple[int, int]]] = {}
        repeats = []
        for sample, (top, left) in enumerate(corners.tolist()):
            first_places = by_corner.setdefault((top, left), {})
            for column, time in enumerate(times[sample].tolist()):
                if (first := first_places.setdefault(time, (sample, column))) != (sample, column):
                    repeats.append(((sample, column), first))
        for (top, left), places in by_corner.items() if channels else ():
            cells = (
                np.s_[top : top + height, left : left + width] if self.options.crop else ALL_CELLS
            )
            targets = {time: values[place] for time, place in places.items()}
            states.read(channels, targets, cells, keep_nan=needs_valid)
            for place in places.values() if needs_valid else ():
                has_value = np.equal(values[place], values[place], out=valid.numpy()[place])
                values[place].view(np.int32)[...] *= has_value  # NaN times zero would stay NaN
            self._fill_land(states, channels, cells, list(targets.values()))
        for array in (values, valid.numpy()) if needs_valid else (values,):
            for place, original in repeats:
                array[place] = array[original]
        return tensor, valid

    def _fill_land(
        self, states: States, channels: range, cells: Cells, slots: list[Floats]
    ) -> None:
        options, grid = self.options, states.grid
        if options.masked_fill_value or not options.normalize_before_mask:
            on_land = np.full(len(channels), options.masked_fill_value, np.float32)
            if not options.normalize_before_mask:
                on_land = (on_land - grid.mean[channels]) / grid.std[channels]
            land = ~grid.mask[(slice(channels.start, channels.stop), *cells)]
            for slot in slots:
                np.copyto(slot, on_land[:, None, None], where=land)


class RolloutReader(WindowsReader):
    """Reads windows of one step, and drops the step axis."""

    def read(self, request: Request, buffers: Buffers) -> Batch:
        batch = super().read(request, buffers)
        return {name: each if name == "key" else each[:, 0] for name, each in batch.items()}
