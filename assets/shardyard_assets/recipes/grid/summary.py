"""Computing a grid's statistics, climatology and mask from the scans of its training split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardyard_assets.recipes.grid.listing import TRAIN
from shardyard_assets.recipes.grid.params import GridParams
from shardyard_assets.recipes.interface import ANNOTATIONS
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.file_types import only_fill_warning
from shardyard_store.formats.grids.forcings import FORCINGS
from shardyard_store.formats.grids.grid import Grid, field_shape
from shardyard_store.formats.grids.metadata import (
    ChannelInfo,
    is_metadata_table,
    is_same_static,
    static_table,
)
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans, RunningMoments
from shardyard_store.formats.grids.units import same_units
from shardyard_store.releases.arrays import with_references

FINDINGS = "$findings"
"""The key in a summary of what the scans noticed. It is not published."""
Values = Mapping[str, Any]


def merge_scans(
    scans: Mapping[str, Sequence[Values]], facts: Mapping[str, Values], params: GridParams
) -> dict[str, Any]:
    source = facts.get(TRAIN) or next(iter(facts.values()))
    where = source["where"]
    for other in facts.values():
        _require_same_grid(source, other)
    if TRAIN not in scans and (
        source["means"] is None or source["mask"] is None or source["derived"]
    ):
        raise UsageError(
            f"{where}: statistics, climatology and any inferred mask come from the split "
            f"'{TRAIN}', and there is none. Add it, or give `means`, `stds` and `mask`."
        )
    parts = [part for part in scans.get(TRAIN, ()) if "moments" in part]
    channels = Channels(tuple(source["prognostic"]), tuple(source["boundary"]))
    shape = (len(channels.names), *field_shape(source["latitudes"], source["longitudes"]))
    mask = source["mask"]
    if mask is None:
        seen = np.zeros_like(parts[0]["seen"])
        for part in parts:
            seen |= part["seen"]
        mask = np.unpackbits(seen, count=int(np.prod(shape))).reshape(shape).astype(bool)

    def merged(kind: str, channel: int) -> RunningMoments:
        return sum((RunningMoments(*part[kind][channel]) for part in parts), RunningMoments())

    mean, std = np.empty((2, shape[0]), np.float32)
    climatologies = []
    for channel, name in enumerate(channels.names):
        if channel in source["derived"]:
            daily = DailyMeans()
            for part in parts:
                daily.add_part(part, name)
            climatologies.append(daily.climatology(name, where))
            mean[channel], std[channel] = daily.anomalies.mean, daily.anomalies.std
        elif channel in source["computed"]:
            _, mean[channel], std[channel] = FORCINGS[name]
        elif source["means"] is not None:
            mean[channel], std[channel] = source["means"][channel], source["stds"][channel]
        else:
            moments = merged("moments", channel)
            mean[channel], std[channel] = moments.mean, moments.std
    grid = Grid(channels, source["latitudes"], source["longitudes"], mask, mean, std)
    grid.check(where)

    summary = grid.to_tables() | Climatology.to_tables(climatologies)
    summary |= {
        k: v for k, v in source.items() if k in ("calendar", "units") or is_metadata_table(k)
    }
    tendencies = (merged("tendencies", channel) for channel in range(shape[0]))
    recorded = [float(np.float32(each.std)) if each.count else None for each in tendencies]
    summary[ANNOTATIONS] = source["annotations"] | {"tendency_std": recorded}
    # These are left out where they say nothing, so that other releases keep their versions.
    if params.dtype != "float32":
        summary["dtype"] = params.dtype
    if params.gaps == "skip":
        summary["step"] = min(each["step"] for each in facts.values())
    if findings := _findings(scans, facts, skips_gaps=params.gaps == "skip"):
        summary[FINDINGS] = findings
    return summary


def _findings(
    scans: Mapping[str, Sequence[Values]], facts: Mapping[str, Values], *, skips_gaps: bool
) -> dict[str, list[str]]:
    """Warnings, and the hashes of the times that are empty or begin a span with implicit cells."""
    found: dict[str, list[str]] = {"warnings": [], "empty": [], "implicit": []}
    for split, parts in scans.items():
        where = facts[split]["where"]
        only_fill: dict[str, list[str]] = {}
        for part in parts:
            found["implicit"] += part["implicit"]
            for name, keys in part["only fill"].items():
                only_fill.setdefault(name, []).extend(keys)
        found["warnings"] += [only_fill_warning(*each, where) for each in only_fill.items()]
        if skips_gaps and (empty := [each for part in parts for each in part["empty"]]):
            found["empty"] += [digest for _, digest in empty]
            more = f" and {len(empty) - 5:,} more times" if empty[5:] else ""
            keys = ", ".join(key for key, _ in empty[:5])
            found["warnings"].append(
                f"{where}: a channel has no value at {keys}{more}. These are left out as gaps."
            )
    return {name: each for name, each in found.items() if each}


def _require_same_grid(source: Values, other: Values) -> None:
    """Check that two splits, which may have different sources, describe the same grid."""
    ours, theirs = with_references(source), with_references(other)
    compared = ("boundary", "derived", "computed", "latitudes", "longitudes", "calendar", "mask")
    differing = [
        f"{n} channels" if n in compared[:3] else n for n in compared if ours[n] != theirs[n]
    ]
    for table in map(static_table, () if differing else source.get("static", ())):
        if not is_same_static(source[table], other[table]):
            differing.append(table)
    for name, described in () if differing else source["annotations"]["channels"].items():
        one, two = ChannelInfo(**described), ChannelInfo(**other["annotations"]["channels"][name])
        if not same_units(one.units, two.units):
            differing.append(f"units of '{name}' ({two.units}, not {one.units})")
        if one.level is not None and two.level is not None and f"{one.level:g}" != f"{two.level:g}":
            differing.append(f"level of '{name}' ({two.level:g}, not {one.level:g})")
        if not same_units(one.level_units, two.level_units):
            differing.append(f"units of the levels of '{name}'")
    if differing:
        raise SourceError(
            f"{other['where']} differs in its {differing[0]} from {source['where']}. "
            "Make them alike, or make them two datasets."
        )
