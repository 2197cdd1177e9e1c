"""The base classes of recipes. A recipe knows nothing of stores, engines or schedulers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import pyarrow as pa

from shardyard_assets.engines import Task
from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.secret_params import with_secrets_hashed
from shardyard_assets.settings import Settings, SplitSettings
from shardyard_store.errors import ShardyardError
from shardyard_store.releases.manifest import View
from shardyard_store.releases.shards import ShardRecord

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

ANNOTATIONS = "$annotations"
"""The key, in a summary and in the result of `finish`, of the manifest's `annotations`."""


class SchemaError(ShardyardError):
    """A sample table does not match its pandera schema."""


class Params(Settings):
    """A recipe's `params`. Each is part of the shards' fingerprints, unless excluded below."""

    not_in_fingerprint: ClassVar[frozenset[str]] = frozenset()
    """Parameters that change the release's version, but not a shard built from the same inputs."""
    not_in_version: ClassVar[frozenset[str]] = frozenset()
    """Parameters that do not change the output by themselves, such as a path or a batch size."""

    def for_version(self) -> dict[str, Any]:
        # Defaults are left out, so that a parameter added in a later version makes nothing stale.
        given = self.model_dump(
            mode="json", exclude_defaults=True, exclude=set(self.not_in_version)
        )
        return dict(with_secrets_hashed(given))

    def for_fingerprint(self) -> dict[str, Any]:
        return {k: v for k, v in self.for_version().items() if k not in self.not_in_fingerprint}


P = TypeVar("P", bound=Params)
R = TypeVar("R")


class Recipe(ABC, Generic[P]):
    """Lists a source, groups its inputs into shards, and builds one shard at a time.

    `build`, `schema` and `read_back` run in a worker, on a new instance of the recipe. Import heavy
    libraries inside them, because the module is also imported whenever the catalog is read. The
    members listed in docs/reference/records.md are public; the others are for the built-in
    recipes, and may change.
    """

    Params: ClassVar[type[Params]] = Params
    Split: ClassVar[type[SplitSettings]] = SplitSettings
    revision: ClassVar[int] = 1
    """Increase it whenever the same inputs and parameters would produce different shards."""
    patch: ClassVar[int] = 0
    """Increase it instead of `revision` for a fix that changes only some shards: see `correction`.

    It is stored in each shard's record, and enters neither fingerprints nor versions.
    """
    derives: ClassVar[bool] = False
    """Whether the recipe accepts `from:` instead of a source; see `SourceAccess.parent_shards`."""
    reads_source_in_place: ClassVar[bool] = False
    """Whether loaders read the source's own files, so that downloads must be kept."""
    unit: ClassVar[str] = "files"
    """The plural noun for the recipe's inputs, shown in progress messages."""

    def __init__(self, params: P, base: Path) -> None:
        self.params = params
        self.base = base
        """The catalog's folder, from which relative paths and the user's modules are found."""

    def user_code(self) -> Sequence[str]:
        """The user's `module:callable` names that `build` runs. Editing one makes shards stale."""
        return ()

    def joins(self) -> Mapping[str, str]:
        """The REFs of the datasets that it reads besides `from`, by their key under `params`."""
        return {}

    def other_sources(self) -> Sequence[str]:
        """The paths or URLs that it opens with `access.paths`, besides its splits' sources."""
        return ()

    def check_splits(self, sources: Sequence[SplitSource]) -> None:
        """Raise ValueError if the settings of the catalog's splits contradict each other."""
        return

    def gpus(self) -> int:
        """The number of local GPUs that `build` can use. The local engine starts a worker each."""
        return 0

    @abstractmethod
    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        """List one split. Read content only through `access.cache` or `access.unpacked`."""

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        """Divide a split's inputs into shards. They come by key, or in the parent's order."""
        return [[each] for each in inputs]

    @abstractmethod
    def build(self, job: ShardJob) -> pa.Table:
        """Write the shard's files into `job.folder`, and return its sample table.

        The table has the columns `key`, `source` and `content_hash`, and any of the recipe's own.
        """

    @abstractmethod
    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        """The pandera schema of the recipe's own columns."""

    @abstractmethod
    def read_back(self, job: ShardJob) -> Sequence[str]:
        """Open what `build` wrote as a reader would, and return the keys found there."""

    def summarise(self, inputs: Sequence[Input]) -> Any:
        """Optional: what one shard's inputs add to the summary, such as their class names."""
        return None

    def merge(
        self, summaries: Mapping[str, list[Any]], facts: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        """Optional: combine all splits' summaries and facts into JSON values that every shard gets.

        A value may also be a NumPy array. It is stored beside the manifests and passed in
        `job.summary`; everywhere else it is represented by its hash.
        """
        return {}

    def summary_warnings(self, summary: Mapping[str, Any]) -> Sequence[str]:
        """Warnings about the summary. In a plan of a dataset that was never built, it may be {}."""
        return ()

    def summary_for(self, split: str, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        """The summary as the shards of one split get it."""
        return summary

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of the summary that enters the fingerprint of the shard with these inputs."""
        return summary

    def correction(self, inputs: Sequence[Input], record: ShardRecord, access: SourceAccess) -> str:
        """Why a shard built at the earlier `record.patch` would come out differently, or ''.

        The answer is cached. If an input must be downloaded first, raise PendingError with a
        reason: a build then downloads it and asks again.
        """
        return ""

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        """Optional: return warnings about the sample tables; raise ShardyardError to block."""
        return ()

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        """Optional: compute the manifest's tables from the summary and the sample tables."""
        return dict(summary)


class ScanningRecipe(Recipe[P]):
    """A recipe that must read its source to summarise it, with `scan` instead of `summarise`.

    Scans run in the engine's workers. The store caches their results, and that of `merge`. Scan
    results and facts are mappings of JSON values and NumPy arrays.
    """

    @abstractmethod
    def scan_key(self, inputs: Sequence[Input]) -> object:
        """A JSON value that changes whenever the scan's result might. It must not read data."""

    @abstractmethod
    def scan(
        self, split: str, inputs: Sequence[Input], advance: Advance
    ) -> tuple[Sequence[str], Mapping[str, Any]]:
        """Return the hash of each input's content, and what the inputs add to the summary."""


class RunTasks(Protocol):
    def __call__(self, stage: str, tasks: Sequence[Task[R]], total: int) -> Iterator[tuple[int, R]]:
        """Run tasks on the dataset's engine, and yield each one's index and result as it ends."""


@dataclass(frozen=True)
class Prepared:
    inputs: Sequence[Input]
    """The inputs in their order, each with a `locator` that is all that `build` needs."""
    summary: dict[str, Any]
    view: View
    warnings: Sequence[str]


class SelectingRecipe(Recipe[P]):
    """A recipe whose shards hold no samples, but select rows of the parent's.

    `build` returns the selected rows. They were checked in the parent, so no sample table is
    written or checked for them.
    """

    derives = True

    @abstractmethod
    def prepare(
        self,
        sources: Sequence[SplitSource],
        inputs: Sequence[Input],
        access: SourceAccess,
        run_tasks: RunTasks,
    ) -> Prepared:
        """Do the work that spans shards. It takes the place of `summarise` and `merge`."""

    def schema(self, summary: Mapping[str, Any]) -> "DataFrameSchema":
        raise TypeError("A selection has no sample table.")

    def read_back(self, job: ShardJob) -> Sequence[str]:
        raise TypeError("A selection holds no samples.")
