"""Writing the folder that CLIP_benchmark reads, for `convert` and `export` alike.

Shards are drafted out of sight, and a split is replaced only once all of them are whole.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from shardyard_assets.inputs.walking import read_text, visible
from shardyard_assets.recipes.images.sources.class_names import (
    CLASSES_FILE,
    COUNT_FILE,
    TEMPLATES_FILE,
    TYPE_FILE,
)
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.tar.captions import one_line
from shardyard_store.io.processes import has_ended, this_process

_DRAFTS = ".shardyard-draft."
_CONSUMERS_WORKERS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class ClipMetadata:
    """What all splits of a layout share."""

    task: str
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()

    def files(self) -> dict[str, list[str]]:
        is_typed = self.task in ("multilabel", "retrieval")
        return {
            CLASSES_FILE: [one_line(name) for name in self.classes],
            TEMPLATES_FILE: [one_line(template) for template in self.templates],
            TYPE_FILE: [self.task] if is_typed else [],
        }

    def advice(self, shards: Mapping[str, int]) -> list[str]:
        """What CLIP_benchmark needs beyond its defaults, to read these splits."""
        notes = [
            f"'{split}' has fewer shards than clip_benchmark has workers: pass it "
            f"--num_workers {number}."
            for split, number in shards.items()
            if number < _CONSUMERS_WORKERS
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
    """The folder `root`, in which `splits` are about to be written. Use `drafting` to get one."""

    def __init__(self, root: Path, splits: Collection[str], drafts: Path) -> None:
        self.root = root
        self.drafts = drafts
        """For whatever else must not outlast the work."""
        self._others = [
            each.name
            for each in visible(root)
            if each.name not in splits and os.path.isfile(each / COUNT_FILE)
        ]
        self._shards: dict[str, list[Path]] = {split: [] for split in splits}

    def shared_classes(self) -> list[str]:
        """The class names that the splits which stay are labelled by."""
        return self._lines(CLASSES_FILE) if self._others else []

    def shared_templates(self) -> list[str]:
        return self._lines(TEMPLATES_FILE) if self._others else []

    def require_fit(self, description: ClipMetadata) -> None:
        """Refuse what would make the splits that stay unreadable, or mislabel them."""
        new, classes = description.files(), self.shared_classes()
        if self._others and [each.lower() for each in self._lines(TYPE_FILE)] != new[TYPE_FILE]:
            difference = "is for another task"
        elif classes and new[CLASSES_FILE] and classes != [n.strip() for n in new[CLASSES_FILE]]:
            difference = "has other classes"
        else:
            return
        raise UsageError(
            f"{self.root / self._others[0]} {difference}, and the splits of a folder share that. "
            "Write to another folder, or remove that split."
        )

    def next_shard(self, split: str) -> Path:
        """Where to write the split's next tar."""
        draft = self.drafts / f"{split}.{len(self._shards[split])}.tar"
        self._shards[split].append(draft)
        return draft

    def commit(self, description: ClipMetadata) -> dict[str, int]:
        """Put the drafts in place, and return each split's number of shards."""
        self.require_fit(description)
        files = {
            name: self._draft(name, lines) for name, lines in description.files().items() if lines
        }
        for split in self._shards:
            (self.root / split).mkdir(exist_ok=True)
        # Without its count, a split that a kill leaves half replaced cannot be read as whole.
        earlier = {split: self._withdraw(split) for split in self._shards}
        for name in description.files():
            if name in files:
                os.replace(files[name], self.root / name)
            elif not self._others:
                (self.root / name).unlink(missing_ok=True)
        for split, drafts in self._shards.items():
            folder = self.root / split
            for number, draft in enumerate(drafts):
                os.replace(draft, folder / f"{number}.tar")
            _remove_surplus(folder, len(drafts), earlier[split])
            os.replace(self._draft(COUNT_FILE, [str(len(drafts))]), folder / COUNT_FILE)
        return {split: len(drafts) for split, drafts in self._shards.items()}

    def _lines(self, name: str) -> list[str]:
        path = self.root / name
        return [line.strip() for line in read_text(path).splitlines()] if path.exists() else []

    def _draft(self, name: str, lines: Sequence[str]) -> Path:
        text = "".join(f"{line}\n" for line in lines)
        (self.drafts / name).write_bytes(text.encode(errors="backslashreplace"))
        return self.drafts / name

    def _withdraw(self, split: str) -> int:
        """Remove the split's count, and return it."""
        stated = "".join(self._lines(f"{split}/{COUNT_FILE}"))
        (self.root / split / COUNT_FILE).unlink(missing_ok=True)
        return int(stated) if stated.isdecimal() and len(stated) < 8 else 0


@contextmanager
def drafting(root: Path, splits: Collection[str]) -> Iterator[ClipFolder]:
    """Unless `commit` is called inside the block, `root` is left as it was."""
    for split in splits:
        if not split or split.startswith(".") or "/" in split:
            raise UsageError(f"The split '{split}' cannot be a folder's name. Choose another.")
    drafts = root / f"{_DRAFTS}{this_process()}.{uuid.uuid4().hex[:12]}"
    is_new = not os.path.lexists(root)
    try:
        drafts.mkdir(parents=True)
        for left in root.glob(f"{_DRAFTS}*"):
            if has_ended(left.name.removeprefix(_DRAFTS).rpartition(".")[0]):
                shutil.rmtree(left, ignore_errors=True)
        yield ClipFolder(root, splits, drafts)
    except OSError as error:
        named = error.filename2 or error.filename
        if not (_touches(Path(named), root) if named else error.errno in _NO_ROOM):
            raise  # it comes from the caller's own work
        raise StoreError(
            f"Cannot write to {root}: {error.strerror}. Free some space or get access to it, or "
            "name another folder."
        ) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                root.rmdir()


def require_outside(root: Path, source: str) -> None:
    """Among class folders, the output would also be taken for one more class."""
    if os.path.isdir(source) and root.resolve().is_relative_to(Path(source).resolve()):
        raise UsageError(
            f"{root} lies within the source {source}, which is never written to. "
            "Name a folder outside it."
        )


def _touches(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) or root.is_relative_to(path)


def _remove_surplus(folder: Path, kept: int, earlier: int) -> None:
    """Earlier runs' shards are numbered on without a gap. A `2024.tar` is somebody else's."""
    end = next(n for n in count(max(kept, earlier)) if not (folder / f"{n}.tar").is_file())
    for number in reversed(range(kept, end)):  # from the end, so that a kill leaves no gap
        (folder / f"{number}.tar").unlink(missing_ok=True)
