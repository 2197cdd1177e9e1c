"""Computing a grid's statistics, climatology and mask from the scans of its training split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.grid import Grid
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans, RunningMoments
from shardyard_store.releases.arrays import with_references

TRAIN = "train"
Values = Mapping[str, Any]


def merge_scans(
    scans: Mapping[str, Sequence[Values]], facts: Mapping[str, Values]
) -> dict[str, Any]:
    source = facts.get(TRAIN) or next(iter(facts.values()))
    where = source["where"]
    _require_same_grid(source, facts)
    if TRAIN not in scans and (
        source["means"] is None or source["mask"] is None or source["derived"]
    ):
        raise UsageError(
            f"{where}: statistics, climatology and any inferred mask come from the split "
            f"'{TRAIN}', and there is none. Add it, or give `means`, `stds` and `mask`."
        )
    parts = scans.get(TRAIN, ())
    channels = Channels(tuple(source["prognostic"]), tuple(source["boundary"]))
    shape = (len(channels.names), len(source["latitudes"]), len(source["longitudes"]))
    mask = source["mask"]
    if mask is None:
        seen = np.zeros_like(parts[0]["seen"])
        for part in parts:
            seen |= part["seen"]
        mask = np.unpackbits(seen, count=int(np.prod(shape))).reshape(shape).astype(bool)
    mean, std = np.empty((2, shape[0]), np.float32)
    climatologies = []
    for channel, name in enumerate(channels.names):
        if channel in source["derived"]:
            daily = DailyMeans()
            for part in parts:
                daily.add_part(part, name)
            climatologies.append(daily.climatology(name, where))
            mean[channel], std[channel] = daily.anomalies.mean, daily.anomalies.std
        elif source["means"] is not None:
            mean[channel], std[channel] = source["means"][channel], source["stds"][channel]
        else:
            moments = sum(
                (RunningMoments(*part["moments"][channel]) for part in parts), RunningMoments()
            )
            mean[channel], std[channel] = moments.mean, moments.std
    grid = Grid(channels, source["latitudes"], source["longitudes"], mask, mean, std)
    grid.check(where)
    attributes = {name: source[name] for name in ("calendar", "units")}
    return grid.to_tables() | Climatology.to_tables(climatologies) | attributes


def _require_same_grid(source: Values, facts: Mapping[str, Values]) -> None:
    """Check that all splits, which may have different sources, describe the same grid."""
    ours = with_references(source)
    for other in facts.values():
        theirs = with_references(other)
        for name in ("boundary", "derived", "latitudes", "longitudes", "calendar", "mask"):
            if theirs[name] != ours[name]:
                what = f"{name} channels" if name in ("boundary", "derived") else name
                raise SourceError(
                    f"{other['where']} differs in its {what} from {source['where']}. "
                    "Make them alike, or make them two datasets."
                )
