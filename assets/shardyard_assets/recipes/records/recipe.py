"""The user's function over each sample of some tars, into Arrow records."""

import errno
import inspect
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import JsonValue

from shardyard_assets.inputs.listing import Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes import Params, ShardJob
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH, hash_members
from shardyard_assets.recipes.tar_inputs import (
    SourceSample,
    checked_listing,
    generator_for,
    samples_of,
)
from shardyard_assets.user_code.loading import Reference, code_hashes, describe_error, load_object
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.tar.stream import TAR_SUFFIXES

_MOST_TRACEBACKS = 100
"""For each line that raises, in each shard. A function may fail on millions of samples."""
_MACHINE_ERRNOS = {
    getattr(errno, name) for name in ("ENOSPC", "EDQUOT", "ENOMEM", "EMFILE", "EIO", "ESTALE")
}


class RecordsParams(Params):
    function: Reference
    args: dict[str, JsonValue] = {}


class RecordsRecipe(RecordRecipe[RecordsParams]):
    Params = RecordsParams
    unit = "tars"
    columns: ClassVar[Mapping[str, pa.DataType]] = {MEDIA_HASH: pa.string()}

    def user_code(self) -> Sequence[str]:
        return [self.params.function]

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return checked_listing(access.files(source, TAR_SUFFIXES))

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
                except (Exception, SystemExit) as error:
                    # The machine's faults fail the shard: a stored reject would outlive the cure.
                    if isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS:
                        raise SourceError(  # as an OSError, it would be blamed on the store
                            f"'{sample.key}' raised {describe_error(error, self.base)}. "
                            "Mend the machine's fault, then run the same command again."
                        ) from error
                    if _lacks_library_or_memory(error):
                        raise
                    self._reject(job, sample, error, raised)
                    continue
                if fields is None:
                    reason = f"{self.params.function} returned None for '{sample.key}'"
                    job.reject(sample.key, sample.source, reason)
                elif isinstance(fields, Mapping):
                    content, media = hash_members(sample.members)
                    yield Record(sample.key, sample.source, content, fields, {MEDIA_HASH: media})
                else:
                    raise UsageError(
                        f"{self.params.function} returned a {type(fields).__name__} for "
                        f"'{sample.key}' in {sample.source}. Return a dict, or None to drop it."
                    )

    def _load_function(self) -> Callable[..., object]:
        name = self.params.function
        foreseen = code_hashes(name, self.base)
        function: Callable[..., object] = load_object(name, self.base)
        if unforeseen := code_hashes(name, self.base).keys() - foreseen:
            raise UsageError(
                f"{name} imports '{min(unforeseen)}' from a folder that it puts on sys.path as it "
                "runs, so edits there would go unnoticed. Put that folder on PYTHONPATH."
            )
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
        self, job: ShardJob, sample: SourceSample, error: BaseException, raised: Counter[str]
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


def _lacks_library_or_memory(error: BaseException) -> bool:
    # By name, since a GPU's is a RuntimeError of a library that may not be imported.
    return isinstance(error, ImportError | MemoryError) or "OutOfMemory" in type(error).__name__


def _as_dict(sample: SourceSample) -> dict[str, Any]:
    """The key is under `key`, as `Samples` gives it, and under `__key__`, as WebDataset does."""
    members = {".key" if name == "key" else name: data for name, data in sample.members.items()}
    return {**members, "key": sample.key, "__key__": sample.key}
