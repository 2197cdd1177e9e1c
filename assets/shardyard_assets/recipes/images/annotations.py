"""A sample's label or captions, as a tar member and as a column of the sample table."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardyard_assets.recipes.images.sources.labels import Label, labels_of
from shardyard_assets.recipes.images.sources.tar_captions import MULTILINE
from shardyard_store.errors import SampleError
from shardyard_store.formats.tar.captions import encode_captions, one_line

COLUMNS = {
    "classification": {"label": pa.int64()},
    "multilabel": {"labels": pa.list_(pa.int64())},
    "retrieval": {"captions": pa.list_(pa.string())},
    "none": {},
}


@dataclass(frozen=True)
class Annotation:
    members: dict[str, bytes]
    columns: dict[str, Any]


def single_class(number: int) -> Annotation:
    return Annotation({"cls": b"%d" % number}, {"label": number})


def several_classes(numbers: Iterable[int], count: int) -> Annotation:
    chosen = sorted(set(numbers))
    vector, member = np.zeros(count, np.float32), io.BytesIO()
    vector[chosen] = 1
    np.save(member, vector)
    return Annotation({"npy": member.getvalue()}, {"labels": chosen})


def captioned(captions: Iterable[str]) -> Annotation:
    lines = [line for line in map(one_line, captions) if line]
    if not lines:
        raise SampleError("it has no caption")
    try:
        return Annotation({"txt": encode_captions(lines)}, {"captions": lines})
    except UnicodeEncodeError:
        raise SampleError("its caption holds half of a surrogate pair") from None


class Annotator:
    """Turns a sample's fields into its annotation, using the dataset's task and classes."""

    def __init__(self, summary: Mapping[str, Any], *, by_line: bool = False) -> None:
        """With `by_line`, every caption is written on one line, as CLIP_benchmark needs."""
        self._by_line = by_line
        self._task = summary["task"]
        self._count = len(summary["classes"])
        self._numbers: dict[Label, int] = dict(summary["numbers"])

    def annotate(self, fields: Mapping[str, Any]) -> Annotation:
        """Raises SampleError if the sample lacks what the task needs."""
        if self._task == "none":
            return Annotation({}, {})
        if self._task == "retrieval":
            captions = fields.get("captions", ())
            if MULTILINE in fields and not self._by_line:
                return Annotation({"txt": captions[0].encode()}, {"captions": captions})
            return captioned(captions)
        numbers = list(map(self._number, labels_of(fields)))
        if self._task == "multilabel" and (numbers or "labels" in fields):
            return several_classes(numbers, self._count)
        if len(numbers) != 1:
            raise SampleError(
                f"it has {len(numbers)} labels, and the task is not multilabel"
                if numbers
                else "it has no label"
            )
        return single_class(numbers[0])

    def _number(self, label: Label) -> int:
        if label in self._numbers:
            return self._numbers[label]
        if isinstance(label, int) and not 0 <= label < self._count:
            raise SampleError(f"its label {label} is out of range for {self._count:,} classes")
        raise SampleError(f"its label '{label}' is not among `classes`")
