"""Windows of time cut from a grid: `Windows` to train an emulator, and `Rollout` to run one."""

import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from numbers import Real
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch

from shardyard_loaders.arguments import check_choice, whole_number
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.reader import Batch, BatchReader, DatasetInfo, Identity, Request
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.grids.opening import GridArguments, ReopenableStates, Statistics
from shardyard_loaders.storage.grids.remote import RemoteStates
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Floats, States
from shardyard_store.formats.grids.times import Date
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH

Kind = Literal["prognostic", "boundary", "label"]


@dataclass(frozen=True, eq=False)
class GridContext:
    """The label mask and the coordinates that a model needs besides its batches.

    `label_mask` is (channels, H, W), and true on water. Each resolution is a grid's (lat, lon)
    vectors.
    """

    label_mask: torch.Tensor
    input_resolution_cpu: tuple[torch.Tensor, torch.Tensor]
    output_resolution_cpu: tuple[torch.Tensor, torch.Tensor]

    def to(self, device: torch.device | str | int) -> "GridContext":
        """Return a copy with the mask on `device`."""
        return replace(self, label_mask=self.label_mask.to(device))


class GridDataset(Dataset):
    """What `Windows` and `Rollout` share: the grid's description, and denormalising."""

    def __init__(self, reader: "_WindowsReader", limit: int | None) -> None:
        self._windows = reader
        self._inputs, self._labels = reader.inputs, reader.labels
        self._width = reader.window.width
        super().__init__(reader, limit)

    @property
    def prognostic(self) -> tuple[str, ...]:
        """The names of the prognostic channels at one time. The label has the same channels."""
        return self._inputs.states.grid.channels.prognostic

    @property
    def boundary(self) -> tuple[str, ...]:
        return self._inputs.states.grid.channels.boundary

    @property
    def times(self) -> list[Any]:
        """All times that the samples are cut from, as cftime dates."""
        return self._inputs.states.times.dates()

    @property
    def context(self) -> GridContext:
        states, channels = self._windows.channels_of("label")
        mask = torch.from_numpy(np.tile(states.grid.mask[channels], (self._width, 1, 1)))
        inputs, outputs = (
            (torch.tensor(grid.latitudes), torch.tensor(grid.longitudes))
            for grid in (self._inputs.states.grid, states.grid)
        )
        return GridContext(mask, inputs, outputs)

    def denormalize(
        self, values: torch.Tensor, kind: Kind | None = None, *, fill: float = math.nan
    ) -> torch.Tensor:
        """Convert (..., channels, H, W), of one time or several, back to the source's units.

        Args:
            kind: Selects the statistics and the mask. It may be left out for a label or a
                prognostic input, unless the shape also fits a tensor that has other statistics.
            fill: The value on land.
        """
        check_choice("kind", kind, "prognostic", "boundary", "label", None)
        values = torch.as_tensor(values)
        kind = kind or self._infer_kind(values.shape)
        states, channels = self._windows.channels_of(kind)
        grid, count = states.grid, len(channels)
        shape = (count, *grid.mask.shape[1:])
        found = values.shape[-3:]
        if len(found) < 3 or found[1:] != shape[1:] or (found[0] % count if count else found[0]):
            raise UsageError(
                f"A tensor of shape {tuple(values.shape)} is no {kind} tensor, which ends in "
                f"{shape} for each time. For the forcing, pass kind='boundary'."
            )
        folded = np.tile(np.array(channels, np.intp), found[0] // max(1, count))
        mean, std, water = (
            torch.from_numpy(each[folded]).to(values.device)
            for each in (grid.mean, grid.std, grid.mask)
        )
        return torch.where(water, values * std[:, None, None] + mean[:, None, None], fill)

    def __getitem__(self, index: SupportsIndex) -> Batch:
        if operator.index(index) < 0:
            raise IndexError(f"Index {index} is negative. Windows are counted from the start.")
        return super().__getitem__(index)

    def _infer_kind(self, shape: torch.Size) -> Kind:
        """Infer a tensor's kind from its shape. Raise if it is ambiguous, rather than guess."""
        on_input_grid = shape[-2:] == self._inputs.states.grid.mask.shape[1:]
        if len(shape) < 3 or not on_input_grid:
            return "label"
        if self._labels is self._inputs:
            kinds: list[Kind] = ["label"]
        else:
            same_grid = shape[-2:] == self._labels.states.grid.mask.shape[1:]
            kinds = ["label", "prognostic"] if same_grid else ["prognostic"]
        found, state, forcing = shape[-3], len(self.prognostic), len(self.boundary)
        if found % state:
            return kinds[0]  # no kind fits, which `denormalize` reports
        # An item holds `hist` + 1 times, and users often slice it into single times.
        usual_state = found in (state, state * self._width)
        usual_forcing = found in (forcing, forcing * self._width)
        if forcing and found % forcing == 0 and (usual_forcing or not usual_state):
            kinds.append("boundary")
        if len(kinds) > 1:
            raise UsageError(
                f"A tensor of shape {tuple(shape)} may be a {' or a '.join(kinds)} tensor, and "
                f"their statistics differ. Say which, as in kind='{kinds[-1]}'."
            )
        return kinds[0]


class Windows(GridDataset):
    """One sample for each starting time, with `prognostic`, `boundary` and `label` at every step.

    Each is float32 of (steps, channels, H, W), with `hist` + 1 times folded into the channels,
    oldest first. If inputs and labels come from one grid, `prognostic` and `label` share memory.

    Args:
        data: A REF, or a Zarr store, NetCDF file, glob or xarray dataset to read in place.
        hist: How many earlier times an input has besides its newest.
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
        hist = whole_number("hist", hist, minimum=0)
        steps = whole_number("steps", steps, minimum=1)
        stride = whole_number("stride", stride, minimum=1)
        given = GridArguments(data, split, store, prognostic, boundary, means, stds, start, end)
        given = data if isinstance(data, GridArguments) else replace(given, climatology=climatology)
        inputs = ReopenableStates(given)
        shape = _WindowShape(width=hist + 1, steps=steps, stride=stride, spacing=1)
        shape.check_fits(inputs.states, f"hist={hist}, steps={steps}, stride={stride}")
        arguments = inputs.opening.arguments() | {"hist": hist, "steps": steps, "stride": stride}
        targets = inputs if labels is None else _open_labels(labels, given, inputs)
        if targets is not inputs:
            arguments["labels"] = targets.opening.arguments()
        identity = Identity("Windows", arguments)
        reader = _WindowsReader(
            identity, inputs, targets, shape, normalize_before_mask, masked_fill_value
        )
        super().__init__(reader, limit)


class Rollout(GridDataset):
    """Consecutive windows: the `label` of each is the `prognostic` of the next.

    `prognostic`, `boundary` and `label` are float32 of (channels, H, W). Times at the end that do
    not fill a window are unused. The arguments are those of `Windows`.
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
    ) -> None:
        hist = whole_number("hist", hist, minimum=0)
        given = GridArguments(data, split, store, prognostic, boundary, means, stds, start, end)
        given = data if isinstance(data, GridArguments) else replace(given, climatology=climatology)
        inputs = ReopenableStates(given)
        shape = _WindowShape(width=hist + 1, steps=1, stride=1, spacing=hist + 1)
        shape.check_fits(inputs.states, f"hist={hist}")
        identity = Identity("Rollout", inputs.opening.arguments() | {"hist": hist})
        reader = _RolloutReader(
            identity, inputs, inputs, shape, normalize_before_mask, masked_fill_value
        )
        super().__init__(reader, limit)


@dataclass(frozen=True)
class _WindowShape:
    """Which of a grid's times make up each window."""

    width: int
    """How many times are folded into the channels of one step."""
    steps: int
    stride: int
    """The distance between two times inside a window."""
    spacing: int
    """The distance between the first times of two consecutive windows."""

    @property
    def span(self) -> int:
        """How many of the grid's times one window covers, from its first to its last."""
        return self.stride * ((self.steps + 1) * self.width - 1) + 1

    def check_fits(self, states: States, options: str) -> None:
        if len(states.times) < self.span:
            raise UsageError(
                f"{states.title} has {len(states.times)} times, and one window with {options} is "
                f"longer: it spans {self.span}. Lower these, or take a longer split."
            )

    def times_of(self, indices: Indices) -> Indices:
        """Return time indices of shape (sample, steps + 1, width). The extra step is a label."""
        offsets = np.arange((self.steps + 1) * self.width).reshape(-1, self.width)
        times: Indices = self.spacing * indices[:, None, None] + self.stride * offsets
        return times


class _WindowsReader(BatchReader):
    """Reads tensors of (sample, step, channels, H, W)."""

    def __init__(
        self,
        identity: Identity,
        inputs: ReopenableStates,
        labels: ReopenableStates,
        window: _WindowShape,
        normalize_before_mask: bool,
        masked_fill_value: object,
    ) -> None:
        check_choice("normalize_before_mask", normalize_before_mask, True, False)
        if isinstance(masked_fill_value, bool) or not isinstance(masked_fill_value, Real):
            raise UsageError(f"masked_fill_value must be a number, not {masked_fill_value!r}.")
        self.inputs, self.labels, self.window = inputs, labels, window
        self._normalize_first = normalize_before_mask
        self._fill = float(masked_fill_value)
        version = inputs.states.version
        if labels is not inputs:
            version = hash_json([version, labels.states.version])[:VERSION_LENGTH]
        self.info = DatasetInfo(
            identity,
            version,
            length=(len(inputs.states.times) - window.span) // window.spacing + 1,
            remote=any(isinstance(each.states, RemoteStates) for each in (inputs, labels)),
            # Data in place is normalised as it is read, by many short calls that need the GIL.
            backend="threads" if inputs.opening.is_release else "processes",
        )

    def read(self, request: Request, buffers: Buffers) -> Batch:
        times = self.window.times_of(request.indices)
        if self.labels is self.inputs:
            # Each step's label is the next step's input, so one buffer holds both.
            states = self._gather("prognostic", times, buffers)
            prognostic, label = states[:, :-1], states[:, 1:]
        else:
            prognostic = self._gather("prognostic", times[:, :-1], buffers)
            label = self._gather("label", times[:, 1:], buffers)
        return {
            "key": [self.inputs.states.times.key(time) for time in times[:, 0, 0].tolist()],
            "prognostic": prognostic,
            "boundary": self._gather("boundary", times[:, :-1], buffers),
            "label": label,
        }

    def ranges(self, request: Request) -> Iterator[Range]:
        times = self.window.times_of(request.indices)
        parts: dict[Kind, Indices] = {
            "prognostic": times[:, :-1],
            "boundary": times[:, :-1],
            "label": times[:, 1:],
        }
        for kind, part in parts.items():
            states, channels = self.channels_of(kind)
            if isinstance(states, RemoteStates):
                yield from states.ranges(channels, np.unique(part).tolist())

    def origin(self, index: int) -> Origin:
        states, time = self.inputs.states, index * self.window.spacing
        return Origin(states.times.key(time), *states.origin(time))

    def channels_of(self, kind: Kind) -> tuple[States, range]:
        """Return the states that a kind of tensor is read from, and its channels in them."""
        states = (self.labels if kind == "label" else self.inputs).states
        channels = states.grid.channels
        split = len(channels.prognostic)
        return states, range(split, len(channels.names)) if kind == "boundary" else range(split)

    def _gather(self, kind: Kind, times: Any, buffers: Buffers) -> torch.Tensor:
        """Read the states at `times`, of shape (sample, step, width), each distinct time once."""
        states, channels = self.channels_of(kind)
        shape = (len(channels), *states.grid.mask.shape[1:])
        tensor = buffers.empty((times.size, *shape), torch.float32)
        first_slots: dict[int, Floats] = {}
        repeats = []
        for time, slot in zip(times.ravel().tolist(), tensor.numpy(), strict=True):
            if first_slots.setdefault(time, slot) is not slot:
                repeats.append((slot, first_slots[time]))
        if channels:
            states.read(channels, first_slots)
        if self._fill or not self._normalize_first:
            grid = states.grid
            on_land = np.full(len(channels), self._fill, np.float32)
            if not self._normalize_first:
                on_land = (on_land - grid.mean[channels]) / grid.std[channels]
            land = ~grid.mask[channels]
            for slot in first_slots.values():
                np.copyto(slot, on_land[:, None, None], where=land)
        for slot, original in repeats:
            np.copyto(slot, original)
        return tensor.view(*times.shape[:2], self.window.width * shape[0], *shape[1:])


class _RolloutReader(_WindowsReader):
    """Reads windows of one step, and drops the step axis."""

    def read(self, request: Request, buffers: Buffers) -> Batch:
        batch = super().read(request, buffers)
        return {name: each if name == "key" else each[:, 0] for name, each in batch.items()}


def opening_of(dataset: GridDataset) -> GridArguments:
    """Return the arguments that reopen a dataset's inputs, pinned to their version or path."""
    return dataset._inputs.opening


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
        opening = replace(opening, split=given.split) if opening.is_release else opening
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
    return all(_same(getattr(ours, name), getattr(theirs, name)) for name in names)


def _same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str | os.PathLike) and str(one) == str(other))
