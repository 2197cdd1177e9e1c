"""What the samples of released tar shards hold, as far as the manifest alone says."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardyard_store.formats.tar.index import INDEX_FILE, MAX_SUFFIXES, TAR_FILE
from shardyard_store.formats.tar.members import default_roles
from shardyard_store.releases.shard_list import Contents
from shardyard_store.releases.shards import Shard
from shardyard_store.releases.tar_location import indexed_tar

_SUFFIXES_OF_TASK = {"classification": ["cls"], "multilabel": ["npy"], "retrieval": ["txt"]}


def holds_tars(shards: Iterable[Shard]) -> bool:
    """Whether every shard has an index, and holds or names the tar that it describes."""
    return Contents.of(shards).tars


def tar_identity(shard: Shard) -> str:
    """Return a string that changes whenever the content of a numbered member does.

    It covers the index too, which numbers the members and omits those of rejected samples.
    """
    tar = indexed_tar(shard) or shard.files[TAR_FILE]
    return tar.sha256 + shard.files[INDEX_FILE].sha256


@dataclass(frozen=True)
class TarContents:
    """What the samples of some tar shards hold."""

    suffixes: list[str]
    lists_all_suffixes: bool
    """False if the tars have more suffixes than a manifest lists."""
    roles: dict[str, str]
    """The suffixes that hold `label` and `text`, as far as the samples have them."""
    classes: list[str]
    from_images_recipe: bool
    """If true, every sample has an image."""
    captions_by_line: bool
    """Whether each line of a `txt` member is a caption, rather than all of them one."""
    skipped_members: int
    """How many members belong to no sample, such as folders and hidden files."""

    @classmethod
    def of(cls, tables: Mapping[str, Any], shards: Iterable[Shard] | Contents) -> "TarContents":
        """Describe `shards`, given the release-wide `tables` of their manifest."""
        contents = shards if isinstance(shards, Contents) else Contents.of(shards)
        suffixes = contents.suffixes
        has_task = "task" in tables
        wanted = _SUFFIXES_OF_TASK.get(tables["task"], []) if has_task else suffixes
        annotations = [suffix for suffix in wanted if suffix in suffixes]  # a split may have none
        return cls(
            suffixes=suffixes,
            lists_all_suffixes=has_task or len(suffixes) < MAX_SUFFIXES,
            roles=default_roles(annotations, multilabel=tables.get("task") == "multilabel"),
            classes=tables.get("classes", []),
            from_images_recipe=has_task,
            captions_by_line=has_task and not contents.multiline_captions,
            skipped_members=contents.passed_over,
        )
