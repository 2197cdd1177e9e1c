"""Turning the loader's `weights`, `group_by` and `exclude` into each source's `Population`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardyard_loaders.datasets.reader import BatchReader
from shardyard_loaders.datasets.tables import find_keys, rows_of_keys, table_of
from shardyard_loaders.sampling.order import Floats, Indices
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.schedule import Schedule
from shardyard_loaders.sampling.streams import GroupedStream
from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.errors.messages import one_line

_MAX_NAMED_GROUPS = 10


@dataclass(frozen=True)
class Source:
    """One dataset of a loader, and how its samples are drawn."""

    name: str
    reader: BatchReader
    population: Population
    weights_by: str | None
    """The loader's `weights`, if that is a name and not an array."""
    grouped_by: str | None
    """The loader's `group_by`, if that is a name and not an array."""
    group_labels: Mapping[str, pa.DictionaryArray]
    """Each sample's bucket and group, by the word that messages use for them."""

    @classmethod
    def of(
        cls,
        name: str,
        reader: BatchReader,
        weights: Any = None,
        group_by: Any = None,
        excluded: Indices | None = None,
    ) -> "Source":
        where = f" of '{name}'" if name else ""
        labels: dict[str, pa.DictionaryArray] = {}
        if buckets := reader.buckets():
            labels["bucket"] = pa.DictionaryArray.from_arrays(buckets.ids, list(buckets.names))
        if group_by is not None:
            labels["group"] = _groups(reader, group_by, f"group_by{where}")
        groups = None
        for each in labels.values():
            ids = np.asarray(each.indices, np.int64)
            groups = ids if groups is None else groups * len(each.dictionary) + ids
        numbers = None if weights is None else _weights(reader, weights, f"weights{where}")
        population = Population(reader.info.length, numbers, groups, excluded)
        weights_by, grouped_by = (e if isinstance(e, str) else None for e in (weights, group_by))
        return cls(name, reader, population, weights_by, grouped_by, labels)

    def describe_group(self, group: int) -> str:
        index = self.population.first_of(group)
        return ", ".join(f"{word} {ids[index].as_py()}" for word, ids in self.group_labels.items())


def parse_sources(
    readers: Mapping[str, BatchReader], weights: Any, group_by: Any, exclude: Any
) -> tuple[Source, ...]:
    own_weights = _for_each_source("weights", weights, readers)
    own_groups = _for_each_source("group_by", group_by, readers)
    excluded = _excluded(exclude, readers)
    return tuple(
        Source.of(name, reader, own_weights.get(name), own_groups.get(name), excluded.get(name))
        for name, reader in readers.items()
    )


def check_sources(sources: Sequence[Source], schedule: Schedule) -> None:
    """Refuse options that contradict each other, and warn of groups that give no batch."""
    for source, stream in zip(sources, schedule.streams, strict=True):
        population, where = source.population, f" of '{source.name}'" if source.name else ""
        if population.weighted and not schedule.shuffle:
            raise UsageError(
                "weights draws samples at random, so it has no meaning with shuffle=False. "
                "Leave shuffle out."
            )
        if population.grouped and schedule.per == "sample":
            raise UsageError(
                f"The source '{source.name}' has buckets or a group_by, so each global batch must "
                "hold one of its groups, and cannot hold all sources in their proportions. "
                "Use Mix(per='batch')."
            )
        dropped = stream.dropped_groups() if isinstance(stream, GroupedStream) else np.arange(0)
        if len(bare := np.setdiff1d(population.wholly_excluded(), dropped)):
            what = f"the {source.describe_group(bare[0])}" if population.grouped else "the dataset"
            raise UsageError(
                f"exclude leaves no sample in {what}{where} to serve as a substitute. Exclude "
                "fewer, or leave these samples out with dataset.select."
            )
        if len(dropped):
            sizes = population.group_sizes
            named = [
                f"{source.describe_group(n)} ({sizes[n]})" for n in dropped[:_MAX_NAMED_GROUPS]
            ]
            if more := len(dropped) - len(named):
                named.append(f"and {more:,} more")
            message = (
                f"{sizes[dropped].sum():,} samples{where} are never loaded, because these have too "
                f"few for one global batch of {schedule.global_batch}: {'; '.join(named)}. Pass "
                "drop_last=False, lower batch_size, or merge them with others."
            )
            warnings.warn(one_line(message), stacklevel=4)


def _for_each_source(argument: str, given: Any, names: Iterable[str]) -> Mapping[str, Any]:
    """Return an argument's value for each source. A string serves all; others come in a dict."""
    names = list(names)
    if names == [""] or given is None or isinstance(given, str):
        return dict.fromkeys(names, given)
    if not isinstance(given, Mapping):
        raise UsageError(
            f"For a Mix, give {argument} by source, as in {argument}={{'{names[0]}': ...}}."
        )
    for name in given:
        if name not in names:
            hint = nearest_hint(str(name), names)
            raise UsageError(f"{argument} names {name!r}, which is no source of the Mix. {hint}")
    return given


def _weights(reader: BatchReader, given: Any, argument: str) -> Floats:
    if isinstance(given, str) and given == "balanced":
        argument += "='balanced'"
        labels = _column(reader, "label", argument)
        if labels.null_count or pa.types.is_nested(labels.type):
            raise UsageError(
                f"{argument} needs exactly one label for each sample. Select the samples that have "
                "one, or pass an array of weights."
            )
        classes = np.asarray(_encode(labels).indices)
        balanced: Floats = 1 / np.bincount(classes)[classes]
        return balanced
    values = _values(reader, given, argument)
    if not any(is_a(values.type) for is_a in _NUMERIC):
        raise UsageError(f"{argument} must be numbers, one for each sample, not {values.type}.")
    weights: Floats = np.asarray(values.cast(pa.float64(), safe=False).fill_null(np.nan))
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        index = int(wrong[0])
        raise UsageError(
            f"{argument} is {values[index].as_py()} at index {index}, for the key "
            f"'{reader.origin(index).key}'. Each weight must be finite and not negative; use 0 "
            "for a sample that is never to be drawn."
        )
    if not weights.any():
        raise UsageError(f"{argument} are all zero. Give at least one sample a positive weight.")
    return weights


_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


def _groups(reader: BatchReader, given: Any, argument: str) -> pa.DictionaryArray:
    values = _values(reader, given, argument)
    if pa.types.is_nested(values.type):  # such as each sample's height and width
        values = pa.chunked_array([list(map(str, values.to_pylist()))])
    return _encode(values)


def _encode(values: pa.ChunkedArray) -> pa.DictionaryArray:
    """Number the distinct values. A missing value counts as one of them."""
    if pa.types.is_floating(values.type):
        values = pc.add(values.cast(pa.float64()), 0.0)  # -0.0 is 0.0
    distinct = pc.unique(values)
    ids = pc.index_in(values, value_set=distinct)
    return pa.DictionaryArray.from_arrays(np.asarray(ids), distinct)


def _values(reader: BatchReader, given: Any, argument: str) -> pa.ChunkedArray:
    """Return the column that `given` names, or `given` itself, with one value for each sample."""
    values = _column(reader, given, argument) if isinstance(given, str) else _array(given, argument)
    if len(values) != reader.info.length:
        raise UsageError(
            f"{argument} has {len(values):,} values, but {reader.info.identity} has "
            f"{reader.info.length:,} samples. Give one for each sample, in the dataset's order."
        )
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def _array(given: Any, argument: str) -> pa.ChunkedArray:
    fix = "Give a column's name, or a list or array with one value for each sample."
    if isinstance(given, Mapping | set | bytes) or not isinstance(given, Iterable):
        raise UsageError(f"{argument} is a {type(given).__name__}. {fix}")
    try:
        if isinstance(given, torch.Tensor):
            given = (given.double() if given.is_floating_point() else given).numpy(force=True)
        if isinstance(given, np.ndarray) and given.ndim > 1:
            given = given.tolist()
        elif isinstance(given, list | tuple) and given and isinstance(given[0], torch.Tensor):
            given = [each.tolist() for each in given]
        values = given if isinstance(given, pa.ChunkedArray) else pa.array(given)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{argument} cannot be read as an array: {error}. {fix}") from None
    return values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])


def _column(reader: BatchReader, name: str, argument: str) -> pa.ChunkedArray:
    try:
        return table_of(reader, [name])[name]
    except UsageError as error:
        raise UsageError(
            f"{argument}: {error} Or pass an array with one value for each sample."
        ) from None


def _excluded(given: Any, readers: Mapping[str, BatchReader]) -> Mapping[str, Indices]:
    """Return each source's excluded indices. In a mix, a key holds for all sources that have it."""
    if given is None:
        return {}
    if "" in readers:
        by_source = {"": _keys(given)}
    elif isinstance(given, Mapping):
        by_source = {n: _keys(k) for n, k in _for_each_source("exclude", given, readers).items()}
    else:
        keys = _keys(given)
        found = {name: find_keys(each, keys) >= 0 for name, each in readers.items() if keys}
        if keys and len(unknown := np.flatnonzero(~np.any(list(found.values()), axis=0))):
            raise UsageError(
                f"exclude: no source of the Mix has the key {keys[unknown[0]]!r}. Check the "
                "splits, and the tables' column `key`."
            )
        by_source = {name: [keys[n] for n in np.flatnonzero(has)] for name, has in found.items()}
    return {n: rows_of_keys(readers[n], keys, "exclude") for n, keys in by_source.items() if keys}


def _keys(given: Any) -> list[str]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"exclude must be a list of keys, not {given!r:.80}.")
    keys = given.to_pylist() if isinstance(given, pa.Array | pa.ChunkedArray) else list(given)
    for key in keys:
        if not isinstance(key, str):
            raise UsageError(
                f"exclude takes keys as text, not {key!r}. In a dataset without keys of its own, "
                "a sample's key is str(index)."
            )
    return keys
