"""A sample's label or captions, as a tar member and as a column of the sample table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardyard_store.errors import SampleError
from shardyard_store.formats.captions import encode_captions, one_line

COLUMNS = {
    "classification": {"label": pa.int64()},
    "retrieval": {"captions": pa.list_(pa.string())},
    "none": {},
}


@dataclass(frozen=True)
class Annotation:
    members: dict[str, bytes]
    columns: dict[str, Any]


class Annotator:
    def __init__(self, summary: Mapping[str, Any]) -> None:
        self._task = summary["task"]
        self._indexes = {name: index for index, name in enumerate(summary["classes"])}

    def index(self, label: str) -> int | None:
        return self._indexes.get(label)

    def annotate(self, fields: Mapping[str, Any]) -> Annotation:
        """Raises SampleError if the sample lacks what the task needs."""
        if self._task == "classification":
            if "label" not in fields:
                raise SampleError("it has no label")
            if (index := self.index(fields["label"])) is None:
                raise SampleError(f"its label '{fields['label']}' is not among `classes`")
            return Annotation({"cls": b"%d" % index}, {"label": index})
        if self._task == "retrieval":
            captions = [line for line in map(one_line, fields.get("captions", ())) if line]
            if not captions:
                raise SampleError("it has no caption")
            try:
                return Annotation({"txt": encode_captions(captions)}, {"captions": captions})
            except UnicodeEncodeError:
                raise SampleError("its caption holds half of a surrogate pair") from None
        return Annotation({}, {})
