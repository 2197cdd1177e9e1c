"""The manifest, which describes one release, and the documents that are stored beside it."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, WrapSerializer, WrapValidator, field_validator

from shardyard_store.errors.messages import Lines, one_line
from shardyard_store.hashing import hash_json
from shardyard_store.releases.documents import STORED, Document, Frozen
from shardyard_store.releases.shard_list import ListHead, ShardList, totals_of
from shardyard_store.releases.shards import Reject, Shard, shard_checksum

VERSION_LENGTH = 12

_PINNED_REF = re.compile(rf"[\w-]+@[0-9a-f]{{{VERSION_LENGTH}}}")


class Check(Frozen):
    """The outcome of one check."""

    name: str
    outcome: Literal["passed", "warned", "failed"]
    message: str

    @field_validator("message", mode="wrap")
    @classmethod
    def _safe_to_show(cls, value: Any, as_text: Callable[[Any], str], info: ValidationInfo) -> str:
        """Escape a new message. JSON has no `Lines`, so a stored one gets its lines back."""
        text = as_text(value)
        return Lines(text) if info.context == STORED or isinstance(value, Lines) else one_line(text)


def _parse_shards(value: Any, as_list: Callable[[Any], Sequence[Shard]]) -> Sequence[Shard]:
    if isinstance(value, dict):
        return ShardList(ListHead.model_validate(value))
    return value if isinstance(value, ShardList) else as_list(value)


def _dump_shards(value: Sequence[Shard], as_list: Callable[[Any], Any]) -> Any:
    return value.head.model_dump() if isinstance(value, ShardList) else as_list(value)


class Split(Frozen):
    source: str
    """The source's location, or the parent's REF. It does not affect the version."""
    shards: Annotated[Sequence[Shard], WrapValidator(_parse_shards), WrapSerializer(_dump_shards)]
    """A list, or in format 2 a `ShardList`, which reads the store each time that it is used."""

    @property
    def samples(self) -> int:
        return self._total("samples")

    @property
    def rejected(self) -> int:
        return self._total("rejected")

    @property
    def size(self) -> int:
        return self._total("size")

    @property
    def left_out(self) -> dict[str, int]:
        """For a split of a view, the number of samples that it leaves out for each cause."""
        return totals_of(self.shards).left_out

    def _total(self, name: str) -> int:
        parts = [self.shards.head.totals] if isinstance(self.shards, ShardList) else self.shards
        return sum(getattr(each, name) for each in parts)


class SplitOrigin(Frozen):
    """The split that some samples were first built in, which is where their keys are unique."""

    dataset: str
    split: str
    draws: int = 0
    """How many views have since divided them by shares."""


class ViewedSplit(Frozen):
    parent_split: str
    base_source: str
    """The location of the base's source, which holds the data of a `tars` release."""
    origin: SplitOrigin


class View(Frozen):
    """What a view's manifest says of the release whose files hold its samples, the base."""

    base: str
    """The base's REF."""
    recipe: str
    """The base's recipe."""
    columns: list[str]
    """The view's own columns, including those of the views between it and the base."""
    splits: dict[str, ViewedSplit]

    @property
    def base_dataset(self) -> str:
        return self.base.partition("@")[0]


class Manifest(Document):
    omitted_if_empty = ("annotations", "joins", "view")

    dataset: str
    version: str
    recipe: str
    recipe_revision: int
    revision: int | str
    params: dict[str, Any]
    tables: dict[str, Any]
    """Release-wide tables, such as class names."""
    splits: dict[str, Split]
    checks: list[Check]
    created: str
    libraries: dict[str, str]
    annotations: dict[str, Any] = {}
    """Descriptions that do not affect the version, such as the levels of a grid's channels."""
    joins: dict[str, str] = {}
    """Format 2. The REF of each release that was read besides `parent`, by its catalog key."""
    view: View | None = None
    """Format 2. Set if the shards hold no samples, but select rows of another release's."""

    @property
    def parent(self) -> str | None:
        """The REF of the release that this one was made `from:`."""
        source = next((split.source for split in self.splits.values()), "")
        return source if _PINNED_REF.fullmatch(source) else None

    @property
    def parents(self) -> dict[str, str]:
        """The REF of each release that this one was made of, by its catalog key."""
        return ({"from": self.parent} if self.parent else {}) | self.joins

    @property
    def base_recipe(self) -> str:
        """The recipe that wrote the samples: for a view, that of its base."""
        return (self.view or self).recipe

    @property
    def view_columns(self) -> list[str]:
        """The columns that a view adds or replaces. Any other release has none."""
        return self.view.columns if self.view else []

    @property
    def lists(self) -> list[ShardList]:
        """The lists of shards that are stored beside the manifest."""
        return [s.shards for s in self.splits.values() if isinstance(s.shards, ShardList)]

    def inconsistency(self) -> str:
        if self.view and self.view.splits.keys() != self.splits.keys():
            return "its view does not describe its splits"
        if self.lists:  # the checksum covers their hashes, and only `verify` reads them whole
            return "" if self.format > 1 else "its splits do not list their shards"
        intact = self.version == self.content_version()
        return "" if intact else "its content does not hash to its version"

    def content_version(self) -> str:
        """Compute the version from the content, on any machine and however it is stored."""
        shards = {
            name: [
                [s.id, s.checksum, shard_checksum(s.files, s.details), s.samples, s.rejected]
                for s in split.shards
            ]
            for name, split in self.splits.items()
        }
        recipe: list[Any] = [self.recipe, self.recipe_revision, self.revision, self.params]
        if linked := bool(self.view or self.joins):
            recipe.append(self.view and [self.view.recipe, self.view.columns])
        return hash_json([2 if linked else 1, recipe, self.tables, shards])[:VERSION_LENGTH]


class Rejects(Document):
    """A release's rejected samples by split, in their own file to keep the manifest small."""

    sealed = True

    splits: dict[str, list[Reject]]


class LastBuild(Document):
    """The outcome of a dataset's most recent build, whether or not it was published."""

    sealed = True

    finished: str
    version: str | None
    """The version that was built, or None if a check failed."""
    checks: list[Check]
    fingerprints: dict[str, str]
    """Each shard's fingerprint, by shard id."""
    rejects: dict[str, list[Reject]]
    basis: dict[str, str] = {}
    """Hashes of the build's inputs and settings. Empty if some shard could not be built."""
    planned_on: str | None = None
    """The version that `latest` pointed at when the build was planned."""
    reusable: dict[str, str] = {}
    """For each result that the next build may take over, a hash of it and of all that it read."""
