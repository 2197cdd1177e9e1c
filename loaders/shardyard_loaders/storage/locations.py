"""Finding files to read in place, on a disk or in a bucket. A web server cannot be listed."""

import glob
import os
import re
from urllib.parse import unquote

from shardyard_store.errors import SourceError, UsageError
from shardyard_store.io.braces import BRACES, expand_braces, is_pattern
from shardyard_store.io.opening import is_web, open_folder
from shardyard_store.io.secrets import without_secrets

_MAX_REMOTE_SUBFOLDERS = 64
"""The most names that are tried as subfolders in a bucket, where each costs a request."""


def is_url(location: str) -> bool:
    return "://" in location


def absolute(given: str) -> str:
    """Return an absolute path, or a validated URL."""
    if given.lower().startswith("file://"):
        given = unquote(given[len("file://") :].removeprefix("localhost"))
    if not is_url(given):
        return os.path.abspath(os.path.expanduser(given))
    # Opening refuses a malformed web address, and a bucket's URL that holds credentials.
    folder = open_folder(BRACES.sub("0", given) if is_web(given) else given)
    return given if is_web(given) else folder.location


def is_file(location: str) -> bool:
    if not is_url(location):
        return os.path.isfile(location)
    if is_pattern(location) or location.count("/") < 3:
        return False
    # A tar is assumed to exist: a missing one is noticed when the tars are opened, in parallel.
    folder, _, name = location.rpartition("/")
    return name.lower().endswith(".tar") or open_folder(folder).size(name) is not None


def is_folder(location: str) -> bool:
    if not is_url(location):
        return os.path.isdir(location)
    if is_web(location) or is_pattern(location) or location.lower().endswith(".tar"):
        return False
    return bool(names_in(location))


def names_in(folder: str) -> list[str]:
    """List a folder's names in sorted order, without hidden ones."""
    try:
        names = open_folder(folder).names("") if is_url(folder) else os.listdir(folder)
    except OSError as error:
        raise SourceError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(name for name in names if not name.startswith("."))


def subfolders(folder: str) -> list[str]:
    names = names_in(folder)
    if is_url(folder):
        names = [name for name in names if "." not in name][:_MAX_REMOTE_SUBFOLDERS]
    return [each for name in names if is_folder(each := os.path.join(folder, name))]


def matches(pattern: str) -> list[str]:
    """Return the paths or URLs that match a glob pattern."""
    if not is_url(pattern):
        return glob.glob(pattern, recursive=True)
    root = re.split(r"[*\[]", pattern)[0].rpartition("/")[0]
    above, _, top = root.rpartition("/") if root.count("/") > 2 else (root, "", "")
    urls = [f"{above}/{each.name}" for each in open_folder(above).walk(top)]
    from fsspec.utils import glob_translate  # every object store's client depends on fsspec

    wanted = re.compile(glob_translate(pattern))
    return [url for url in urls if wanted.match(url) and "/." not in url.removeprefix(root)]


def web_files(url: str) -> list[str]:
    """Expand the brace ranges in a web address. Globs and folders are refused."""
    path = url.partition("?")[0]
    if "*" in path or path.endswith("/") or path.count("/") < 3:
        raise UsageError(
            f"A web server cannot list its files, as {without_secrets(url)} asks. Name a tar, "
            "a range such as train-{000..127}.tar, or a list of URLs."
        )
    return expand_braces(url)
