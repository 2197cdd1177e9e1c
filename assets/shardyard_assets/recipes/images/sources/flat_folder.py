"""Sources of images without class folders, each optionally with a `.txt` of captions beside it."""

import re

from shardyard_assets.inputs.listing import Input, Listing
from shardyard_assets.inputs.walking import (
    file_input,
    is_image,
    keys_for,
    normalize_name,
    source_file,
)
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.formats.tar.writer import safe_key

_NOT_A_CAPTION = re.compile(r"(readme|licen[cs]e|notes?|sources|classes|classnames)\b.*", re.I)


def list_samples(request: SourceRequest) -> Listing:
    root = request.folder
    files, _ = request.contents
    names = [name for name in files if is_image(name)]
    caption_of = {} if request.options.task == "none" else caption_files(request)
    texts = {name: source_file(root / name) for name in caption_of.values()}
    captions = request.text.parsed_many(texts, captions_in, "captions", 1)
    inputs = []
    for key, name in zip(keys_for(names), names, strict=True):
        fields, problem = {}, ""
        if name in caption_of:
            if (parsed := captions[caption_of[name]]).error:
                problem = undecodable_caption(parsed.error)
            else:
                fields = {"captions": parsed.value}
        sample = file_input(key, root, name, fields)
        inputs.append(sample._replace(problem=sample.problem or problem))
    passed_over = []
    for name in (
        normalize_name(name) for name in files if not is_image(name) and name not in captions
    ):
        is_text = name.lower().endswith(".txt")
        if caption_of and is_text and not _NOT_A_CAPTION.fullmatch(name.rpartition("/")[2]):
            inputs.append(Input(safe_key(name), name, problem="no image belongs to this caption"))
        else:
            passed_over.append(name)
    return Listing(inputs, passed_over)


def caption_files(request: SourceRequest) -> dict[str, str]:
    """Map each image to its caption file: `a.jpg` to `a.jpg.txt` or `a.txt`."""
    files, _ = request.contents
    texts = {normalize_name(name[:-4]): name for name in files if name[-4:].lower() == ".txt"}
    images = filter(is_image, files if texts else ())
    found = {name: texts.get(normalize_name(name)) or texts.get(_stem(name)) for name in images}
    return {name: text for name, text in found.items() if text}


def captions_in(text: str) -> list[str]:
    """Split a caption file into its captions, one for each line that is not blank."""
    return list(filter(None, map(str.strip, re.split(r"[\r\n]+", text.removesuffix("\x1a")))))


def undecodable_caption(cause: object) -> str:
    """The reason for rejecting a sample whose text cannot be decoded."""
    return f"its caption cannot be read: {cause}"


def _stem(name: str) -> str:
    return normalize_name(name[: name.rfind(".")])
