"""Consecutive windows of a grid, to run an emulator along."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardyard_loaders.arguments import whole_number
from shardyard_loaders.datasets.base import Batch, Identity, Request
from shardyard_loaders.datasets.grids.base import GridDataset, require_window_fits
from shardyard_loaders.storage.grids.opening import Opening, OpenStates, Statistics
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.times import Date


class Rollout(GridDataset):
    """Windows that follow one another: the `label` of each is the `prognostic` of the next.

    They and `boundary` are float32 of (channels, H, W). Times that fill no window go unused.
    The arguments are those of `Windows`.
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
        hist = whole_number("hist", hist, least=0)
        given = Opening(data, split, store, prognostic, boundary, means, stds, start, end)
        given = data if isinstance(data, Opening) else replace(given, climatology=climatology)
        inputs = OpenStates(given)
        require_window_fits(inputs.states, 2 * (hist + 1), f"hist={hist}")
        super().__init__(
            Identity("Rollout", inputs.opening.arguments() | {"hist": hist}),
            inputs,
            inputs,
            len(inputs.states.times) // (hist + 1) - 1,
            hist=hist,
            normalize_before_mask=normalize_before_mask,
            masked_fill_value=masked_fill_value,
            limit=limit,
        )

    def _read(self, request: Request, buffers: Buffers) -> Batch:
        batch = self._read_steps(request.indices, buffers)
        return {name: each if name == "key" else each[:, 0] for name, each in batch.items()}

    def _first_time(self, index: int) -> int:
        return index * self._width
