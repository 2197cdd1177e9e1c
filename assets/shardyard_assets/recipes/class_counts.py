"""Samples per class, stored in the manifest so that a preview need not read the shards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

_MAX_CLASSES = 100_000


def class_counts(tables: Mapping[str, pa.Table]) -> dict[str, Any]:
    """The manifest table `class_counts`: for each split, the number of samples in each class.

    It is counted from the `label` or `labels` column. The result is empty if there are no labels,
    or if they are negative or too large to be class numbers.
    """
    labels = {split: _labels(table) for split, table in tables.items()}
    found = [each for each in labels.values() if len(each)]
    if not found or any(each.min() < 0 or each.max() >= _MAX_CLASSES for each in found):
        return {}
    classes = 1 + max(each.max() for each in found)
    return {
        "class_counts": {s: np.bincount(v, minlength=classes).tolist() for s, v in labels.items()}
    }


def _labels(table: pa.Table) -> npt.NDArray[np.int64]:
    if "labels" in table.schema.names:
        return np.asarray(pc.list_flatten(table["labels"]), np.int64)
    return np.asarray(table["label"].drop_null() if "label" in table.schema.names else [], np.int64)
