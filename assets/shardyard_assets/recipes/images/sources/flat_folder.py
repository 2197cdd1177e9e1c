"""Sources of images without class folders, each optionally with a file of captions beside it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import (
    file_input,
    is_image,
    keys_for,
    normalize_name,
    source_file,
)
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources.class_folders import files_by_folder
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.recipes.images.sources.sidecars import files_beside, spellings, stem_of
from shardyard_assets.recipes.images.sources.tar_captions import whole_texts, with_whole_caption
from shardyard_assets.recipes.source_text import ParsedFile
from shardyard_assets.spilling.containers import SpillDict, SpillList
from shardyard_store.formats.tar.writer import safe_key

_SUFFIXES = (".txt", ".caption")
_BOX = re.compile(r"\d+( +-?\d*\.?\d+(e-\d+)?){4,}")
"""A line of YOLO's labels: a class number, then a box or a polygon."""
_NOT_A_CAPTION = re.compile(r"(readme|licen[cs]e|notes?|sources|classes|classnames)\b.*", re.I)


def list_samples(request: SourceRequest) -> Listing:
    root = request.folder
    files, _ = request.contents
    names = request.images
    beside = () if request.options.task == "none" else caption_files(request)
    texts = SpillDict((name, source_file(root / name)) for name in beside if name)
    captions = request.text.parsed_many(texts, captions_in, "captions", 1)
    whole = whole_texts(((n, texts[n]) for n in texts if len(captions[n].value or ()) > 1), request)
    inputs: SpillList[Input] = SpillList()
    for key, name, text in zip_longest(keys_for(names), names, beside, fillvalue=""):
        fields, problem = {}, ""
        if text:
            if (parsed := captions[text]).error:
                problem = undecodable_caption(parsed.error)
            else:
                fields = {"captions": parsed.value}
            if text in whole:
                fields = with_whole_caption(fields, whole[text])
        sample = file_input(key, root, name, fields)
        inputs.append(sample._replace(problem=sample.problem or problem) if problem else sample)
    passed_over: SpillList[str] = SpillList()
    suffixes = tuple({name[name.rfind(".") :].lower() for name in texts})
    stems = SpillDict(
        (x, None) for n in (names if {*suffixes} - {".txt"} else ()) for x in spellings(n)
    )
    for name in (normalize_name(x) for x in files if not is_image(x) and x not in captions):
        is_orphan = name.lower().endswith(suffixes) and not (
            stem_of(name) in stems and not name.lower().endswith(".txt")
        )
        if is_orphan and not _NOT_A_CAPTION.fullmatch(name.rpartition("/")[2]):
            inputs.append(Input(safe_key(name), name, problem="no image belongs to this caption"))
        else:
            passed_over.append(name)
    return Listing(inputs, passed_over, warnings=list(_doubts(request, names, captions)))


def caption_files(request: SourceRequest) -> Sequence[str]:
    """Each image's caption file, as by `files_beside`: `a.jpg.txt`, `a.txt` or `a.caption`.

    `caption_column` names another suffix, or chooses between the two.
    """
    named = request.options.caption_column
    if named and any(found := files_beside(request, f".{named.lower().removeprefix('.')}")):
        return found
    each_kind = (files_beside(request, suffix) for suffix in _SUFFIXES)
    return SpillList(first or second for first, second in zip_longest(*each_kind, fillvalue=""))


def is_captioned(request: SourceRequest) -> bool:
    """Whether most images have a caption file, in which case their folders are no classes."""
    return 2 * sum(map(bool, caption_files(request))) > len(request.images)


def captions_in(text: str) -> list[str]:
    """Split a caption file into its captions, one for each line that is not blank."""
    return list(filter(None, map(str.strip, re.split(r"[\r\n]+", text.removesuffix("\x1a")))))


def undecodable_caption(cause: object) -> str:
    """The reason for rejecting a sample whose text cannot be decoded."""
    return f"its caption cannot be read: {cause}"


def _doubts(
    request: SourceRequest, names: Sequence[str], captions: Mapping[str, ParsedFile]
) -> Iterator[str]:
    """Warn of what a folder that is read with no `task` may have been meant to be."""
    if request.options.task:
        return
    boxes = SpillList(
        n for n, x in captions.items() if x.value and all(map(_BOX.fullmatch, x.value))
    )
    if 2 * len(boxes) > len(captions):
        yield (
            f"The captions in {request.folder}, such as {boxes[0]}, are only numbers, like YOLO's "
            "boxes. Set `task` in the dataset's `params`: none, or retrieval to confirm them."
        )
    for folder, below in ({} if captions else files_by_folder(names)).items():
        if inner := files_by_folder(below):
            yield (
                f"The folders in {request.folder / folder} ({some_of(inner)}) are not read as "
                "classes. If they are classes, name that folder as the `source`. If not, set "
                "`task: none` in the dataset's `params`."
            )
