"""Samudra's data sources: opening the ones that it passes in, and describing ours in its terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardyard_loaders.datasets.grids import GridDataset, grid_of, opening_of
from shardyard_loaders.storage.grids.opening import GridArguments
from shardyard_store.errors import UsageError
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.file_types import is_netcdf, is_zarr


@dataclass(frozen=True, eq=False)
class SamudraSource:
    """Some channels of a dataset's `src` or `dst`, as Samudra's datasets expose them.

    If the dataset was given Samudra's own source object, other attributes come from that.
    """

    grid_size: tuple[int, ...]
    resolution: tuple[torch.Tensor, torch.Tensor]
    _given: Any
    _channels: tuple[str, ...]
    _prefix: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._given, "masks"):
            raise AttributeError(name)
        return getattr(self._filtered, name)

    @cached_property
    def _filtered(self) -> Any:
        # Not done up front, because Samudra's `filter` fails on some stores that we can read.
        if not hasattr(self._given, "filter"):
            return self._given
        return self._given.filter(list(self._channels), prefix=self._prefix)


def water_masks(dataset: GridDataset) -> tuple[torch.Tensor, torch.Tensor]:
    """The masks of the prognostic inputs, (channels, H, W), and of the surface, (H, W)."""
    mask, count = torch.tensor(grid_of(dataset).mask), len(dataset.prognostic)
    return mask[:count], mask[count] if dataset.boundary else mask.any(dim=0)


def open_source(source: Any, prognostic: Names, boundary: Names) -> GridArguments:
    """Turn a `src` or `dst` into the arguments of `Windows` and `Rollout`."""
    if isinstance(source, GridDataset):
        return replace(opening_of(source), prognostic=prognostic, boundary=boundary)
    if not hasattr(source, "masks"):
        exists = isinstance(source, str) and (is_zarr(Path(source)) or is_netcdf(Path(source)))
        return GridArguments(Path(source) if exists else source, None, None, prognostic, boundary)
    opening = GridArguments(
        source.data, None, None, prognostic, boundary, source.means, source.stds
    )
    return replace(opening, mask=_mask_of(source, prognostic, boundary))


def _mask_of(source: Any, prognostic: Names, boundary: Names) -> Any:
    """Build one mask for all channels from the masks of Samudra's source object.

    Its mask tensors have no channel names, so their order is taken from the data's own masks.
    """
    from shardyard_store.formats.grids.source import GridSource

    named = GridSource([source.data], prognostic, boundary)
    state, forcing = (
        torch.as_tensor(each).cpu().numpy().astype(bool)
        for each in (source.masks.prognostic, source.masks.boundary)
    )
    count = len(named.channels.prognostic)
    own = named.mask()
    given = {plane.tobytes() for plane in state}
    if own is not None and all(plane.tobytes() in given for plane in own[:count]):
        state = own[:count]
    if state.shape != (count, *named.shape[1:]):
        raise UsageError(
            f"masks.prognostic has the shape {state.shape}, and the prognostic channels need "
            f"{(count, *named.shape[1:])}. Make the source with the same channels."
        )
    surface = forcing.reshape(-1, *named.shape[1:])
    rest = named.shape[0] - count
    return np.concatenate([state, surface if len(surface) == rest else surface[[0] * rest]])
