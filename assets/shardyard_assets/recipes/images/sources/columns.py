"""Finding a table's image, label and caption columns, and parsing their cells."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardyard_assets.inputs.split_names import canonical_split, split_in_cell
from shardyard_assets.recipes.images.sources import metadata
from shardyard_assets.recipes.images.sources.labels import as_label, labels_of, to_python
from shardyard_assets.recipes.images.sources.request import SourceOptions
from shardyard_store.errors import SampleError, SourceError, nearest_hint

# Names are compared by their letters and digits alone, in lower case.
_NAMES_BY_ROLE = {
    "image": r"(image|img|file|photo|picture)(file)?(path|name)?s?|path|jpg|png|webp",
    "label": r"(class|label|category|target|tag)(name|id|idx|index)?s?|classes|categories|cls",
    "caption": r"(caption|text|sentence|description|prompt)s?\d*|txt",
    "key": r"key|id|(image|img)id",
    "split": r"split|subset|set",
}
_PLURAL = re.compile(r"labels|classes|categories|tags|targets")
_NO_ANNOTATION = re.compile(r"|index|unnamed\d+|width|height|url|license")
_ROW_NUMBERS = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")
"""The names under which pandas saves its index."""

NOTES = "notes"
"""The field with pairs of a remark and a column's name, from which a split's warnings are made."""


class AmbiguousColumnError(SourceError):
    """The table is readable, but the user must name one of its columns in `params`."""


class NoAnnotationError(AmbiguousColumnError):
    """No column of labels or captions was found, which is no error if another split has one."""


def normalized_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def role_of(name: str) -> str | None:
    """What a column of this name usually holds: image, label, caption, key or split."""
    simple = normalized_name(name)
    return next(
        (role for role, names in _NAMES_BY_ROLE.items() if re.fullmatch(names, simple)), None
    )


def split_column(names: Sequence[str]) -> str | None:
    """The column that names each row's split. `split` is preferred to `subset` and `set`."""
    found = [name for name in names if role_of(name) == "split"]
    return min(found, key=lambda name: normalized_name(name) != "split", default=None)


@dataclass(frozen=True)
class Columns:
    image: str
    label: str | None
    captions: tuple[str, ...]
    key: str | None
    split: str | None
    separators: str | None
    """A regular expression that splits a cell into labels, or None if it holds only one."""
    others: tuple[str, ...]
    """The columns that are kept as metadata."""
    set_aside: tuple[str, ...]
    """The columns in `others` that would be labels or captions, if `task` were not none."""

    @classmethod
    def among(
        cls, names: Sequence[str], with_images: Sequence[str], options: SourceOptions, where: str
    ) -> "Columns":
        """Find the columns. `with_images` are those whose cells hold images or image names."""
        finder = _ColumnFinder(names, options, where)
        by_name = finder.candidates("image")
        shown = [name for name in by_name if name in with_images] or with_images
        image = finder.one("image", by_name if options.image_column else shown or by_name)
        if image is None:
            raise AmbiguousColumnError(
                f"{where} has no column of images among {', '.join(map(repr, names[:20]))}. "
                "Name it as `image_column` in the dataset's `params`, or as `url_column`."
            )
        task = options.implied_task
        label, captions = None, []
        if task not in ("retrieval", "none"):
            label = finder.one("label", finder.candidates("label"))
        if task in (None, "retrieval"):
            captions = finder.candidates("caption")
            if len({normalized_name(name).rstrip("0123456789") for name in captions}) > 1:
                # This raises: only numbered columns, such as caption_1 and caption_2, are combined.
                finder.one("caption", captions)
        if task != "none" and not label and not captions:
            finder.require_no_unknown_columns(image)
        separators = None
        if options.label_separator:
            separators = re.escape(options.label_separator)
        elif task == "multilabel" or _PLURAL.fullmatch(normalized_name(label or "")):
            separators = "[,;|]"
        key = next(iter(finder.candidates("key")), None)
        split, used = split_column(names), {image, label, *captions}
        others = [n for n in names if n not in used and not _ROW_NUMBERS.fullmatch(n)]
        set_aside = finder.annotations() if task == "none" else []
        return cls(
            image, label, tuple(captions), key, split, separators, tuple(others), tuple(set_aside)
        )

    @property
    def params(self) -> dict[str, str]:
        """The parameters that name these columns. Numbered captions have none."""
        caption = self.captions[0] if len(self.captions) == 1 else None
        named = {"image_column": self.image, "label_column": self.label, "caption_column": caption}
        return {param: name for param, name in named.items() if name}

    def fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row's annotation, metadata and notes. Raises SampleError for a cell that is invalid."""
        fields = self.annotation(row)
        notes = [("set aside", name) for name in self.set_aside]
        if self.label and not labels_of(fields):
            notes.append(("no label", self.label))
        if not fields.get("captions"):
            notes += [("no caption", name) for name in self.captions]
        kept = {}
        for name in self.others:
            if name != self.split or not _names_split(name, row.get(name)):
                try:
                    kept[name] = metadata.as_json(row.get(name))
                except TypeError:
                    notes.append(("not kept", name))
        return fields | {name: x for name, x in ((metadata.INLINE, kept), (NOTES, notes)) if x}

    def annotation(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row's label or captions. Raises SampleError if a cell is not valid as either."""
        fields = self._labels(to_python(row.get(self.label))) if self.label else {}
        if self.captions:
            cells = (to_python(row.get(name)) for name in self.captions)
            fields["captions"] = [text for cell in cells for text in _captions(cell)]
        return fields

    @property
    def metadata_names(self) -> list[str]:
        return [name for name in self.others if name != self.split]

    def split_of(self, row: Mapping[str, Any]) -> tuple[str, str] | None:
        return (self.split, split_in_cell(to_python(row[self.split]))) if self.split else None

    def _labels(self, cell: object) -> dict[str, Any]:
        if isinstance(cell, str):
            cell = _parse_list(cell)
        if isinstance(cell, str) and self.separators:
            parts = [part for part in re.split(self.separators, cell) if part.strip()]
            cell = parts[0] if len(parts) == 1 else parts
        if isinstance(cell, list):
            return {"labels": list(map(as_label, cell))}
        is_blank = cell is None or cell != cell or not str(cell).strip()
        return {} if is_blank else {"label": as_label(cell)}


@dataclass(frozen=True)
class _ColumnFinder:
    names: Sequence[str]
    options: SourceOptions
    where: str

    def candidates(self, role: str) -> list[str]:
        if (given := getattr(self.options, f"{role}_column", None)) is None:
            return [name for name in self.names if role_of(name) == role]
        if given in self.names:
            return [name for name in self.names if name == given]
        if alike := [
            name for name in self.names if normalized_name(name) == normalized_name(given)
        ]:
            return alike
        raise (NoAnnotationError if role in ("label", "caption") else AmbiguousColumnError)(
            f"{self.where} has no column '{given}', which `{role}_column` names. "
            f"{nearest_hint(given, self.names)}"
        )

    def annotations(self) -> list[str]:
        """The columns that `params` names as labels or captions, or else that are named so."""
        given = (self.options.label_column, self.options.caption_column)
        if wanted := {normalized_name(name) for name in given if name}:
            return [name for name in self.names if normalized_name(name) in wanted]
        return [name for name in self.names if role_of(name) in ("label", "caption")]

    def one(self, role: str, candidates: Sequence[str]) -> str | None:
        if len(candidates) > 1:
            raise AmbiguousColumnError(
                f"{self.where}: each of {', '.join(map(repr, candidates))} could be the {role}. "
                f"Name one as `{role}_column` in the dataset's `params`."
            )
        return next(iter(candidates), None)

    def require_no_unknown_columns(self, image: str) -> None:
        """Raise if any column might hold labels, rather than publish an unlabelled release."""
        if unknown := [
            name
            for name in self.names
            if name not in (image, self.options.key_column)
            and role_of(name) not in ("image", "key", "split")
            and not _NO_ANNOTATION.fullmatch(normalized_name(name))
        ]:
            raise NoAnnotationError(
                f"{self.where}: it is unclear which of {', '.join(map(repr, unknown[:20]))} holds "
                "the label or the caption. In the dataset's `params`, name it as `label_column` "
                "or `caption_column`, or set `task: none`."
            )


def annotation_in(row: Any, options: SourceOptions, where: str) -> dict[str, Any]:
    """The label or captions in a sample's JSON, if it has any."""
    named = {options.label_column, options.caption_column} - {None}
    names = [
        name
        for name in (row if isinstance(row, dict) else ())
        if name in named or role_of(name) in ("label", "caption")
    ]
    usual = options.model_copy(update={"image_column": None, "key_column": None})
    try:
        columns = Columns.among(["image", *names], ["image"], usual, where)
    except NoAnnotationError:  # the split is checked as a whole
        return {}
    return columns.annotation(row) if names else {}


def _names_split(column: str, cell: object) -> bool:
    """Whether a cell is the row's split. A `subset` may just as well say where the row is from."""
    return normalized_name(column) == "split" or bool(canonical_split(split_in_cell(cell)))


def _parse_list(text: str) -> object:
    """Parse a list that pandas, NumPy or JSON wrote into a cell. Other text is returned as is."""
    if (cell := text.strip()).startswith("[") and cell.endswith("]"):
        # NumPy prints no commas, and without them Python would concatenate adjacent strings.
        if not re.search(",", re.sub(r"'[^']*'|\"[^\"]*\"", "", cell)):
            cell = re.sub(r"('[^']*'|\"[^\"]*\"|[\d.]+)\s*", r"\1,", cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(cell), list):
                return value
    return text


def _captions(cell: object) -> list[str]:
    if isinstance(cell, str):
        inside = _parse_list(cell)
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
