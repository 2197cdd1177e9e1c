"""Telling from their names whether folders are splits, shards, wrappers or annotations."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from shardyard_assets.inputs.split_names import canonical_split

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\x00-\x7f]+")
_FILLER = "sets?|data|datasets?|images?|imgs?|photos?|pics|pictures|files|folders?|dir|splits?"
_JOINED = re.compile(rf"(train|training|test|testing|val|valid|validation)({_FILLER})")
_IS_FILLER = re.compile(rf"{_FILLER}|[0-9]+|jpe?g|png|v").fullmatch
_MORE_SPLITS = {"evaluation": "test", "holdout": "test", "trainval": "train", "validate": "val"}
_SHARD = re.compile(
    r"(.*[-_ ])?(part|shard|batch|chunk|bucket|archive|folder|dir|images?|imgs?|data)[-_ .]?\d+"
    r"([-_]of[-_]\d+)?",
    re.IGNORECASE,
)
_SERIAL = re.compile(r"0\d{2,}|\d{4,}|\d{4}([-_.]\d\d){1,2}|\d{3}(?=.*[A-Z])[A-Z0-9_]{5}")
"""Padded numbers, years, dates and a camera's `100CANON`."""
_IMAGES = re.compile(r"(jpe?g|png|raw|all)?[-_ ]?(images?|imgs?|photos?|pics|pictures)", re.I)
_NO_CLASS = re.compile(r"unknown|unlabell?ed|none|all|raw|source", re.IGNORECASE)
_ANNOTATIONS = re.compile(
    r"(annot|segment|ground.?truth|thumbnail|meta|imagesets).*"
    r"|labels?|masks?|captions?|texts?|splits?|lists?|csvs?|gt|depth|reg",
    re.IGNORECASE,
)


class SplitName(NamedTuple):
    """A name taken apart: `seg_test` has the word `test`, and `seg` is the rest."""

    word: str
    rest: tuple[str, ...]

    @property
    def kind(self) -> str:
        """`train`, `val` or `test`."""
        return canonical_split(self.word) or _MORE_SPLITS[self.word]


def split_name(name: str) -> SplitName | None:
    """Take apart a name that holds exactly one word for a split, in any case and spelling."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(re.sub("(?i)train[-_ ]val", "trainval", name))):
        words += joined.groups() if (joined := _JOINED.fullmatch(word)) else [word]
    found = [word for word in words if canonical_split(word) or word in _MORE_SPLITS]
    if len(found) != 1:
        return None
    return SplitName(found[0], tuple(w for w in words if w != found[0] and not _IS_FILLER(w)))


def split_kind(name: str) -> str | None:
    """`train`, `val` or `test`, if the name holds one word for a split."""
    return found.kind if (found := split_name(name)) else None


def splits_among(names: Iterable[str]) -> dict[str, SplitName]:
    """The names that are those of splits: `train_images` alone, `seg_train` beside `seg_test`.

    `train_station` and `test_tube` are not, since no other split shares their other word.
    """
    parsed = {name: found for name in names if (found := split_name(name))}
    kinds = Counter(rest for rest, _ in {(each.rest, each.kind) for each in parsed.values()})
    return {name: each for name, each in parsed.items() if not each.rest or kinds[each.rest] > 1}


def split_folders(names: Iterable[str]) -> dict[str, str]:
    """Map the folders of splits to the splits' names: `training_set` to `train`.

    Folders that would get the same name, such as `trainA` and `trainB`, keep their own.
    """
    short = {name: short_name(each.word) for name, each in splits_among(names).items()}
    counts = Counter(short.values())
    return {name: split if counts[split] == 1 else name for name, split in short.items()}


def short_name(split: str) -> str:
    return {"training": "train", "testing": "test"}.get(split.lower(), split)


def are_shards(files: Mapping[str, Sequence[str]]) -> bool:
    """Whether folders only divide the files by number. `files` has each folder's file names.

    Numbers alone do not say so: the classes of digits and traffic signs are numbered too.
    """
    if all(map(is_shard, files)):
        return True
    if len(names := sorted(files)) < 2:
        return False

    def stems(name: str) -> Iterator[str]:
        return (each.partition(".")[0] for each in files[name])

    if all(  # named by the start of their files' numbers or hashes, as img2dataset and caches do
        re.fullmatch("[0-9a-f]{2,}", name) and re.fullmatch(f"{name}[0-9a-f]{{3,}}", stem)
        for name in names
        for stem in stems(name)
    ):
        return True
    if not all(x.isdecimal() and len(x) > 3 for name in names for x in chain([name], stems(name))):
        return False
    # Named by their first file's number, as in FFHQ.
    ranges = pairwise([*map(int, names), float("inf")])
    return all(
        low <= int(stem) < high
        for (low, high), name in zip(ranges, names, strict=True)
        for stem in stems(name)
    )


def is_shard(name: str) -> bool:
    """Whether a name is like `part-0001` or `images_002`."""
    return bool(_SHARD.fullmatch(name))


def is_serial(name: str) -> bool:
    """Whether a name is a padded number or a date, which may be a class's or a shard's."""
    return bool(_SERIAL.fullmatch(name))


def holds_images(name: str) -> bool:
    """Whether a name only says that the folder holds images, as `Images` and `JPEGImages` do."""
    return bool(_IMAGES.fullmatch(name))


def holds_annotations(name: str) -> bool:
    return bool(_ANNOTATIONS.fullmatch(name))


def is_generic(name: str) -> bool:
    """Whether a name says nothing about what the images show, so that it is no class."""
    words = [word.lower() for word in _WORD.findall(name)]
    is_filler = all(map(_IS_FILLER, words)) and not all(map(str.isdecimal, words))
    return (
        is_filler or holds_images(name) or bool(_NO_CLASS.fullmatch(name) or splits_among([name]))
    )
