"""What `Windows` and `Rollout` share: a grid's states, its context, and the way back to units."""

import math
import operator
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch

from shardyard_loaders.arguments import check_choice
from shardyard_loaders.cache import Range
from shardyard_loaders.datasets.base import Backend, Batch, Dataset, Identity
from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.grids.opening import OpenStates
from shardyard_loaders.storage.grids.remote import RemoteStates
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import UsageError
from shardyard_store.formats.grids.grid import Floats, States
from shardyard_store.hashing import hash_json
from shardyard_store.releases.manifest import VERSION_LENGTH

Kind = Literal["prognostic", "boundary", "label"]


@dataclass(frozen=True, eq=False)
class GridContext:
    """The label mask, (channels, H, W) and true on water, and each grid's (lat, lon) vectors."""

    label_mask: torch.Tensor
    input_resolution_cpu: tuple[torch.Tensor, torch.Tensor]
    output_resolution_cpu: tuple[torch.Tensor, torch.Tensor]

    def to(self, device: torch.device | str | int) -> "GridContext":
        """A context with the mask on `device`."""
        return replace(self, label_mask=self.label_mask.to(device))


class GridDataset(Dataset):
    """Samples that are runs of a grid's times, with `hist` + 1 of them folded into the channels."""

    _backend: Backend = "threads"
    _steps = 1
    _stride = 1

    def __init__(
        self,
        identity: Identity,
        inputs: OpenStates,
        labels: OpenStates,
        length: int,
        *,
        hist: int,
        normalize_before_mask: bool,
        masked_fill_value: float,
        limit: int | None,
    ) -> None:
        check_choice("normalize_before_mask", normalize_before_mask, True, False)
        fill: object = masked_fill_value
        if isinstance(fill, bool) or not isinstance(fill, Real):
            raise UsageError(f"masked_fill_value must be a number, not {masked_fill_value!r}.")
        self._inputs, self._labels = inputs, labels
        self._opening = inputs.opening
        self._width = hist + 1
        self._normalize_first = normalize_before_mask
        self._fill = float(masked_fill_value)
        version = inputs.states.version
        if labels is not inputs:
            version = hash_json([version, labels.states.version])[:VERSION_LENGTH]
        if not inputs.opening.is_release:
            self._backend = "processes"  # normalising takes many short calls, which need the GIL
        remote = any(isinstance(each.states, RemoteStates) for each in (inputs, labels))
        super().__init__(identity, version, length, limit=limit, remote=remote)

    @property
    def prognostic(self) -> tuple[str, ...]:
        """The names of the prognostic channels, which are also the label's, at one time."""
        return self._inputs.states.grid.channels.prognostic

    @property
    def boundary(self) -> tuple[str, ...]:
        return self._inputs.states.grid.channels.boundary

    @property
    def times(self) -> list[Any]:
        """Every time that the samples are cut from, as cftime's dates."""
        return self._inputs.states.times.dates()

    @property
    def context(self) -> GridContext:
        states, channels = self._side("label")
        mask = torch.from_numpy(np.tile(states.grid.mask[channels], (self._width, 1, 1)))
        inputs, outputs = (
            (torch.tensor(grid.latitudes), torch.tensor(grid.longitudes))
            for grid in (self._inputs.states.grid, states.grid)
        )
        return GridContext(mask, inputs, outputs)

    def denormalize(
        self, values: torch.Tensor, kind: Kind | None = None, *, fill: float = math.nan
    ) -> torch.Tensor:
        """From (..., channels, H, W), at one time or several, to the source's units.

        Args:
            kind: Whose statistics and mask apply. It may be left out for a label or a prognostic
                input, unless the shape also fits a tensor that has other statistics.
            fill: The value on land.
        """
        check_choice("kind", kind, "prognostic", "boundary", "label", None)
        values = torch.as_tensor(values)
        kind = kind or self._kind_of(values.shape)
        states, channels = self._side(kind)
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

    def _ranges(self, indices: Indices, seeds: Seeds) -> Iterator[Range]:
        times = self._times_of(indices)
        parts: dict[Kind, Indices] = {
            "prognostic": times[:, :-1],
            "boundary": times[:, :-1],
            "label": times[:, 1:],
        }
        for kind, part in parts.items():
            states, channels = self._side(kind)
            if isinstance(states, RemoteStates):
                yield from states.ranges(channels, np.unique(part).tolist())

    def _origin(self, index: int) -> Origin:
        states, time = self._inputs.states, self._first_time(index)
        return Origin(states.times.key(time), *states.origin(time))

    def __getitem__(self, index: SupportsIndex) -> Batch:
        if operator.index(index) < 0:
            raise IndexError(f"Index {index} is negative. Windows are counted from the start.")
        return super().__getitem__(index)

    @abstractmethod
    def _first_time(self, index: int) -> int: ...

    def _kind_of(self, shape: torch.Size) -> Kind:
        """A tensor carries no names, so only its shape can tell; and a wrong guess goes unseen."""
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
            return kinds[0]  # it is none of them
        # Items hold `hist` + 1 times, and are often cut into single ones.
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

    def _times_of(self, indices: Indices) -> Indices:
        """(sample, step, offset), with one step more for the last label."""
        firsts = np.array([self._first_time(index) for index in indices.tolist()])
        offsets = np.arange((self._steps + 1) * self._width).reshape(-1, self._width)
        times: Indices = firsts[:, None, None] + self._stride * offsets
        return times

    def _read_steps(self, indices: Indices, buffers: Buffers) -> Batch:
        """Tensors of (sample, step, channels, H, W)."""
        times = self._times_of(indices)
        if self._labels is self._inputs:
            # Each step's label is the next one's input, so one buffer holds both.
            states = self._gather("prognostic", times, buffers)
            prognostic, label = states[:, :-1], states[:, 1:]
        else:
            prognostic = self._gather("prognostic", times[:, :-1], buffers)
            label = self._gather("label", times[:, 1:], buffers)
        return {
            "key": [self._inputs.states.times.key(time) for time in times[:, 0, 0].tolist()],
            "prognostic": prognostic,
            "boundary": self._gather("boundary", times[:, :-1], buffers),
            "label": label,
        }

    def _gather(self, kind: Kind, times: Any, buffers: Buffers) -> torch.Tensor:
        """The states at `times`, (sample, step, offset). Each distinct one is read once."""
        states, channels = self._side(kind)
        shape = (len(channels), *states.grid.mask.shape[1:])
        tensor = buffers.empty((times.size, *shape), torch.float32)
        first: dict[int, Floats] = {}
        repeats = []
        for time, slot in zip(times.ravel().tolist(), tensor.numpy(), strict=True):
            if first.setdefault(time, slot) is not slot:
                repeats.append((slot, first[time]))
        if channels:
            states.read(channels, first)
        if self._fill or not self._normalize_first:
            grid = states.grid
            on_land = np.full(len(channels), self._fill, np.float32)
            if not self._normalize_first:
                on_land = (on_land - grid.mean[channels]) / grid.std[channels]
            land = ~grid.mask[channels]
            for slot in first.values():
                np.copyto(slot, on_land[:, None, None], where=land)
        for slot, original in repeats:
            np.copyto(slot, original)
        return tensor.view(*times.shape[:2], self._width * shape[0], *shape[1:])

    def _side(self, kind: Kind) -> tuple[States, range]:
        states = (self._labels if kind == "label" else self._inputs).states
        channels = states.grid.channels
        split = len(channels.prognostic)
        return states, range(split, len(channels.names)) if kind == "boundary" else range(split)


def require_window_fits(states: States, needed: int, options: str) -> None:
    if len(states.times) < needed:
        raise UsageError(
            f"{states.title} has {len(states.times)} times, and one window with {options} is "
            f"longer: it spans {needed}. Lower these, or take a longer split."
        )
