"""Images that are not sorted into classes, perhaps each with its captions in a `.txt` beside it."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Input, Listing, SourceFile
from shardyard_assets.inputs.source_cache import require_unchanged
from shardyard_assets.inputs.walking import file_input, is_image, keys_for, portable, source_file
from shardyard_assets.recipes.boundaries import stable_runs
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SampleError
from shardyard_store.formats.tar.writer import safe_key
from shardyard_store.hashing import hash_json
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.io.text import decode_text

_NO_CAPTION = re.compile(r"(readme|licen[cs]e|notes?|sources|classes|classnames)\b.*", re.I)
_CAPTIONS_A_CACHE_FILE = 4096


def list_samples(request: SourceRequest) -> Listing:
    root = request.folder
    files, _ = request.contents
    names = [name for name in files if is_image(name)]
    beside = {} if request.options.task == "none" else caption_files(request)
    captions = _read_all(request, sorted(set(beside.values())))
    inputs = []
    for key, name in zip(keys_for(names), names, strict=True):
        fields, problem = captions[beside[name]] if name in beside else ({}, "")
        sample = file_input(key, root, name, fields)
        inputs.append(sample._replace(problem=sample.problem or problem))
    passed_over = []
    for name in (portable(name) for name in files if not is_image(name) and name not in captions):
        is_text = name.lower().endswith(".txt")
        if beside and is_text and not _NO_CAPTION.fullmatch(name.rpartition("/")[2]):
            inputs.append(Input(safe_key(name), name, problem="no image belongs to this caption"))
        else:
            passed_over.append(name)
    return Listing(inputs, passed_over)


def caption_files(request: SourceRequest) -> dict[str, str]:
    """By image: `a.txt` or `a.jpg.txt` for `a.jpg`."""
    files, _ = request.contents
    texts = {portable(name[:-4]): name for name in files if name[-4:].lower() == ".txt"}
    images = filter(is_image, files if texts else ())
    found = {name: texts.get(portable(name)) or texts.get(_stem(name)) for name in images}
    return {name: text for name, text in found.items() if text}


def captions_in(data: bytes) -> list[str]:
    """Each line of a caption file is a caption."""
    try:
        lines: Iterable[str] = re.split(r"[\r\n]+", decode_text(data).removesuffix("\x1a"))
    except ValueError as error:
        raise SampleError(f"its caption cannot be read: {error}") from error
    return list(filter(None, map(str.strip, lines)))


def _stem(name: str) -> str:
    return portable(name[: name.rfind(".")])


def _read_all(request: SourceRequest, names: list[str]) -> dict[str, Any]:
    """Each file's fields and problem. Neighbours share a cache file, as there may be millions."""
    cache, root = request.access.cache, request.folder
    files = [source_file(root / name) for name in names]
    cache.hash_all(files)
    found = []
    for run in stable_runs(list(map(portable, names)), [0] * len(names), _CAPTIONS_A_CACHE_FILE, 1):
        content = hash_json(list(map(cache.known, files[run])))
        found += cache.parsed(files[run][0], partial(_read, files[run]), "captions", 1, content)
    return dict(zip(names, found, strict=True))


def _read(files: list[SourceFile]) -> list[tuple[dict[str, Any], str]]:
    found: list[tuple[dict[str, Any], str]] = []
    for file in files:
        try:
            found.append(({"captions": captions_in(Path(file.path).read_bytes())}, ""))
        except SampleError as error:
            found.append(({}, str(error)))
        except OSError as error:
            raise unreadable_error(file.path, error) from error
        require_unchanged(file)
    return found
