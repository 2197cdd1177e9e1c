"""The `records` recipe. It runs the user's function on each sample of tars or of a release."""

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

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.interface import Params
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.records.base import Record, RecordRecipe
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH, hash_members
from shardyard_assets.recipes.tar_inputs import (
    SourceSample,
    checked_listing,
    samples_of,
    seeded_generator,
)
from shardyard_assets.user_code.references import (
    Reference,
    code_hashes,
    describe_error,
    load_object,
)
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.errors.messages import as_lines, quoted
from shardyard_store.formats.tar.stream import TAR_SUFFIXES
from shardyard_store.releases.shards import Reject, ShardRecord

_MAX_TRACEBACKS = 100
"""Tracebacks kept per shard for each line that raises, since millions of samples may fail."""
_SYSTEM_ERRNOS = {
    getattr(errno, name) for name in ("ENOSPC", "EDQUOT", "ENOMEM", "EMFILE", "EIO", "ESTALE")
}


class RecordsParams(Params):
    function: Reference
    args: dict[str, JsonValue] = {}


class RecordsRecipe(RecordRecipe[RecordsParams]):
    Params = RecordsParams
    unit = "tars"
    patch = 1
    derives = True
    columns: ClassVar[Mapping[str, pa.DataType]] = {MEDIA_HASH: pa.string()}

    def user_code(self) -> Sequence[str]:
        return [self.params.function]

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        if source.parent:
            return access.parent_shards(source)
        return checked_listing(access.files(source, TAR_SUFFIXES))

    def records(self, job: ShardJob) -> Iterator[Record]:
        function = self._load_function()
        error_counts: Counter[str] = Counter()
        has_record = False
        for tar in job.inputs():
            for sample, given, hashes in _samples(tar, job):
                try:
                    # Copy the arguments, so that one call's changes to them do not reach the next.
                    fields = function(
                        given, seeded_generator(sample.key), **deepcopy(self.params.args)
                    )
                except (Exception, SystemExit) as error:
                    # A system error fails the shard. A reject would be stored, and would remain
                    # after the error was fixed.
                    if isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS:
                        raise SourceError(  # an OSError would be reported as the store's
                            f"'{sample.key}' raised {describe_error(error, self.base)}. "
                            "Fix the system error, then run the same command again."
                        ) from error
                    if _is_import_or_memory_error(error):
                        raise
                    self._reject(job, sample, error, error_counts)
                    continue
                if fields is None:
                    reason = f"{self.params.function} returned None for '{sample.key}'"
                    job.reject(sample.key, sample.source, reason)
                elif isinstance(fields, Mapping):
                    has_record = True
                    content, media = hashes or hash_members(sample.members)
                    yield Record(sample.key, sample.source, content, fields, {MEDIA_HASH: media})
                else:
                    raise UsageError(
                        f"{self.params.function} returned a {type(fields).__name__} for "
                        f"'{sample.key}' in {sample.source}. Return a dict, or None to drop it."
                    )
        if error_counts and not has_record:
            raise self._failed_on_all(job.rejects, error_counts.total())

    def correction(self, inputs: Sequence[Input], record: ShardRecord, access: SourceAccess) -> str:
        raised = any(reject.traceback for reject in record.rejects)
        return "its function failed on every sample" if raised and not record.shard.samples else ""

    def _failed_on_all(self, rejects: Sequence[Reject], raised: int) -> SourceError:
        """The cause is likely outside the data, such as a model that cannot load."""
        first = next(reject for reject in rejects if reject.traceback)
        which = "every sample" + " that it did not drop" * (raised < len(rejects))
        return SourceError(
            as_lines(
                f"{self.params.function} failed on {which} of {first.source}: {first.reason}.",
                quoted(first.traceback),
                "Fix the cause, then run the same command again. If the samples are at fault, "
                "remove the tar, or have the function return None for them.",
            )
        )

    def _load_function(self) -> Callable[..., object]:
        name = self.params.function
        planned = code_hashes(name, self.base)
        function: Callable[..., object] = load_object(name, self.base)
        if unplanned := code_hashes(name, self.base).keys() - planned:
            raise UsageError(
                f"{name} imports '{min(unplanned)}' from a folder that it puts on sys.path as it "
                "runs, so edits there would go unnoticed. Put that folder on PYTHONPATH."
            )
        try:
            with suppress(ValueError):  # a compiled function may have no signature
                inspect.signature(function).bind("sample", "rng", **self.params.args)
        except TypeError as error:
            raise UsageError(
                f"{name} cannot be called as function(sample, rng, **args): {error}. "
                "Correct it, or `args` in the catalog."
            ) from None
        return function

    def _reject(
        self, job: ShardJob, sample: SourceSample, error: BaseException, error_counts: Counter[str]
    ) -> None:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        error_counts[location := f"{frame.f_code.co_filename}:{line}"] += 1
        trace = ""
        if error_counts[location] <= _MAX_TRACEBACKS:
            user_frames = error.__traceback__ and error.__traceback__.tb_next
            trace = "".join(traceback.format_exception(type(error), error, user_frames)).strip()
        reason = f"'{sample.key}' raised {describe_error(error, self.base)}"
        # Make paths relative, so that the store does not depend on the project's location.
        reason, trace = (text.replace(f"{self.base}{os.sep}", "") for text in (reason, trace))
        job.reject(sample.key, sample.source, reason, traceback=trace)


def _is_import_or_memory_error(error: BaseException) -> bool:
    # Match by name: a GPU's out-of-memory error belongs to a library that may not be imported.
    return isinstance(error, ImportError | MemoryError) or "OutOfMemory" in type(error).__name__


def _samples(
    item: Input, job: ShardJob
) -> Iterator[tuple[SourceSample, dict[str, Any], tuple[str, str] | None]]:
    """Each sample, the function's argument for it, and its two hashes if a parent has them."""
    if not item.parent:
        yield from ((each, _as_dict(each), None) for each in samples_of(item, job))
        return
    for each in job.samples(item):
        sample = SourceSample(each.key, each.source, dict(each.members))
        given = {**each.columns, **each.fields, **_as_dict(sample)}
        yield sample, given, (each.content_hash, each.columns.get(MEDIA_HASH) or each.content_hash)


def _as_dict(sample: SourceSample) -> dict[str, Any]:
    """The function's `sample`. Its key is under `key` (`Samples`) and `__key__` (WebDataset)."""
    members = {".key" if name == "key" else name: data for name, data in sample.members.items()}
    return {**members, "key": sample.key, "__key__": sample.key}
