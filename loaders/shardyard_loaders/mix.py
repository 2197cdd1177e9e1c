"""Several datasets in one loader."""

import math
from collections.abc import Mapping
from numbers import Real

from shardyard_loaders.datasets.base import Dataset
from shardyard_store.errors import UsageError


class Mix:
    """Named datasets, of which each step takes one, the same on all ranks.

    With weights, `Mix({"a": (a, 1.0), "b": (b, 3.0)})`, the source of each step is drawn by weight.
    Without, `Mix({"a": a, "b": b})`, an epoch visits every batch of every source once.
    `batch["source"]` names the source.
    """

    def __init__(self, sources: Mapping[str, Dataset | tuple[Dataset, float]]) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError("Mix needs a dict of at least one source, such as {'a': (a, 1.0)}.")
        self._datasets: dict[str, Dataset] = {}
        weights = {}
        for name, source in sources.items():
            if not isinstance(name, str) or not name:
                raise UsageError(f"The sources of a Mix are named by strings, not by {name!r}.")
            dataset: object = source
            if isinstance(source, tuple | list) and len(source) == 2:
                dataset, weights[name] = source[0], checked_weight(name, source[1])
            if not isinstance(dataset, Dataset):
                raise UsageError(
                    f"The source '{name}' is a {type(dataset).__name__}. Give a Shardyard "
                    "dataset, such as Images, or a pair of one and its weight."
                )
            self._datasets[name] = dataset
        if weights and (unweighted := [name for name in sources if name not in weights]):
            raise UsageError(
                f"The source '{unweighted[0]}' has no weight. Give one to every source, or to none."
            )
        self._weights: dict[str, float] | None = weights or None

    def __repr__(self) -> str:
        datasets, weights = self._datasets, self._weights
        sources = {n: (each, weights[n]) if weights else each for n, each in datasets.items()}
        return f"Mix({sources})"


def checked_weight(name: str, weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
        raise UsageError(
            f"The weight of '{name}' must be a positive number, not {weight!r}. "
            "To leave a source out, remove it from the mix."
        )
    return float(weight)
