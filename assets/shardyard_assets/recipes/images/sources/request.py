"""The arguments of a source reader: the paths to list, and the user's options."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.walking import is_image, source_file, walk
from shardyard_assets.recipes.source_text import Encoding, SourceText
from shardyard_assets.settings import ByteCount, Count, Settings
from shardyard_assets.spilling.containers import SpillList, distinct, spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.io.locate import resolve_location

Task = Literal["classification", "multilabel", "retrieval", "none"]


class UrlOptions(Settings):
    """The options of a table of URLs."""

    url_column: Annotated[str, Field(min_length=1)] | None = None
    allow_private_urls: bool = False
    respect_robots_tag: bool = True
    max_url_size: ByteCount = 50_000_000
    url_timeout: Annotated[float, Field(gt=0, le=86_400)] = 30
    connections: Count = 256
    connections_per_host: Count = 32


class SourceOptions(UrlOptions):
    task: Task | None = None
    subset: str | None = None
    """The subset to read from a Hugging Face repository that has several."""
    class_level: Count | None = None
    """Which folder of an image's path is its class: 1 for the first."""
    split_by_folder: bool = False
    """Whether a listed image belongs to the split that its folder names."""
    header: Annotated[list[str], Field(min_length=1)] | None = None
    """The column names of a listing that has no header row."""
    image_folder: str | None = None
    """The folder of the images that a listing or a caption file names."""
    image_column: str | None = None
    label_column: str | None = None
    caption_column: str | None = None
    key_column: str | None = None
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    encoding: Encoding | None = None
    """The encoding of text and archive member names that are not Unicode."""
    max_unpacked: ByteCount | None = None
    dataset_root: str = "data"
    """Where torchvision and CLIP_benchmark keep their files."""

    @property
    def implied_task(self) -> Task | None:
        """`task`, or else the task implied by setting only one of the label and caption columns."""
        if self.task or bool(self.label_column) == bool(self.caption_column):
            return self.task
        return "classification" if self.label_column else "retrieval"

    def for_columns(self) -> dict[str, Any]:
        """The options that affect how a table's rows are interpreted, for cache keys."""
        others = {"image_folder", "encoding", "max_unpacked", "dataset_root"}
        others |= {"subset", "class_level", "split_by_folder", "header"}
        others |= set(UrlOptions.model_fields)
        return self.model_dump(include=set(SourceOptions.model_fields) - others)


@dataclass(frozen=True)
class SourceRequest:
    source: SplitSource
    root: Path
    """The common parent folder of `paths`."""
    paths: Sequence[Path]
    access: SourceAccess
    options: SourceOptions
    text: SourceText
    pick_split: bool = False
    unpacked_to: Path | None = None
    """The folder that an archive was unpacked into, if the paths come from one."""
    archive: Path | None = None
    """The archive that was unpacked there, or the first of several."""
    member: str = ""
    """The path or pattern that the source names inside its archives, until they are unpacked."""

    @property
    def split(self) -> str:
        return self.source.split

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def folder(self) -> Path:
        """The folder that the source's file names are relative to."""
        return self.path if len(self.paths) == 1 and self.path.is_dir() else self.root

    @property
    def title(self) -> str:
        """A short description of the paths, for messages."""
        return f"{self.path}" + f" with {len(self.paths) - 1:,} more" * (len(self.paths) > 1)

    @cached_property
    def contents(self) -> tuple[Sequence[str], Sequence[str]]:
        """The relative names of all files, and of all folders, at or below the paths."""
        if len(self.paths) == 1 and self.path == self.folder:
            return (tree := walk(self.folder)).files, tree.folders
        files: SpillList[str] = SpillList()
        folders: SpillList[str] = SpillList()
        top = self.folder
        for path in self.paths:
            name = path.relative_to(top).as_posix()
            if not path.is_dir():
                files.append(name)
                continue
            tree, prefix = walk(path), "" if path == top else f"{name}/"
            files.extend(prefix + each for each in tree.files)
            folders.extend(prefix + each for each in tree.folders)
            folders.extend([name] if prefix else [])
        return distinct(spill_sorted(files)), folders

    @cached_property
    def images(self) -> Sequence[str]:
        """The relative names of the image files, sorted."""
        return SpillList(filter(is_image, self.contents[0]))

    @cached_property
    def sidecars(self) -> dict[str, Sequence[str]]:
        """What `files_beside` has found, by suffix."""
        return {}

    def narrowed(self, root: Path, paths: Sequence[Path]) -> Self:
        return replace(self, root=root, paths=tuple(paths))

    def located(self, setting: str) -> Path:
        """Resolve a path from the catalog, filling in `{split}`. It may lead into the archive."""
        path = Path(resolve_location(setting.replace("{split}", self.split), self.source.base))
        if self.archive and self.unpacked_to and path.is_relative_to(self.archive):
            return self.unpacked_to / path.relative_to(self.archive)
        return path

    def shown(self, text: str) -> str:
        """Rewrite a message's unpacked paths as paths in the archive, as a catalog names them."""
        if not self.unpacked_to:
            return text
        if "://" not in self.source.source:
            return text.replace(str(self.unpacked_to), str(self.archive))
        url, name, _ = self.source.location.rpartition(self.archive.name if self.archive else "/")
        return text.replace(str(self.unpacked_to), url + name or self.source.location)

    @contextmanager
    def naming_archive(self) -> Iterator[None]:
        """Apply `shown` to the message of an error."""
        try:
            yield
        except SourceError as error:
            error.args = tuple(self.shown(x) if type(x) is str else x for x in error.args)
            raise

    def parsed(self, path: Path, parse: Callable[[], Any], *variant: object) -> Any:
        """The result of `parse`, cached until the file or `variant` changes. Text uses `text`."""
        return self.access.cache.parsed(source_file(path), parse, *variant)
