"""The user's function over each sample of some tars, into Arrow records."""

import inspect
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from pydantic import JsonValue

from shardyard_assets.inputs import Listing, SplitSource
from shardyard_assets.recipes import Params, ShardJob
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.records.tars import TarSample, all_present, generator_for, samples_of
from shardyard_assets.source_access import SourceAccess
from shardyard_assets.user_code import Reference, describe_error, load_object
from shardyard_store.errors import UsageError
from shardyard_store.formats.tar_samples import TAR_SUFFIXES

_MOST_TRACEBACKS = 100
"""For each line that raises, in each shard. A function may fail on millions of samples."""


class RecordsParams(Params):
    function: Reference
    args: dict[str, JsonValue] = {}


class RecordsRecipe(RecordRecipe[RecordsParams]):
    Params = RecordsParams
    unit = "tars"

    def user_code(self) -> Sequence[str]:
        return [self.params.function]

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return all_present(access.files(source, TAR_SUFFIXES))

    def records(self, job: ShardJob) -> Iterator[Record]:
        function = self._load_function()
        raised: Counter[str] = Counter()
        for tar in job.inputs():
            for sample in samples_of(tar, job):
                try:
                    # The arguments are copied, lest one sample's changes to them reach the next.
                    fields = function(
                        _as_dict(sample), generator_for(sample.key), **deepcopy(self.params.args)
                    )
                except (ImportError, MemoryError):
                    raise  # the machine's fault: a stored reject would outlive its cure
                except (Exception, SystemExit) as error:
                    self._reject(job, sample, error, raised)
                    continue
                if fields is None:
                    reason = f"{self.params.function} returned None for '{sample.key}'"
                    job.reject(sample.key, sample.source, reason)
                elif isinstance(fields, Mapping):
                    yield Record(sample.key, sample.source, sample.content_hash(), fields)
                else:
                    raise UsageError(
                        f"{self.params.function} returned a {type(fields).__name__} for "
                        f"'{sample.key}' in {sample.source}. Return a dict, or None to drop it."
                    )

    def _load_function(self) -> Callable[..., object]:
        name = self.params.function
        function: Callable[..., object] = load_object(name, self.base)
        try:
            with suppress(ValueError):  # a compiled function may not tell its signature
                inspect.signature(function).bind("sample", "rng", **self.params.args)
        except TypeError as error:
            raise UsageError(
                f"{name} cannot be called as function(sample, rng, **args): {error}. "
                "Correct it, or `args` in the catalog."
            ) from None
        return function

    def _reject(
        self, job: ShardJob, sample: TarSample, error: BaseException, raised: Counter[str]
    ) -> None:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        raised[place := f"{frame.f_code.co_filename}:{line}"] += 1
        kept = ""
        if raised[place] <= _MOST_TRACEBACKS:
            below_us = error.__traceback__ and error.__traceback__.tb_next
            kept = "".join(traceback.format_exception(type(error), error, below_us)).strip()
        reason = f"'{sample.key}' raised {describe_error(error, self.base)}"
        # Relative paths keep the store the same wherever the project lies.
        reason, kept = (text.replace(f"{self.base}{os.sep}", "") for text in (reason, kept))
        job.reject(sample.key, sample.source, reason, traceback=kept)


def _as_dict(sample: TarSample) -> dict[str, Any]:
    """The key is under `key`, as `Samples` gives it, and under `__key__`, as WebDataset does."""
    members = {".key" if name == "key" else name: data for name, data in sample.members.items()}
    return {**members, "key": sample.key, "__key__": sample.key}
