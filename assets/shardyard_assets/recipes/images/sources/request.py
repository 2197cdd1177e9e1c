"""What a source module is asked to list, and what the user has said about reading it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.walking import source_file, walk
from shardyard_assets.recipes.source_text import Encoding, SourceText
from shardyard_assets.settings import ByteCount, Settings
from shardyard_store.io.locate import resolve_location

Task = Literal["classification", "multilabel", "retrieval", "none"]


class SourceOptions(Settings):
    task: Task | None = None
    image_folder: str | None = None
    """Where the files lie that a listing or a caption file names."""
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
        """Whoever names only the labels' column, or only the captions', means that task."""
        if self.task or bool(self.label_column) == bool(self.caption_column):
            return self.task
        return "classification" if self.label_column else "retrieval"

    def for_columns(self) -> dict[str, Any]:
        """Those that decide what a table's rows mean."""
        others = {"image_folder", "encoding", "max_unpacked", "dataset_root"}
        return self.model_dump(include=set(SourceOptions.model_fields) - others)


@dataclass(frozen=True)
class SourceRequest:
    source: SplitSource
    root: Path
    """The folder above all of `paths`."""
    paths: tuple[Path, ...]
    access: SourceAccess
    options: SourceOptions
    text: SourceText
    pick_split: bool = False
    unpacked_to: Path | None = None
    """The top folder, if the paths came out of an archive."""

    @property
    def split(self) -> str:
        return self.source.split

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def folder(self) -> Path:
        """What the names of the source's files are relative to."""
        return self.path if len(self.paths) == 1 and self.path.is_dir() else self.root

    @property
    def title(self) -> str:
        """The paths, as a message names them."""
        return f"{self.path}" + f" with {len(self.paths) - 1:,} more" * (len(self.paths) > 1)

    @cached_property
    def contents(self) -> tuple[list[str], list[str]]:
        """The names of all files, and of all folders, that the paths stand for."""
        files, folders, top = [], [], self.folder
        for path in self.paths:
            name = path.relative_to(top).as_posix()
            if not path.is_dir():
                files.append(name)
                continue
            tree, prefix = walk(path), "" if path == top else f"{name}/"
            files += [prefix + each for each in tree.files]
            folders += [prefix + each for each in tree.folders] + ([name] if prefix else [])
        return sorted(set(files)), folders

    def narrowed(self, root: Path, paths: Sequence[Path]) -> Self:
        return replace(self, root=root, paths=tuple(paths))

    def located(self, setting: str) -> Path:
        """A path from the catalog."""
        return Path(resolve_location(setting.replace("{split}", self.split), self.source.base))

    def parsed(self, path: Path, parse: Callable[[], Any], *variant: object) -> Any:
        """What `parse` makes of a file. It runs again only when the file or `variant` changes."""
        return self.access.cache.parsed(source_file(path), parse, *variant)
