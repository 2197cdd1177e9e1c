"""The columns that `Images` reads besides the image: labels, captions, and any others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardyard_loaders.datasets.wrappers.view import ViewField, view_columns
from shardyard_loaders.storage.base import LazySample, Storage
from shardyard_store.errors import SampleError, UsageError, nearest_hint
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.members import decode_label
from shardyard_store.releases.views import ROLE_MEMBERS

Columns = Sequence[str] | Mapping[str, str] | None


@dataclass(frozen=True)
class Column:
    """One stored member or column, and how it becomes fields of a batch."""

    names: tuple[str, ...]
    """The names of its fields in the batch."""
    stored: str
    """The suffix of the tar member, or the name of the Arrow column."""
    parse: Callable[[Any], tuple[Any, ...]]
    default: Any = None
    """The value to use when it is missing. If this is None, a missing value is an error."""

    def read(self, sample: LazySample) -> tuple[Any, ...]:
        if (value := sample.get(self.stored)) is None and (value := self.default) is None:
            raise SampleError(
                f"its '{self.stored}' is missing (`columns` can leave '{self.names[0]}' out)"
            )
        try:
            return self.parse(value)
        except (ValueError, TypeError) as error:
            raise SampleError(f"its '{self.stored}' is no {self.names[0]}: {error}") from error


def choose_columns(
    storage: Storage[Any], columns: Columns
) -> tuple[str | None, list[Column], dict[str, ViewField]]:
    """Resolve `columns` into the image's stored name, other stored columns, and those of a view.

    A list selects columns. A mapping also renames them.
    """
    description = storage.description
    own = view_columns(storage.split)
    roles = description.roles | {role: role for role in ROLE_MEMBERS if role in own}
    if isinstance(columns, str):
        columns = [columns]
    if columns is None:
        wanted = dict(roles)
    elif isinstance(columns, Mapping):
        wanted = dict(columns)
        if set(wanted) == {"image"}:
            wanted |= roles
    else:
        names = ("text" if name == "texts" else name for name in columns)
        wanted = {n: roles.get(n, n) for n in names if n not in ("image", "key")}
    if "key" in wanted:
        raise UsageError("'key' is the sample's key. Give that column another name in `columns`.")
    replaced = {name: ViewField(stored) for name, stored in wanted.items() if stored in own}
    replaced.pop("image", None)
    wanted = {name: stored for name, stored in wanted.items() if name not in replaced}
    if "text" in replaced:
        replaced["texts"] = replaced["text"]._replace(convert=_as_list)
    for stored in wanted.values():
        if stored in description.roles.values() or stored in storage.names:
            continue
        if storage.lists_all_names:
            hint = nearest_hint(stored, [*roles, *storage.names, *own])
            raise UsageError(f"{description.title} has no member or column '{stored}'. {hint}")
    image = wanted.pop("image") if "image" in wanted else storage.image_name()
    chosen = []
    for name, stored in wanted.items():
        if name == "label":
            classes = len(description.classes.get(stored, ()))
            chosen.append(Column((name,), stored, partial(_parse_label, classes)))
        elif name == "text":
            parse = partial(_parse_captions, description.captions_by_line)
            chosen.append(Column(("text", "texts"), stored, parse))
        else:
            chosen.append(Column((name,), stored, _unparsed))
    return image, chosen, replaced


def _parse_label(classes: int, value: Any) -> tuple[Any]:
    if isinstance(value, bytes):
        label = decode_label(value)
        return (label if isinstance(label, int) else label.astype(np.float32),)
    if isinstance(value, list) and classes:  # Arrow lists class indices; tars hold a 0/1 vector
        if not all(0 <= each < classes for each in value):
            raise ValueError(f"{value} is not within the {classes} classes")
        vector = np.zeros(classes, np.float32)
        vector[value] = 1
        return (vector,)
    return (value,)


def _parse_captions(by_line: bool, value: Any) -> tuple[str, list[str]]:
    """Return a sample's `text` and its `texts`."""
    if isinstance(value, bytes):
        return next(iter(decode_captions(value, by_line)), ""), decode_captions(value)
    captions = value if isinstance(value, list) else [value]
    if not all(isinstance(caption, str) for caption in captions):
        raise TypeError(f"it holds {value!r:.60}")
    return (captions[0] if captions else ""), captions


def _unparsed(value: Any) -> tuple[Any]:
    return (value,)


def _as_list(text: str) -> list[str]:
    return [text]
