"""Write into a user's output folder safely: through a hidden draft folder, never into a source."""

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardyard_store.errors import StoreError, UsageError
from shardyard_store.io.processes import has_ended, this_process

_DRAFT_PREFIX = ".shardyard-draft."
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def draft_folder(root: Path, splits: Collection[str]) -> Iterator[Path]:
    """Yield a temporary folder inside `root`, in which to prepare the files of `splits`.

    Unless the caller moves files out of it, `root` is left as it was. Draft folders of killed
    processes are removed.
    """
    for split in splits:
        if not split or split.startswith(".") or "/" in split:
            raise UsageError(f"The split '{split}' cannot be a folder's name. Choose another.")
    drafts = root / f"{_DRAFT_PREFIX}{this_process()}.{uuid.uuid4().hex[:12]}"
    is_new = not os.path.lexists(root)
    try:
        drafts.mkdir(parents=True)
        for leftover in root.glob(f"{_DRAFT_PREFIX}*"):
            if has_ended(leftover.name.removeprefix(_DRAFT_PREFIX).rpartition(".")[0]):
                shutil.rmtree(leftover, ignore_errors=True)
        yield drafts
    except OSError as error:
        path = error.filename2 or error.filename
        if not (_overlaps(Path(path), root) if path else error.errno in _DISK_FULL):
            raise  # the error is not about the output folder
        raise StoreError(
            f"Cannot write to {root}: {error.strerror}. Free some space, fix the permissions, or "
            "choose another folder."
        ) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                root.rmdir()


def require_outside(root: Path, source: str) -> None:
    """Refuse an output folder inside the source, where it could also be read as another class."""
    if os.path.isdir(source) and root.resolve().is_relative_to(Path(source).resolve()):
        raise UsageError(
            f"{root} is within the source {source}, which is never written to. "
            "Choose a folder outside it."
        )


def _overlaps(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) or root.is_relative_to(path)
