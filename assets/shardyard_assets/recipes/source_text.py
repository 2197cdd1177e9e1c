"""Reading a source's text with the dataset's `encoding`, and tracking text that is not Unicode."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from shardyard_assets.inputs.listing import Listing, SourceFile
from shardyard_assets.inputs.source_cache import SourceCache, require_unchanged
from shardyard_assets.inputs.walking import normalize_name, read_bytes, source_file
from shardyard_assets.recipes.boundaries import stable_runs
from shardyard_assets.spilling.containers import SpillDict, spill_sorted
from shardyard_store.errors import SourceError
from shardyard_store.hashing import hash_json
from shardyard_store.io.text import decode

ASSUMED_ENCODINGS = "assumed_encodings"
"""The fact by which a listing reports `SourceText.assumed`. Planning turns it into a warning."""

_FILES_PER_CACHE_ENTRY = 4096
SET_ENCODING = "set `encoding` in the dataset's `params`"


def _codec_name(name: str) -> str:
    try:
        "a".encode(name)  # unlike `codecs.lookup`, this refuses codecs such as base64
    except (LookupError, ValueError):
        raise ValueError("it should name a text encoding, such as cp1250 or shift_jis") from None
    name = codecs.lookup(name).name
    if name.startswith(("iso2022", "hz", "utf-7")):
        raise ValueError(f"text in {name} cannot be told from ASCII; save it as UTF-8")
    return name


Encoding = Annotated[str, AfterValidator(_codec_name)]
"""The `encoding` parameter, normalised so that two spellings of a codec compare equal."""


class ParsedFile(NamedTuple):
    value: Any
    """What the parser returned, or None if the file could not be decoded."""
    error: str
    """Why the file could not be decoded."""
    legacy_encoding: str | None


class SourceText:
    """Decodes and parses the text files of one split, through the source cache."""

    def __init__(self, cache: SourceCache, encoding: str | None) -> None:
        self.encoding = encoding
        self.assumed: dict[str, str] = {}
        """By file, the encoding assumed for text that is not Unicode; '' if none could be."""
        self._cache = cache

    def note(self, where: str, assumed: str) -> None:
        """Record text that is not Unicode, unless the user has named its encoding."""
        if not self.encoding:
            self.assumed.setdefault(where, assumed)

    def report(self, listing: Listing) -> Listing:
        """Add the files that were not Unicode to the listing's facts."""
        assumed = {**listing.facts.get(ASSUMED_ENCODINGS, {}), **self.assumed}
        return replace(listing, facts={**listing.facts, ASSUMED_ENCODINGS: assumed})

    def parsed(
        self, path: Path, parse: Callable[[str], Any], *variant: object, warn: bool = True
    ) -> Any:
        """The result of `parse` on the file's text, cached as by `SourceCache.parsed`.

        Pass `warn=False` for a file that may turn out to be no part of the dataset.
        """

        def read() -> tuple[Any, str | None]:
            text, legacy_encoding = self._decoded(path)
            return parse(text), legacy_encoding

        value, legacy_encoding = self._cache.parsed(
            source_file(path), read, "text", self.encoding, *variant
        )
        if legacy_encoding and warn:
            self.note(str(path), legacy_encoding)
        return value

    def parsed_rows(
        self, path: Path, parse: Callable[[str], Iterable[Any]], *variant: object, warn: bool = True
    ) -> Sequence[Any]:
        """Like `parsed`, for a parser that yields any number of rows."""

        def read() -> Iterable[Any]:
            text, legacy_encoding = self._decoded(path)
            return chain([legacy_encoding], parse(text))

        rows = self._cache.parsed_rows(source_file(path), read, "text", self.encoding, *variant)
        if rows[0] and warn:
            self.note(str(path), rows[0])
        return rows[1:]

    def parsed_many(
        self, files: Mapping[str, SourceFile], parse: Callable[[str], Any], *variant: object
    ) -> Mapping[str, ParsedFile]:
        """Parse many small files, given by their relative names. A bad file raises no error.

        There may be millions, so files with neighbouring names share one cache entry.
        """
        cache, named = self._cache, spill_sorted(files.items())
        cache.hash_all(file for _, file in named)
        results: SpillDict[ParsedFile] = SpillDict()
        keys = (normalize_name(name) for name, _ in named)
        for run in stable_runs(keys, repeat(0, len(named)), _FILES_PER_CACHE_ENTRY, 1):
            names, batch = zip(*named[run], strict=True)
            content = hash_json(cache.all_known(batch))
            read = partial(self._read_batch, batch, parse)
            rows = cache.parsed(batch[0], read, "texts", self.encoding, content, *variant)
            parsed = list(map(ParsedFile._make, rows))
            results.update(zip(names, parsed, strict=True))
            for file, result in zip(batch, parsed, strict=True):
                if result.error or result.legacy_encoding:
                    self.note(file.path, result.legacy_encoding or "")
        return results

    def _decoded(self, path: Path) -> tuple[str, str | None]:
        data = read_bytes(path)
        try:
            return decode(data, self.encoding)
        except ValueError as error:
            raise SourceError(f"Cannot read {path}: {error}, or {SET_ENCODING}.") from error

    def _read_batch(
        self, files: Sequence[SourceFile], parse: Callable[[str], Any]
    ) -> list[ParsedFile]:
        results = []
        for file in files:
            try:
                text, legacy_encoding = decode(read_bytes(Path(file.path)), self.encoding)
            except ValueError as error:
                results.append(ParsedFile(None, str(error), None))
            else:
                results.append(ParsedFile(parse(text), "", legacy_encoding))
            require_unchanged(file)
        return results


def encoding_warnings(assumed: Mapping[str, str], fix: str = SET_ENCODING) -> list[str]:
    """One warning for all of a build's text that is not Unicode, or none if there is none."""
    if not assumed:
        return []
    # Text that was published matters more than text that was rejected, so it is named first.
    where = max(assumed, key=lambda each: bool(assumed[each]))
    others = len(assumed) - 1
    outcome = f"was read as {assumed[where]}" if assumed[where] else "could not be decoded"
    more = f" {others:,} more {'file is' if others == 1 else 'files are'} not Unicode either."
    return [
        f"{normalize_name(where)} is not Unicode, and {outcome}.{more if others else ''} "
        f"To name the right encoding, {fix}."
    ]
