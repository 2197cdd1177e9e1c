"""What describes a grid to its user: its channels, statistics, coordinates and static fields."""

import math
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray

from shardyard_loaders.arguments import check_choice
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.datasets.grids.reader import Kind, WindowsReader
from shardyard_loaders.datasets.reader import Batch
from shardyard_loaders.storage.grids.opening import GridArguments, ReopenableStates
from shardyard_store.errors import UsageError, needs_extra
from shardyard_store.formats.grids.grid import Floats, Grid, Mask

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False)
class GridContext:
    """The label mask and the coordinates that a model needs besides its batches.

    `label_mask` is (channels, H, W), and true on water. Each resolution is a grid's (lat, lon):
    vectors, or on a curvilinear or projected grid two (H, W) arrays.
    """

    label_mask: torch.Tensor
    input_resolution_cpu: tuple[torch.Tensor, torch.Tensor]
    output_resolution_cpu: tuple[torch.Tensor, torch.Tensor]

    def to(self, device: torch.device | str | int) -> "GridContext":
        """Return a copy with the mask on `device`."""
        return replace(self, label_mask=self.label_mask.to(device))


class _Statistics(Mapping[str, torch.Tensor]):
    """Finds `tendency_std` only when it is asked for, as that may read every time."""

    _NAMES = ("mean", "std", "tendency_std")

    def __init__(self, opened: ReopenableStates) -> None:
        self._opened = opened
        self._found = {"mean": opened.states.grid.mean, "std": opened.states.grid.std}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name == "tendency_std" and name not in self._found:
            self._found[name] = self._opened.states.tendency_std()
        return torch.tensor(self._found[name])

    def __contains__(self, name: object) -> bool:
        return name in self._NAMES

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)

    def __repr__(self) -> str:
        return repr({name: self[name] if name in self._found else ... for name in self})


class GridDataset(Dataset):
    """What `Windows` and `Rollout` share: the grid's description, and denormalising."""

    def __init__(self, reader: WindowsReader, limit: int | None) -> None:
        self._windows = reader
        self._inputs, self._labels = reader.inputs, reader.labels
        self._statistics = _Statistics(reader.inputs)
        super().__init__(reader, limit)

    @property
    def prognostic(self) -> tuple[str, ...]:
        """The names of the prognostic channels at one time. The label has the same channels."""
        return self._inputs.states.grid.channels.prognostic

    @property
    def boundary(self) -> tuple[str, ...]:
        return self._inputs.states.grid.channels.boundary

    @property
    def levels(self) -> dict[str, float | None]:
        """Each channel's level, in the units of the source's coordinate; None if it has none."""
        info = self._inputs.states.info
        return {name: info[name].level for name in (*self.prognostic, *self.boundary)}

    @property
    def statistics(self) -> Mapping[str, torch.Tensor]:
        """`mean`, `std` and `tendency_std` in the source's units: prognostic, then boundary."""
        return self._statistics

    @property
    def static(self) -> torch.Tensor:
        """The fields with no time, as (field, H, W). Each is normalised over its own cells."""
        fields, mean, std = self._static_fields()
        return torch.from_numpy(np.nan_to_num((fields - mean[:, None, None]) / std[:, None, None]))

    @property
    def static_names(self) -> tuple[str, ...]:
        return tuple(self._inputs.states.static)

    @property
    def times(self) -> list[Any]:
        """All times that the samples are cut from, as cftime dates or else as numbers."""
        return self._inputs.states.times.dates()

    @property
    def context(self) -> GridContext:
        states, channels = self._windows.channels_of("label")
        times = self._windows.window.targets
        mask = torch.from_numpy(np.tile(states.grid.mask[channels], (times, 1, 1)))
        inputs, outputs = (
            (torch.tensor(grid.latitudes), torch.tensor(grid.longitudes))
            for grid in (self._inputs.states.grid, states.grid)
        )
        return GridContext(mask, inputs, outputs)

    def denormalize(
        self,
        values: torch.Tensor,
        kind: Kind | Literal["static"] | None = None,
        *,
        fill: float = math.nan,
        crop_top_left: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Convert (..., channels, H, W), of one time or several, back to the source's units.

        Args:
            kind: Selects the statistics and the mask. It may be left out for a label or a
                prognostic input, unless the shape also fits a tensor that has other statistics.
            fill: The value on land.
            crop_top_left: For crops, the item's or the batch's, which says where the land is.
        """
        check_choice("kind", kind, "prognostic", "boundary", "label", "static", None)
        values = torch.as_tensor(values)
        kind = kind or self._infer_kind(values.shape)
        water, mean, std = self._normalization(kind)
        count, found, crop = len(water), values.shape[-3:], self._windows.options.crop
        if (
            len(found) < 3
            or found[1:] not in (water.shape[1:], crop)
            or (found[0] % count if count else found[0])
        ):
            raise UsageError(
                f"A tensor of shape {tuple(values.shape)} is no {kind} tensor, which ends in "
                f"{(count, *(crop or water.shape[1:]))} for each time. For the forcing, pass "
                "kind='boundary'."
            )
        if found[1:] != water.shape[1:]:
            water = _crops_of(water, values.shape, crop_top_left)
        folded = np.tile(np.arange(count), found[0] // max(1, count))
        scale, offset, keep = (
            torch.from_numpy(each).to(values.device)
            for each in (
                std[folded, None, None],
                mean[folded, None, None],
                water[..., folded, :, :],
            )
        )
        return torch.where(keep, values * scale + offset, fill)

    def __getitem__(self, index: SupportsIndex) -> Batch:
        if operator.index(index) < 0:
            raise IndexError(f"Index {index} is negative. Windows are counted from the start.")
        return super().__getitem__(index)

    def _static_fields(self) -> tuple[Floats, Floats, Floats]:
        """The static fields in the source's units, and their means and deviations."""
        states = self._inputs.states
        fields = np.array(list(states.static.values()), np.float32).reshape(-1, *states.grid.shape)
        mean, std = (
            np.array([measure(field, dtype=np.float64) for field in fields], np.float32)
            for measure in (np.nanmean, np.nanstd)
        )
        return fields, mean, np.where(std > 0, std, np.float32(1))

    def _normalization(self, kind: Kind | Literal["static"]) -> tuple[Mask, Floats, Floats]:
        """The mask, means and deviations of one time of a kind of tensor."""
        if kind == "static":
            fields, mean, std = self._static_fields()
            return ~np.isnan(fields), mean, std
        states, channels = self._windows.channels_of(kind)
        return states.grid.mask[channels], states.grid.mean[channels], states.grid.std[channels]

    def _infer_kind(self, shape: torch.Size) -> Kind:
        """Infer a tensor's kind from its shape. Raise if it is ambiguous, rather than guess."""
        window, crop = self._windows.window, self._windows.options.crop
        if len(shape) < 3 or shape[-2:] not in (self._inputs.states.grid.shape, crop):
            return "label"
        if self._labels is self._inputs:
            kinds: list[Kind] = ["label"]
        else:
            same_grid = shape[-2:] in (self._labels.states.grid.shape, crop)
            kinds = ["label", "prognostic"] if same_grid else ["prognostic"]
        found, state, forcing = shape[-3], len(self.prognostic), len(self.boundary)
        if found % state:
            return kinds[0]  # no kind fits, which `denormalize` reports
        # An item holds several times, and users often slice it into single ones.
        usual_state = found in (state, state * window.inputs, state * window.targets)
        usual_forcing = found in (forcing, forcing * window.inputs)
        if forcing and found % forcing == 0 and (usual_forcing or not usual_state):
            kinds.append("boundary")
        if len(kinds) > 1:
            raise UsageError(
                f"A tensor of shape {tuple(shape)} may be a {' or a '.join(kinds)} tensor, and "
                f"their statistics differ. Say which, as in kind='{kinds[-1]}'."
            )
        return kinds[0]


def open_xarray(
    ref: str, split: str | None = None, *, store: str | os.PathLike[str] | None = None
) -> "xr.Dataset":
    """Open a split of a `grid` release as an xarray dataset, which reads only what is indexed.

    It has the source's variables, levels, coordinates and units, and NaN where there is no value.
    """
    arguments = GridArguments(ref, split, store)
    if not arguments.is_release:
        raise UsageError(f"open_xarray takes a REF, not {ref!r}. Open a file with xarray itself.")
    with needs_extra("grids", "open_xarray"):
        from shardyard_loaders.storage.grids.xarray_view import lazy_dataset

    return lazy_dataset(ReopenableStates(arguments))


def opening_of(dataset: GridDataset) -> GridArguments:
    """Return the arguments that reopen a dataset's inputs, pinned to their version or path."""
    return dataset._inputs.opening


def grid_of(dataset: GridDataset) -> Grid:
    """Return the grid of a dataset's inputs."""
    return dataset._inputs.states.grid


def coordinates_of(dataset: GridDataset) -> "xr.Dataset":
    """Return the times and all further coordinates of a dataset's inputs, with their attributes."""
    with needs_extra("grids", "Returning coordinates as xarray arrays"):
        from shardyard_loaders.storage.grids.xarray_view import coordinates

    return coordinates(dataset._inputs.states)


def _crops_of(water: Mask, shape: torch.Size, corners: torch.Tensor | None) -> NDArray[np.bool_]:
    """The mask of each crop in a tensor of this shape, with axes that broadcast to it."""
    height, width = shape[-2:]
    if corners is None and water.all():
        return water[:, :height, :width]
    places = None if corners is None else torch.as_tensor(corners).cpu().numpy()
    if places is None or places.shape not in [(2,), *[(shape[0], 2)] * (len(shape) > 3)]:
        raise UsageError(
            "To mask the land of crops, pass their places: crop_top_left=batch['crop_top_left']."
        )
    masks = [water[:, y : y + height, x : x + width] for y, x in places.reshape(-1, 2).tolist()]
    if places.ndim == 1:
        return masks[0]
    return np.stack(masks).reshape(len(masks), *[1] * (len(shape) - 4), *masks[0].shape)
