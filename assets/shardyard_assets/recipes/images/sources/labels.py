"""Parsing labels, which are class names or class numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.spilling.containers import SpillList, column
from shardyard_store.errors import SampleError

Label = str | int

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
MISSING_VALUE = re.compile(r"nan|n/?a|<na>|null|none|-?inf|#.+|[-?]", re.IGNORECASE)
"""What programs write for a missing value in a column of numbers."""


def labels_of(fields: Mapping[str, Any]) -> Sequence[Label]:
    labels: Sequence[Label] = [fields["label"]] if "label" in fields else fields.get("labels", ())
    return labels


def fields_of(inputs: Iterable[Input]) -> Iterator[Mapping[str, Any]]:
    """The inputs' fields, but only once for neighbours that share them, as in a class folder."""
    return (fields for fields, _ in groupby(column(inputs, "fields")))


def to_python(value: object) -> Any:
    """Convert NumPy and torch values to Python values, and tuples to lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(to_python, value)) if isinstance(value, list | tuple) else value


def as_label(value: object) -> Label:
    """Convert a value to a label. Text is a number only in canonical form: `7` but not `007`."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.replace("\xa0", " ").strip())
        number = text if text.isascii() else "".join(map(_as_ascii, text))
        return int(number) if _NUMBER.fullmatch(number) else text
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise SampleError(f"its label {value!r:.60} is neither a name nor a whole number")


def _as_ascii(character: str) -> str:
    """Map any script's digits and the minus sign to ASCII, and invisible marks to nothing."""
    if character.isdecimal():
        return str(int(character))
    if character in "\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{EN DASH}":
        return "-"
    return "" if unicodedata.category(character) == "Cf" else character


def is_placeholder(label: Label) -> bool:
    """Whether a label usually stands for none, as -1 does in the `datasets` library."""
    return label == -1 or bool(MISSING_VALUE.fullmatch(str(label)))


def with_vectors_resolved(listing: Listing) -> Listing:
    """Turn labels that are 0/1 vectors into lists of class numbers.

    A single list is ambiguous (`[0, 1]` could be either), so the majority of the split's lists
    decides.
    """
    lists = SpillList(x["labels"] for x in column(listing.inputs, "fields") if "labels" in x)
    lengths = Counter(len(each) for each in lists if len(each) > 1 and set(each) <= {0, 1})
    if not lengths:
        return listing
    [(count, votes)] = lengths.most_common(1)
    if 2 * votes <= len(lists):
        return listing
    is_mixed = votes < len(lists) or any("label" in each.fields for each in listing.inputs)
    # Only `[0, 1]` and `[1, 0]` can be class numbers. They are, if other lengths occur too.
    if count == 2 and [0, 0] not in lists and [1, 1] not in lists and is_mixed:
        return listing
    inputs: SpillList[Input] = SpillList()
    for each in listing.inputs:
        if (vector := each.fields.get("labels")) is not None:
            fields = {**each.fields, "labels": [n for n, on in enumerate(vector) if on == 1]}
            each = each._replace(fields=fields)
            if len(vector) != count or not set(vector) <= {0, 1}:
                problem = f"its labels are not a 0 or 1 for each of the {count} classes"
                each = each._replace(fields={}, problem=each.problem or problem)
        inputs.append(each)
    return replace(listing, inputs=inputs, facts={**listing.facts, "class_count": count})
