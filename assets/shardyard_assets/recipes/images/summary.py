"""Determining a dataset's task, classes and templates from all its splits."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardyard_assets.inputs.listing import Input
from shardyard_assets.recipes.images.sources.columns import AmbiguousColumnError
from shardyard_assets.recipes.images.sources.labels import (
    MISSING_VALUE,
    Label,
    fields_of,
    is_placeholder,
    labels_of,
)
from shardyard_store.errors import SourceError

DEFAULT_TEMPLATES = ("a photo of a {c}.",)
UNCLEAR_COLUMNS, EMPTY_COLUMNS = "unclear_columns", "empty_columns"
"""The facts that say, in a sentence, why a split has no labels or captions."""
_MAX_UNNAMED_CLASSES = 1_000_000


@dataclass(frozen=True)
class LabelSummary:
    """The kinds of annotation, and the labels, that occur in a group of samples."""

    fields: frozenset[str]
    labels: frozenset[Label]

    @classmethod
    def of(cls, inputs: Sequence[Input]) -> "LabelSummary":
        distinct = list(fields_of(inputs))
        return cls(
            frozenset(
                name
                for fields in distinct
                for name, value in fields.items()
                if name in ("label", "labels") or (name == "captions" and value)
            ),
            frozenset(label for fields in distinct for label in labels_of(fields)),
        )

    @classmethod
    def union(cls, summaries: Iterable["LabelSummary"]) -> "LabelSummary":
        parts = list(summaries)
        return cls(
            frozenset(name for each in parts for name in each.fields),
            frozenset(label for each in parts for label in each.labels),
        )


def without_annotations() -> dict[str, Any]:
    return {"task": "none", "classes": [], "templates": [], "numbers": []}


def resolve_classes(
    task: str | None, splits: Mapping[str, LabelSummary], facts: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Return the task, classes and templates, and `numbers`: each known label's class number.

    If some splits lack what the task needs, `unannotated` lists them. `facts` holds, for each
    split, the source's own `classes`, `class_count` and `templates`, and the user's
    `given_classes` and `given_templates`.
    """
    labelled = _labelled_splits(splits, facts)
    captioned = [name for name, each in splits.items() if "captions" in each.fields]
    found = LabelSummary.union(splits[name] for name in labelled)
    if not labelled and not captioned and (cause := _first_fact(facts, UNCLEAR_COLUMNS)):
        raise AmbiguousColumnError(cause)
    # A task that the user names holds even if the only labels are placeholders.
    offered = LabelSummary.union(each for each in splits.values() if task and each.labels)
    fields = (found.fields | offered.fields) - {"captions"} | {"captions" for _ in captioned}
    task = _task(task, fields, _first_fact(facts, EMPTY_COLUMNS))
    summary = without_annotations() | {"task": task}
    annotated = {"none": splits, "retrieval": captioned}.get(task, labelled)
    if unannotated := [name for name in splits if name not in annotated]:
        summary["unannotated"] = unannotated
    if task not in ("classification", "multilabel"):
        return summary
    labels = set(found.labels)
    own, given = _shared_fact(facts, "classes"), _shared_fact(facts, "given_classes")
    classes = given or own or _classes_from_labels(labels, _shared_fact(facts, "class_count") or 0)
    templates = _shared_fact(facts, "given_templates")
    if templates is None:
        templates = _shared_fact(facts, "templates") or list(DEFAULT_TEMPLATES)
    numbers = _numbers(sorted(labels, key=repr), classes, own)
    return summary | {"classes": classes, "templates": templates, "numbers": numbers}


def _labelled_splits(
    splits: Mapping[str, LabelSummary], facts: Mapping[str, Mapping[str, Any]]
) -> list[str]:
    """The splits with a label other than -1 or a missing value, unless that is a class's name."""
    names = {x for each in facts.values() for x in each.get("given_classes") or ()}
    names |= {x for each in facts.values() for x in each.get("classes") or ()}
    for each in splits.values():
        if any(isinstance(label, str) and not is_placeholder(label) for label in each.labels):
            names |= set(map(str, each.labels))
    return [
        split
        for split, each in splits.items()
        if any(not is_placeholder(label) or str(label) in names for label in each.labels)
    ]


def _first_fact(facts: Mapping[str, Mapping[str, Any]], name: str) -> str:
    return next((each[name] for each in facts.values() if name in each), "")


def _task(wanted: str | None, fields: Collection[str], cause_of_none: str) -> str:
    labelled = "multilabel" if "labels" in fields else "classification" * ("label" in fields)
    offered = [task for task in (labelled, "retrieval" * ("captions" in fields)) if task]
    if wanted is None:
        if len(offered) > 1:
            raise AmbiguousColumnError(
                "The source has both labels and captions, and a release holds one of them. "
                f"Set `task` in the dataset's `params` to {' or '.join(offered)}."
            )
        return offered[0] if offered else "none"
    if wanted in ("none", *offered) or (labelled and wanted != "retrieval"):
        return wanted
    needed = "captions" if wanted == "retrieval" else "labels"
    message = f"`task` is {wanted}, but the source has no {needed}. Change or remove it."
    raise SourceError(f"{message} {cause_of_none}".strip())


def _shared_fact(facts: Mapping[str, Mapping[str, Any]], name: str) -> Any:
    """The fact's value, which must be the same in all splits that have it."""
    stated = [(split, each[name]) for split, each in facts.items() if each.get(name) is not None]
    for split, value in stated[1:]:
        if value != stated[0][1]:
            raise SourceError(
                f"The splits '{stated[0][0]}' and '{split}' differ in their "
                f"{name.removeprefix('given_').replace('_', ' ')}, which a release's splits "
                "share. Make them equal at the source, or list the splits as two datasets."
            )
    return stated[0][1] if stated else None


def _classes_from_labels(labels: set[Label], at_least: int) -> list[str]:
    """The sorted names; or for numbered labels, every number from 0 up to the largest."""
    numbers = [label for label in labels if isinstance(label, int)]
    names = [label for label in labels if isinstance(label, str)]
    # A missing value among numbers must not turn them all into names, which would renumber them.
    if names and not (numbers and all(map(MISSING_VALUE.fullmatch, names))):
        return sorted(set(map(str, labels)))
    count = max(at_least, max(numbers, default=-1) + 1)
    if count > _MAX_UNNAMED_CLASSES:
        raise SourceError(
            f"The label {count - 1} is too large for a class number. If the labels are ids, "
            "list them as `classes` in the dataset's `params`."
        )
    return list(map(str, range(count)))


def _numbers(
    labels: Iterable[Label], classes: list[str], own: list[str] | None
) -> list[tuple[Label, int]]:
    """Pair each label with its index in `classes`. `own` is the source's own list of classes."""
    by_name = {name: number for number, name in reversed(list(enumerate(classes)))}
    if own:
        # A subset or superset of the source's classes matches by name. Any other list renames them.
        renamed = classes == own or not (set(own) <= set(classes) or set(classes) <= set(own))
        names = {} if renamed else dict(enumerate(own))
    else:
        renamed = not any(name.isdecimal() for name in classes)

    def number_of(label: Label) -> int | None:
        if isinstance(label, str):
            return by_name.get(label)
        if renamed:
            return label if 0 <= label < len(classes) else None
        return by_name.get(names.get(label, "") if own else str(label))

    return [(label, number) for label in labels if (number := number_of(label)) is not None]
