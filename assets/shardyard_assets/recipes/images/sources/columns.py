"""Which columns of a table hold the image, the label and the captions, and what a cell means."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardyard_assets.inputs.split_names import split_in_cell
from shardyard_assets.recipes.images.sources.labels import as_label
from shardyard_assets.recipes.images.sources.request import SourceOptions
from shardyard_store.errors import SampleError, SourceError, nearest_hint

# Names are compared by their letters and digits alone, in lower case.
_USUAL = {
    "image": r"(image|img|file|photo|picture)(file)?(path|name)?s?|path|jpg|png|webp",
    "label": r"(class|label|category|target|tag)(name|id|idx|index)?s?|classes|categories|cls",
    "caption": r"(caption|text|sentence|description|prompt)s?\d*|txt",
    "key": r"key|id|(image|img)id",
    "split": r"split|subset|set",
}
_PLURAL = re.compile(r"labels|classes|categories|tags|targets")
_NO_ANNOTATION = re.compile(r"|index|unnamed\d+|width|height|url|license")


class UnclearColumn(SourceError):
    """The table can be read, but the user must say what a column means."""


def simplified(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def role_of(name: str) -> str | None:
    simple = simplified(name)
    return next((role for role, names in _USUAL.items() if re.fullmatch(names, simple)), None)


def split_column(names: Sequence[str]) -> str | None:
    """`split` goes before `subset` and `set`, which may mean something else beside it."""
    found = [name for name in names if role_of(name) == "split"]
    return min(found, key=lambda name: simplified(name) != "split", default=None)


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    captions: tuple[str, ...]
    key: str | None
    split: str | None
    separators: str | None
    """A pattern for what stands between the labels in one cell, if a cell may hold several."""

    @classmethod
    def among(
        cls, names: Sequence[str], with_images: Sequence[str], options: SourceOptions, where: str
    ) -> "Columns":
        """`with_images` are the columns whose content shows that they hold or name images."""
        table = _Table(names, options, where)
        by_name = table.candidates("image")
        shown = [name for name in by_name if name in with_images] or with_images
        image = table.one("image", by_name if options.image_column else shown or by_name)
        if image is None:
            raise UnclearColumn(
                f"{where} has no column of images among {', '.join(map(repr, names[:20]))}. "
                "Name it as `image_column` in the dataset's `params`."
            )
        task = options.implied_task
        label, captions = None, []
        if task not in ("retrieval", "none"):
            label = table.one("label", table.candidates("label"))
        if task in (None, "retrieval"):
            captions = table.candidates("caption")
            if len({simplified(name).rstrip("0123456789") for name in captions}) > 1:
                table.one(
                    "caption", captions
                )  # only caption_1, caption_2 and so on belong together
        if task != "none" and not label and not captions:
            table.require_nothing_left(image)
        separators = None
        if options.label_separator:
            separators = re.escape(options.label_separator)
        elif task == "multilabel" or _PLURAL.fullmatch(simplified(label or "")):
            separators = "[,;|]"
        key = next(iter(table.candidates("key")), None)
        return cls(image, label, tuple(captions), key, split_column(names), separators)

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Raises SampleError for a cell that is no label or caption."""
        fields = self._labels(row.get(self.label)) if self.label else {}
        if self.captions:
            fields["captions"] = [text for name in self.captions for text in _texts(row.get(name))]
        return fields

    def split_of(self, row: Mapping[str, Any]) -> tuple[str, str] | None:
        return (self.split, split_in_cell(row[self.split])) if self.split else None

    def _labels(self, cell: object) -> dict[str, Any]:
        if isinstance(cell, str):
            cell = _list_in(cell)
        if isinstance(cell, str) and self.separators:
            parts = [part for part in re.split(self.separators, cell) if part.strip()]
            cell = parts[0] if len(parts) == 1 else parts
        if isinstance(cell, list):
            return {"labels": list(map(as_label, cell))}
        is_blank = cell is None or cell != cell or not str(cell).strip()
        return {} if is_blank else {"label": as_label(cell)}


@dataclass(frozen=True)
class _Table:
    names: Sequence[str]
    options: SourceOptions
    where: str

    def candidates(self, role: str) -> list[str]:
        if (given := getattr(self.options, f"{role}_column", None)) is None:
            return [name for name in self.names if role_of(name) == role]
        if given in self.names:
            return [name for name in self.names if name == given]
        if alike := [name for name in self.names if simplified(name) == simplified(given)]:
            return alike
        raise UnclearColumn(
            f"{self.where} has no column '{given}', which `{role}_column` names. "
            f"{nearest_hint(given, self.names)}"
        )

    def one(self, role: str, candidates: Sequence[str]) -> str | None:
        if len(candidates) > 1:
            raise UnclearColumn(
                f"{self.where}: each of {', '.join(map(repr, candidates))} could be the {role}. "
                f"Name one as `{role}_column` in the dataset's `params`."
            )
        return next(iter(candidates), None)

    def require_nothing_left(self, image: str) -> None:
        """Labels under an unusual name must not give an unlabelled release."""
        if left := [
            name
            for name in self.names
            if name not in (image, self.options.key_column)
            and role_of(name) not in ("image", "key", "split")
            and not _NO_ANNOTATION.fullmatch(simplified(name))
        ]:
            raise UnclearColumn(
                f"{self.where}: it is unclear which of {', '.join(map(repr, left[:20]))} holds "
                "the label or the caption. In the dataset's `params`, name it as `label_column` "
                "or `caption_column`, or set `task: none`."
            )


def _list_in(text: str) -> object:
    """The list that pandas or JSON wrote into a cell, or else the text."""
    if (cell := text.strip()).startswith("[") and cell.endswith("]"):
        # NumPy prints no commas, and Python would join its strings into one.
        if not re.search(",", re.sub(r"'[^']*'|\"[^\"]*\"", "", cell)):
            cell = re.sub(r"('[^']*'|\"[^\"]*\"|[\d.]+)\s*", r"\1,", cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(cell), list):
                return value
    return text


def _texts(cell: object) -> list[str]:
    if isinstance(cell, str):
        inside = _list_in(cell)
        if isinstance(inside, list) and all(isinstance(each, str) for each in inside):
            cell = inside
    captions = []
    for each in cell if isinstance(cell, list) else [cell]:
        if isinstance(each, dict):  # as in Karpathy's files
            each = each.get("raw", each)
        if isinstance(each, str | int):
            captions.append(str(each).strip())
        elif each is not None and each == each:
            raise SampleError(f"its caption {each!r:.60} is not text")
    return list(filter(None, captions))
