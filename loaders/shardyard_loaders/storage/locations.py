"""Looking around for data in place, on a disk or in a bucket. A web server cannot be asked."""

import glob
import os
import re
from urllib.parse import unquote

from shardyard_store.errors import SourceError, UsageError
from shardyard_store.io.braces import BRACES, expand_braces
from shardyard_store.io.opening import open_folder
from shardyard_store.io.secrets import without_secrets

_MOST_SUBFOLDERS = 64
"""In a bucket, it takes a request to tell each from a file."""


def is_url(place: str) -> bool:
    return "://" in place


def is_web(place: str) -> bool:
    return place.lower().startswith(("http://", "https://"))


def absolute(given: str) -> str:
    if given.lower().startswith("file://"):
        given = unquote(given[len("file://") :].removeprefix("localhost"))
    if not is_url(given):
        return os.path.abspath(os.path.expanduser(given))
    # This refuses a web address that cannot be parsed, and a bucket's that holds a secret.
    folder = open_folder(BRACES.sub("0", given) if is_web(given) else given)
    return given if is_web(given) else folder.location


def is_file(place: str) -> bool:
    if not is_url(place):
        return os.path.isfile(place)
    if _is_pattern(place) or place.count("/") < 3:
        return False
    # A tar's absence shows when it is opened, and those of a range are opened many at once.
    folder, _, name = place.rpartition("/")
    return name.lower().endswith(".tar") or open_folder(folder).size(name) is not None


def is_folder(place: str) -> bool:
    if not is_url(place):
        return os.path.isdir(place)
    if is_web(place) or _is_pattern(place) or place.lower().endswith(".tar"):
        return False
    return bool(names_in(place))


def names_in(folder: str) -> list[str]:
    try:
        names = open_folder(folder).names("") if is_url(folder) else os.listdir(folder)
    except OSError as error:
        raise SourceError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(name for name in names if not name.startswith("."))


def subfolders(folder: str) -> list[str]:
    names = names_in(folder)
    if is_url(folder):
        names = [name for name in names if "." not in name][:_MOST_SUBFOLDERS]
    return [each for name in names if is_folder(each := os.path.join(folder, name))]


def matches(pattern: str) -> list[str]:
    if not is_url(pattern):
        return glob.glob(pattern, recursive=True)
    root = re.split(r"[*\[]", pattern)[0].rpartition("/")[0]
    above, _, top = root.rpartition("/") if root.count("/") > 2 else (root, "", "")
    urls = [f"{above}/{each.name}" for each in open_folder(above).walk(top)]
    from fsspec.utils import glob_translate  # it comes with every object store's client

    wanted = re.compile(glob_translate(pattern))
    return [url for url in urls if wanted.match(url) and "/." not in url.removeprefix(root)]


def web_files(url: str) -> list[str]:
    path = url.partition("?")[0]
    if "*" in path or path.endswith("/") or path.count("/") < 3:
        raise UsageError(
            f"A web server cannot list its files, as {without_secrets(url)} asks. Name a tar, "
            "a range such as train-{000..127}.tar, or a list of URLs."
        )
    return expand_braces(url)


def _is_pattern(place: str) -> bool:
    return glob.has_magic(place) or bool(BRACES.search(place))
