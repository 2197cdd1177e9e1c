"""What describes a grid beyond its values: levels, units, static fields and further coordinates.

In a release, arrays are tables named `static NAME` and `coordinate NAME`. The rest is in the
manifest's annotations, which do not affect the version.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_GRID_TABLES = {"lat": "latitudes", "lon": "longitudes"}


class ChannelInfo(NamedTuple):
    """The variable and the level that a channel is of."""

    variable: str
    units: str = ""
    level: float | None = None
    level_name: str = ""
    """The name of the vertical coordinate."""
    level_units: str = ""


class Coordinate(NamedTuple):
    dimensions: tuple[str, ...]
    values: NDArray[Any]
    attributes: Mapping[str, Any] = {}


def static_table(name: str) -> str:
    return f"static {name}"


def is_same_static(one: NDArray[np.float32], other: NDArray[np.float32]) -> bool:
    """Whether two copies of a static field agree, allowing for files that pack it differently."""
    return bool(np.allclose(one, other, atol=1e-3 * np.ptp(one[np.isfinite(one)]), equal_nan=True))


def is_metadata_table(name: str) -> bool:
    """Whether a table is one that this module makes. No shard depends on those."""
    return name.partition(" ")[0] in ("static", "coordinate")


def to_tables(
    info: Mapping[str, ChannelInfo],
    static: Mapping[str, NDArray[np.float32]],
    coordinates: Mapping[str, Coordinate],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tables and the annotations that hold these."""
    tables: dict[str, Any] = {static_table(name): field for name, field in static.items()}
    if static:
        tables["static"] = list(static)
    described = {}
    for name, (dimensions, values, attributes) in coordinates.items():
        described[name] = {"dimensions": list(dimensions), "attributes": dict(attributes)}
        if name in _GRID_TABLES:
            continue
        if {"lat", "lon", "y", "x"} & set(dimensions):
            tables[f"coordinate {name}"] = values
        else:
            described[name]["values"] = values.tolist()
    channels = {name: each._asdict() for name, each in info.items()}
    return tables, {"channels": channels, "coordinates": described}


def info_from_tables(
    tables: Mapping[str, Any], annotations: Mapping[str, Any]
) -> dict[str, ChannelInfo]:
    """Without annotations, each channel counts as a variable with no level."""
    names = [*tables["prognostic"], *tables["boundary"]]
    units = dict(zip(names, tables["units"], strict=True))
    info = {n: ChannelInfo(n, units.get(n, "")) for n in (*names, *tables.get("static", ()))}
    return info | {n: ChannelInfo(**each) for n, each in annotations.get("channels", {}).items()}


def coordinates_from_tables(
    annotations: Mapping[str, Any], load: Callable[[str], NDArray[Any]]
) -> dict[str, Coordinate]:
    """`load` gives the array of a table."""
    vectors = {name: {"dimensions": [name], "attributes": {}} for name in _GRID_TABLES}
    coordinates = {}
    for name, each in annotations.get("coordinates", vectors).items():
        table = _GRID_TABLES.get(name, f"coordinate {name}")
        values = np.array(each["values"]) if "values" in each else load(table)
        coordinates[name] = Coordinate(tuple(each["dimensions"]), values, each["attributes"])
    return coordinates
