"""Write the folder layout that CLIP_benchmark reads, for both `convert` and `export`.

Shards are written to a draft folder, and a split is replaced only when all of them are complete.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from shardyard_assets.export.hub_config import remove_config
from shardyard_assets.export.output_folder import draft_folder
from shardyard_assets.inputs.walking import read_text, visible
from shardyard_assets.recipes.images.sources.class_names import (
    CLASSES_FILE,
    COUNT_FILE,
    TEMPLATES_FILE,
    TYPE_FILE,
)
from shardyard_store.errors import UsageError
from shardyard_store.formats.tar.captions import one_line

_CLIP_BENCHMARK_WORKERS = 4


@dataclass(frozen=True)
class ClipMetadata:
    """The task, class names and templates, which all splits of a folder share."""

    task: str
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()

    def files(self) -> dict[str, list[str]]:
        """The lines of each metadata file. A file with no lines is not written."""
        is_typed = self.task in ("multilabel", "retrieval")
        return {
            CLASSES_FILE: [one_line(name) for name in self.classes],
            TEMPLATES_FILE: [one_line(template) for template in self.templates],
            TYPE_FILE: [self.task] if is_typed else [],
        }

    def advice(self, shards: Mapping[str, int]) -> list[str]:
        """Hints on the options and files that CLIP_benchmark needs to read these splits."""
        notes = [
            f"'{split}' has fewer shards than clip_benchmark has workers: pass it "
            f"--num_workers {number}."
            for split, number in shards.items()
            if number < _CLIP_BENCHMARK_WORKERS
        ]
        if self.task == "none":
            return ["The samples have no labels or captions, which clip_benchmark needs."]
        if self.task == "retrieval":
            return [*notes, "Pass clip_benchmark --task zeroshot_retrieval."]
        for name, lines in ((CLASSES_FILE, self.classes), (TEMPLATES_FILE, self.templates)):
            if not lines:
                notes.append(f"The dataset gives no {name}, which zero-shot classification needs.")
        return notes


class ClipFolder:
    """An output folder in which `splits` are being written. Open one with `clip_folder`."""

    def __init__(self, root: Path, splits: Collection[str], drafts: Path) -> None:
        self.root = root
        self.drafts = drafts
        """The draft folder. Callers may keep temporary files in it."""
        self._other_splits = [
            each.name
            for each in visible(root)
            if each.name not in splits and os.path.isfile(each / COUNT_FILE)
        ]
        self._shards: dict[str, list[Path]] = {split: [] for split in splits}

    def shared_classes(self) -> list[str]:
        """The class names of the folder's other splits, which are not being replaced."""
        return self._read_lines(CLASSES_FILE) if self._other_splits else []

    def shared_templates(self) -> list[str]:
        return self._read_lines(TEMPLATES_FILE) if self._other_splits else []

    def require_compatible(self, metadata: ClipMetadata) -> None:
        """Refuse metadata that would make the folder's other splits unreadable or mislabelled."""
        new, classes = metadata.files(), self.shared_classes()
        if (
            self._other_splits
            and [each.lower() for each in self._read_lines(TYPE_FILE)] != new[TYPE_FILE]
        ):
            difference = "is for another task"
        elif classes and new[CLASSES_FILE] and classes != [n.strip() for n in new[CLASSES_FILE]]:
            difference = "has other classes"
        else:
            return
        raise UsageError(
            f"{self.root / self._other_splits[0]} {difference}, but the splits of a folder must "
            "agree. Write to another folder, or remove that split."
        )

    def next_shard(self, split: str) -> Path:
        """Return the draft path for the split's next tar."""
        draft = self.drafts / f"{split}.{len(self._shards[split])}.tar"
        self._shards[split].append(draft)
        return draft

    def commit(self, metadata: ClipMetadata) -> dict[str, int]:
        """Move the drafts into place, and return each split's number of shards."""
        self.require_compatible(metadata)
        files = {
            name: self._write_draft(name, lines)
            for name, lines in metadata.files().items()
            if lines
        }
        for split in self._shards:
            (self.root / split).mkdir(exist_ok=True)
        remove_config(self.root)
        # Remove the shard counts first, so a split left half replaced by a kill cannot be read.
        old_counts = {split: self._remove_count(split) for split in self._shards}
        for name in metadata.files():
            if name in files:
                os.replace(files[name], self.root / name)
            elif not self._other_splits:
                (self.root / name).unlink(missing_ok=True)
        for split, drafts in self._shards.items():
            folder = self.root / split
            for number, draft in enumerate(drafts):
                os.replace(draft, folder / f"{number}.tar")
            _remove_extra_shards(folder, len(drafts), old_counts[split])
            os.replace(self._write_draft(COUNT_FILE, [str(len(drafts))]), folder / COUNT_FILE)
        return {split: len(drafts) for split, drafts in self._shards.items()}

    def _read_lines(self, name: str) -> list[str]:
        path = self.root / name
        return [line.strip() for line in read_text(path).splitlines()] if path.exists() else []

    def _write_draft(self, name: str, lines: Sequence[str]) -> Path:
        text = "".join(f"{line}\n" for line in lines)
        (self.drafts / name).write_bytes(text.encode(errors="backslashreplace"))
        return self.drafts / name

    def _remove_count(self, split: str) -> int:
        """Delete the split's shard count file, and return the count that it held."""
        stated = "".join(self._read_lines(f"{split}/{COUNT_FILE}"))
        (self.root / split / COUNT_FILE).unlink(missing_ok=True)
        return int(stated) if stated.isdecimal() and len(stated) < 8 else 0


@contextmanager
def clip_folder(root: Path, splits: Collection[str]) -> Iterator[ClipFolder]:
    """Open `root` for writing `splits`. It is left as it was unless the block calls `commit`."""
    with draft_folder(root, splits) as drafts:
        yield ClipFolder(root, splits, drafts)


def _remove_extra_shards(folder: Path, new_count: int, old_count: int) -> None:
    """Delete the shards that earlier runs wrote beyond `new_count`.

    Shards are numbered without gaps, so a stray `2024.tar` is the user's own file, and is kept.
    """
    end = next(n for n in count(max(new_count, old_count)) if not (folder / f"{n}.tar").is_file())
    for number in reversed(range(new_count, end)):  # from the end, so that a kill leaves no gap
        (folder / f"{number}.tar").unlink(missing_ok=True)
