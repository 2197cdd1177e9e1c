"""Mixing several datasets in one loader."""

import math
from collections.abc import Mapping, Sized
from numbers import Real
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from shardyard_loaders.arguments import check_choice
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.sampling.schedule import Per
from shardyard_store.errors import UsageError


class MixSource(NamedTuple):
    dataset: Any
    weight: float | None


class Mix:
    """Named map-style datasets, which one loader draws from. `batch["source"]` names the source.

    With weights, `Mix({"a": (a, 1.0), "b": (b, 3.0)})`, the sources are drawn by weight.
    Without, `Mix({"a": a, "b": b})`, an epoch visits every sample of every source once.

    Args:
        per: With "batch", each step takes one source, the same on all ranks. With "sample", every
            global batch holds all sources in proportion, and `batch["source"]` is a list.
    """

    def __init__(self, sources: Mapping[str, Any], *, per: Per = "batch") -> None:
        check_choice("per", per, "batch", "sample")
        self._per = per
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
        return f"Mix({shown})" if self._per == "batch" else f"Mix({shown}, per='sample')"


def sources_of(data: Any) -> Mapping[str, MixSource]:
    """Return the sources of a mix by name. A single dataset is one source, with the name ""."""
    return data._sources if isinstance(data, Mix) else {"": MixSource(data, None)}


def per_of(data: Any) -> Per:
    return data._per if isinstance(data, Mix) else "batch"


def checked_weight(name: str, weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
        raise UsageError(
            f"The weight of '{name}' must be a positive number, not {weight!r}. "
            "To leave a source out, remove it from the mix."
        )
    return float(weight)


def _parse_source(name: object, given: Any) -> MixSource:
    if not isinstance(name, str) or not name:
        raise UsageError(f"The sources of a Mix are named by strings, not by {name!r}.")
    dataset, weight = given, None
    # A list can be a dataset too, but not one that starts with a dataset.
    is_pair = isinstance(given, tuple)
    if isinstance(given, list) and len(given) == 2:
        weighted = isinstance(given[0], Sized) and isinstance(given[1], Real)
        is_pair = weighted or isinstance(given[0], Dataset)
    if is_pair and len(given) == 2:
        dataset, weight = given[0], checked_weight(name, given[1])
    try:
        reader_of(dataset)
    except UsageError as error:
        raise UsageError(
            f"The source '{name}' is a {type(dataset).__name__}, and not a dataset or a pair of "
            f"one and its weight. {error}"
        ) from None
    return MixSource(dataset, weight)
