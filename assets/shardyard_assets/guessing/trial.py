"""Trying a guessed entry as a build would, so that `init` writes only one that works."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardyard_assets.catalog import DatasetEntry
from shardyard_assets.guessing.entries import Guess
from shardyard_assets.inputs.listing import Input
from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.walking import is_image, normalize_name
from shardyard_assets.planning.layout import lay_out
from shardyard_assets.recipes.images.sources.columns import AmbiguousColumnError
from shardyard_assets.recipes.images.sources.forms import CLIP_BENCHMARK_FILES
from shardyard_assets.recipes.images.sources.labels import labels_of
from shardyard_assets.recipes.images.sources.sampled_access import SampledAccess, SplitTooLargeError
from shardyard_assets.recipes.job import ShardJob
from shardyard_store.errors import SourceError
from shardyard_store.io.braces import is_pattern

_MAX_PROBES = 2_000
"""How many of a split's samples are built. Fewer are, if they exceed `_MAX_PROBED_BYTES`."""
_MAX_PROBED_BYTES = 100_000_000


@dataclass(frozen=True)
class FoundSplit:
    count: int
    task: str = ""
    image_folder: str = ""
    """The folder above the images that a listing names."""
    read_in_part: tuple[int, int] | None = None
    """If not all of its files were read: how many were, and how many it has."""


@dataclass(frozen=True)
class Trial:
    """What a guess gives. It has no splits if the source is too large to try, or is URLs."""

    guess: Guess
    unit: str = ""
    splits: Mapping[str, FoundSplit] = field(default_factory=dict)
    classes: Sequence[str] = ()
    rejects: Sequence[str] = ()
    """Each reject that is known before the build, with its reason."""
    untried: int = 0
    """How many samples were not built, and so may yet be rejected."""
    expected_rejects: float = 0
    """The known rejects, and twice as many of the untried samples as the tried ones suggest."""
    passed_over: Sequence[str] = ()
    warnings: Sequence[str] = ()
    inferred: Mapping[str, str] = field(default_factory=dict)
    """The task and columns that the build chose, as the parameters that would name them."""


def first_that_works(
    guesses: Sequence[Guess],
    entry_for: Callable[[Guess], DatasetEntry],
    access: SampledAccess,
    *,
    may_set_task: bool,
) -> Trial:
    """Try the guesses in turn, and make the first that works explicit. Else raise its error."""
    trial = _first_trial(guesses, entry_for, access, may_set_task)
    only_task = {name: value for name, value in trial.inferred.items() if name == "task"}
    for params in (trial.inferred, only_task):
        if params.keys() <= trial.guess.params.keys():
            break
        guess = replace(trial.guess, params={**params, **trial.guess.params})
        with suppress(SourceError):
            # A parameter must change nothing, nor confirm a doubt on the user's behalf.
            again = _try(guess, entry_for(guess), access)
            if replace(again, guess=trial.guess, inferred=trial.inferred) == trial:
                return again
    return trial


def _first_trial(
    guesses: Sequence[Guess],
    entry_for: Callable[[Guess], DatasetEntry],
    access: SampledAccess,
    may_set_task: bool,
) -> Trial:
    errors: list[SourceError] = []
    for guess in guesses:
        if errors:
            guess = replace(guess, warnings=(*guess.warnings, f"A table is not read: {errors[0]}"))
        try:
            return _try(guess, entry_for(guess), access)
        except SourceError as error:
            errors.append(error)
        if may_set_task and isinstance(errors[-1], AmbiguousColumnError):
            for task in ("classification", "retrieval", "none"):
                warning = f"{errors[-1]} The entry has `task: {task}`."
                settled = replace(
                    guess,
                    params={**guess.params, "task": task},
                    warnings=(*guess.warnings, warning),
                )
                try:
                    return _try(settled, entry_for(settled), access)
                except SourceError:
                    continue
    raise errors[0]


def _try(guess: Guess, dataset: DatasetEntry, access: SampledAccess) -> Trial:
    recipe = dataset.recipe
    if getattr(recipe.params, "url_column", None):  # listing it would download its images
        return Trial(guess, warnings=guess.warnings)
    try:
        layout = lay_out(dataset, access)
    except SplitTooLargeError:
        return Trial(guess, warnings=guess.warnings)
    inputs: dict[str, list[Input]] = {}
    for part in layout.parts:
        inputs.setdefault(part.split, []).extend(part.inputs)
    trial = Trial(
        guess,
        recipe.unit,
        {split: FoundSplit(len(each)) for split, each in inputs.items()},
        passed_over=[*_left_out(guess, inputs), *layout.passed_over],
        warnings=[*guess.warnings, *layout.warnings],
    )
    for split, each in inputs.items():
        if all(sample.problem for sample in each):
            raise _all_rejected(split, guess, each[0].source, each[0].problem)
    if guess.recipe != "images":  # the others read all their data to summarise or build it
        return trial
    summaries = {split: [recipe.summarise(each)] for split, each in inputs.items()}
    summary = recipe.merge(summaries, layout.facts)
    splits, rejects, untried, expected = {}, [], 0, 0.0
    for split, each in inputs.items():
        own = recipe.summary_for(split, summary)
        reasons = {x.source: reason for x in each if (reason := _known_reason(x, own["task"]))}
        tried, found = _build_some(dataset, guess, split, own, each, access)
        rest = len(each) - len(reasons) - tried
        reasons |= found
        untried += rest
        expected += len(reasons) + min(1, 2 * len(found) / max(tried, 1)) * rest
        rejects += [f"{split}, {source}: {reason}" for source, reason in reasons.items()]
        folder = _image_folder(guess.splits[split], each)
        splits[split] = FoundSplit(len(each), own["task"], folder, access.read_in_part.get(split))
    warnings = [*trial.warnings, *recipe.summary_warnings(summary)]
    return replace(
        trial,
        splits=splits,
        classes=summary["classes"],
        rejects=rejects,
        untried=untried,
        expected_rejects=expected,
        warnings=warnings,
        inferred=_inferred(summary["task"], layout.facts),
    )


def _inferred(task: str, facts: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The task, and the columns on which all tables agree.

    `task: none` is left out, since it would hide annotations that are added later.
    """
    unused = {"none": ("label", "caption"), "retrieval": ("label",)}.get(task, ("caption",))
    tables = [table for each in facts.values() for table in each.get("columns", ())]
    params = {} if task == "none" else {"task": task}
    for role in ("image", "label", "caption"):
        names = {table.get(f"{role}_column") for table in tables} - {None}
        if role not in unused and len(names) == 1:
            params[f"{role}_column"] = names.pop()
    return params


def _known_reason(sample: Input, task: str) -> str:
    if sample.problem:
        return sample.problem
    if task == "retrieval" and not sample.fields.get("captions"):
        return "it has no caption"
    return "it has no label" if task == "classification" and not labels_of(sample.fields) else ""


def _build_some(
    dataset: DatasetEntry,
    guess: Guess,
    split: str,
    summary: Mapping[str, Any],
    inputs: Sequence[Input],
    access: SampledAccess,
) -> tuple[int, dict[str, str]]:
    """Build evenly spread samples. Return their count, and the reasons of those rejected.

    Raise if all are rejected.
    """
    usable = [x for x in inputs if not _known_reason(x, summary["task"])]
    if not usable:
        raise _all_rejected(
            split, guess, inputs[0].source, _known_reason(inputs[0], summary["task"])
        )
    if not (readable := [x for x in usable if not (x.file and x.file.path in access.sparse)]):
        return 0, {}
    excess = max(len(readable) / _MAX_PROBES, sum(x.size for x in readable) / _MAX_PROBED_BYTES)
    suffixes = {os.path.splitext(x.source)[1].lower(): x for x in readable if is_image(x.source)}
    probes = list({x.key: x for x in (*readable[:: ceil(excess)], *suffixes.values())}.values())
    with TemporaryDirectory() as folder:
        job = ShardJob(probes, summary, Path(folder), lambda count: None)
        if not dataset.recipe.build(job).num_rows:
            raise _all_rejected(split, guess, job.rejects[0].source, job.rejects[0].reason)
    return len(probes), {each.source: each.reason for each in job.rejects}


def _all_rejected(split: str, guess: Guess, source: str, reason: str) -> SourceError:
    is_annotation = reason.startswith(("its caption", "its label"))
    hint = " To read only the images, set `task: none` in `params`." * is_annotation
    return SourceError(
        f"Every sample that was tried of '{split}' in {guess.splits[split]} would be rejected, "
        f"such as {source}: {reason.removesuffix('.')}.{hint}"
    )


def _image_folder(source: str, inputs: Sequence[Input]) -> str:
    folders = {os.path.dirname(x.file.path) for x in inputs if x.file and not x.span}
    return os.path.commonpath(folders) if folders and os.path.isfile(source) else ""


def _left_out(guess: Guess, inputs: Mapping[str, Sequence[Input]]) -> Iterator[str]:
    """The names of the files that lie in no split's source, and that no listing names."""
    sources = set()
    for source in guess.splits.values():
        sources |= set(map(str, match_local(source, Path())[1])) if is_pattern(source) else {source}
    used = {os.path.normpath(x.file.path) for each in inputs.values() for x in each if x.file}
    inside = tuple(f"{source}/" for source in sources)
    for name, path in guess.files.items():
        is_read = path in used or path in sources or path.startswith(inside)
        if not is_read and (is_image(name) or os.path.basename(name) not in CLIP_BENCHMARK_FILES):
            yield normalize_name(name)
