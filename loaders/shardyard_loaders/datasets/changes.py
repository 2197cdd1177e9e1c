"""Noticing that a script has changed its own dataset, of which worker processes hold copies."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Dataset


class Snapshot:
    """The attributes of some datasets, and of the datasets that those wrap.

    Two snapshots are equal if the attributes are the same objects. A change inside one, such as an
    item added to a list, is not seen.
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        seen: set[int] = set()
        # The values are kept, so that no other object can get one of their ids.
        self._values = [value for each in datasets for value in _attributes(each, seen)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._ids() == other._ids()

    def _ids(self) -> list[int]:
        return list(map(id, self._values))


def _attributes(dataset: Any, seen: set[int]) -> Iterator[object]:
    # Shardyard's datasets do not change, but they do cache.
    if id(dataset) in seen or type(dataset).__module__.startswith("shardyard_loaders."):
        return
    seen.add(id(dataset))
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        yield value
        if isinstance(value, Dataset) or name == "dataset":
            yield from _attributes(value, seen)
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        yield from _attributes(part, seen)
