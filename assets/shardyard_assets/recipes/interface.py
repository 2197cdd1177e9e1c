"""What a recipe is. It knows no store, engine or scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from shardyard_assets.inputs.listing import Input, Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.progress import Advance
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.secret_params import with_secrets_hashed
from shardyard_assets.settings import Settings, SplitSettings
from shardyard_store.errors import ShardyardError

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema


class SchemaError(ShardyardError):
    """A sample table breaks its pandera schema."""


class Params(Settings):
    """A recipe's `params`. Each enters the fingerprints, unless it is named here."""

    not_in_fingerprint: ClassVar[frozenset[str]] = frozenset()
    """Those that leave a shard of the same inputs as it is, but change the release."""
    not_in_version: ClassVar[frozenset[str]] = frozenset()
    """Those that change no output by themselves, such as a location or a batch size."""

    def for_version(self) -> dict[str, Any]:
        # Without the defaults, a parameter that a later Shardyard adds makes nothing stale.
        given = self.model_dump(
            mode="json", exclude_defaults=True, exclude=set(self.not_in_version)
        )
        return dict(with_secrets_hashed(given))

    def for_fingerprint(self) -> dict[str, Any]:
        return {k: v for k, v in self.for_version().items() if k not in self.not_in_fingerprint}


P = TypeVar("P", bound=Params)


class Recipe(ABC, Generic[P]):
    """Lists a source, groups it into shards, and builds one shard.

    `build`, `schema` and `read_back` run in a worker, on a recipe made anew. Import heavy libraries
    inside them: the module is also imported whenever the catalog is read. The members that
    docs/records.md lists are public; the others serve the built-in recipes, and may change.
    """

    Params: ClassVar[type[Params]] = Params
    Split: ClassVar[type[SplitSettings]] = SplitSettings
    revision: ClassVar[int] = 1
    """Raise it when the same inputs and parameters would give other shards."""
    derives: ClassVar[bool] = False
    """Whether `from:` may stand in place of a source; see `SourceAccess.parent_shards`."""
    reads_source_in_place: ClassVar[bool] = False
    """Whether readers go to the source's files, so that its downloads must be kept."""
    unit: ClassVar[str] = "files"
    """What one input is, for progress."""

    def __init__(self, params: P, base: Path) -> None:
        self.params = params
        self.base = base
        """The catalog's folder, from which relative paths and the user's modules are found."""

    def user_code(self) -> Sequence[str]:
        """Each `module:callable` of the user's that `build` runs. An edit makes shards stale."""
        return ()

    def gpus(self) -> int:
        """How many of this machine's GPUs `build` can use. The local engine starts as many."""
        return 0

    @abstractmethod
    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        """List one split. Read content only through `access.cache` or `access.unpacked`."""

    def group(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        """Divide a split's inputs, which come sorted by key, into shards."""
        return [[each] for each in inputs]

    @abstractmethod
    def build(self, job: ShardJob) -> pa.Table:
        """Write the shard's files into `job.folder`, and return its sample table.

        The table has `key`, `source`, `content_hash` and the recipe's own columns.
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
        """Optional: join each split's summaries and facts into JSON values for every shard.

        A value may also be a NumPy array. It is stored beside the manifests, and `job.summary`
        has it; everywhere else its hash stands for it.
        """
        return {}

    def depends_on(self, inputs: Sequence[Input], summary: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of the summary that enters the fingerprint of the shard with these inputs."""
        return summary

    def check(self, tables: Mapping[str, pa.Table]) -> Sequence[str]:
        """Optional: warnings about the splits' sample tables. A ShardyardError blocks a release."""
        return ()

    def finish(self, summary: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> dict[str, Any]:
        """Optional: the release-wide tables, from the summary and each split's sample table."""
        return dict(summary)


class ScanningRecipe(Recipe[P]):
    """One that must read its source to summarise it. `scan` takes the place of `summarise`.

    Scans run in the engine's workers, and the store keeps what they and `merge` return. Scans and
    facts are mappings of JSON values and NumPy arrays.
    """

    @abstractmethod
    def scan_key(self, inputs: Sequence[Input]) -> object:
        """A JSON value that changes whenever the scan might. It must take no reading."""

    @abstractmethod
    def scan(
        self, split: str, inputs: Sequence[Input], advance: Advance
    ) -> tuple[Sequence[str], Mapping[str, Any]]:
        """The hash of each input's content, and what the inputs add to the summary."""
