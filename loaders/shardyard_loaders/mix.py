"""Mixing several datasets in one loader."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from shardyard_loaders.datasets.base import Dataset
from shardyard_store.errors import UsageError


class MixSource(NamedTuple):
    dataset: Dataset
    weight: float | None


class Mix:
    """Named datasets. Each step takes its batch from one of them, the same one on all ranks.

    With weights, `Mix({"a": (a, 1.0), "b": (b, 3.0)})`, the source of each step is drawn by weight.
    Without, `Mix({"a": a, "b": b})`, an epoch visits every batch of every source once.
    `batch["source"]` names the source.
    """

    def __init__(self, sources: Mapping[str, Dataset | tuple[Dataset, float]]) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError("Mix needs a dict of at least one source, such as {'a': (a, 1.0)}.")
        self._sources = {name: _parse_source(name, given) for name, given in sources.items()}
        unweighted = [name for name, source in self._sources.items() if source.weight is None]
        if 0 < len(unweighted) < len(sources):
            raise UsageError(
                f"The source '{unweighted[0]}' has no weight. Give one to every source, or to none."
            )

    def __repr__(self) -> str:
        shown = {
            n: tuple(each) if each.weight else each.dataset for n, each in self._sources.items()
        }
        return f"Mix({shown})"


def sources_of(data: Dataset | Mix) -> Mapping[str, MixSource]:
    """Return the sources of a mix by name. A single dataset is one source, with the name ""."""
    return data._sources if isinstance(data, Mix) else {"": MixSource(data, None)}


def checked_weight(name: str, weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
        raise UsageError(
            f"The weight of '{name}' must be a positive number, not {weight!r}. "
            "To leave a source out, remove it from the mix."
        )
    return float(weight)


def _parse_source(name: object, given: object) -> MixSource:
    if not isinstance(name, str) or not name:
        raise UsageError(f"The sources of a Mix are named by strings, not by {name!r}.")
    dataset, weight = given, None
    if isinstance(given, tuple | list) and len(given) == 2:
        dataset, weight = given[0], checked_weight(name, given[1])
    if not isinstance(dataset, Dataset):
        raise UsageError(
            f"The source '{name}' is a {type(dataset).__name__}. Give a Shardyard "
            "dataset, such as Images, or a pair of one and its weight."
        )
    return MixSource(dataset, weight)
