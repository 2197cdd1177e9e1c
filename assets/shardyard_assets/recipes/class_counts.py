"""Samples per class, stored in the manifest so that a preview need not read the shards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from shardyard_assets.recipes.split_tables import SplitTable

_MAX_CLASSES = 100_000


def class_counts(splits: Mapping[str, SplitTable]) -> dict[str, Any]:
    """The manifest table `class_counts`: for each split, the number of samples in each class.

    It is counted from the `label` or `labels` column. The result is empty if there are no labels,
    or if they are negative or too large to be class numbers.
    """
    counts = {}
    for name, split in splits.items():
        if (found := _count(split)) is None:
            return {}
        counts[name] = found
    if not (classes := max(map(len, counts.values()), default=0)):
        return {}
    padded = {name: np.pad(each, (0, classes - len(each))) for name, each in counts.items()}
    return {"class_counts": {name: each.tolist() for name, each in padded.items()}}


def _count(split: SplitTable) -> npt.NDArray[np.int64] | None:
    """Count up to the split's highest label. None if any label is no class number."""
    counts = np.zeros(_MAX_CLASSES, np.int64)
    column = "labels" if "labels" in split.schema.names else "label"
    for table in split if column in split.schema.names else ():
        if column not in table.column_names or table[column].null_count == len(table):
            continue
        values = pc.list_flatten(table[column]) if column == "labels" else table[column].drop_null()
        labels = np.asarray(values, np.int64)
        if ((labels < 0) | (labels >= _MAX_CLASSES)).any():
            return None
        np.add.at(counts, labels, 1)
    return np.trim_zeros(counts, "b")
