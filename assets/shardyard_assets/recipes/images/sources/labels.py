"""Labels as sources give them: a class's name, or its number."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardyard_assets.inputs.listing import Listing
from shardyard_store.errors import SampleError

Label = str | int

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
GAP = re.compile(r"nan|n/?a|<na>|null|none|-?inf|#.+|[-?]", re.IGNORECASE)
"""What programs write where a column of numbers has none."""


def labels_of(fields: Mapping[str, Any]) -> Sequence[Label]:
    labels: Sequence[Label] = [fields["label"]] if "label" in fields else fields.get("labels", ())
    return labels


def plain(value: object) -> Any:
    """NumPy's and torch's values as Python's, and any sequence as a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def as_label(value: object) -> Label:
    """Text is a number only if the number would be written so: `7` is, and `007` is not."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.replace("\xa0", " ").strip())
        return int(text) if _NUMBER.fullmatch(text) else text
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise SampleError(f"its label {value!r:.60} is neither a name nor a whole number")


def with_vectors_resolved(listing: Listing) -> Listing:
    """Turn 0/1 vectors into lists of classes.

    One list cannot tell which it is (`[0, 1]` may be either), so all of a split's lists decide.
    """
    lists = [each.fields["labels"] for each in listing.inputs if "labels" in each.fields]
    lengths = Counter(len(each) for each in lists if len(each) > 1 and set(each) <= {0, 1})
    if not lengths:
        return listing
    [(count, votes)] = lengths.most_common(1)
    if 2 * votes <= len(lists):
        return listing
    is_mixed = votes < len(lists) or any("label" in each.fields for each in listing.inputs)
    # Only a list of two can be the numbers of distinct classes. It is, beside any other length.
    if count == 2 and [0, 0] not in lists and [1, 1] not in lists and is_mixed:
        return listing
    inputs = []
    for each in listing.inputs:
        if (vector := each.fields.get("labels")) is not None:
            fields = {**each.fields, "labels": [n for n, on in enumerate(vector) if on == 1]}
            each = each._replace(fields=fields)
            if len(vector) != count or not set(vector) <= {0, 1}:
                problem = f"its labels are not a 0 or 1 for each of the {count} classes"
                each = each._replace(fields={}, problem=each.problem or problem)
        inputs.append(each)
    return replace(listing, inputs=inputs, facts={**listing.facts, "class_count": count})
