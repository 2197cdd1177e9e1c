"""Files of class names and of templates, with one entry per line as in CLIP_benchmark."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import Formatter

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.inputs.split_names import canonical_split
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources.labels import fields_of, labels_of
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SourceError

CLASSES_FILE = "classnames.txt"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
TYPE_FILE = "dataset_type.txt"
COUNT_FILE = "nshards.txt"


def split_lines(text: str) -> list[str]:
    """Split at CR and LF only. Unlike `str.splitlines`, keep Unicode's other separators."""
    return re.split(r"\r*\n|\r", text.removesuffix("\x1a"))


def read_class_names(path: Path, text: SourceText) -> list[str]:
    names: list[str] = text.parsed(path, partial(_class_names, path), "classes", 1)
    return names


def read_templates(path: Path, text: SourceText) -> list[str]:
    found: list[str] = text.parsed(path, partial(_templates, path), "templates", 1)
    return found


def template_problem(template: str) -> str:
    """Why CLIP_benchmark could not fill the template with `str.format`, or '' if it could."""
    try:
        names = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
    except ValueError:
        names = set()
    if names == {"c"}:
        return ""
    return f"the template {template!r} should hold {{c}}, and any other brace doubled"


def with_class_files(listing: Listing, folder: Path, text: SourceText) -> Listing:
    """If labels are numbers, add the class names and templates from files beside the data."""
    if not any(isinstance(x, int) for each in fields_of(listing.inputs) for x in labels_of(each)):
        return listing
    is_split = canonical_split(folder.name) or (folder / COUNT_FILE).exists()
    folders = [folder, folder.parent] if is_split else [folder]
    facts = dict(listing.facts)
    for fact, name, read in (
        ("classes", CLASSES_FILE, read_class_names),
        ("templates", TEMPLATES_FILE, read_templates),
    ):
        found = [parent / name for parent in folders if (parent / name).is_file()]
        if found and not facts.get(fact):
            facts[fact] = read(found[0], text)
    return replace(listing, facts=facts)


def similar_classes(classes: Iterable[str]) -> list[str]:
    """Warn of classes that look like spellings of one. Single letters may differ in case."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        simple = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(" .")
        spellings.setdefault(simple, []).append(name)
    alike = [
        " and ".join(map(repr, sorted(names)))
        for simple, names in spellings.items()
        if len(simple) > 1 and len(set(names)) > 1
    ]
    if not alike:
        return []
    return [
        f"Some classes differ only in case, spacing or a full stop: {some_of(alike, 3)}. Spell "
        "them alike in the source, or list all as `classes` in the dataset's `params`."
    ]


def _class_names(path: Path, text: str) -> list[str]:
    names = [
        unicodedata.normalize("NFC", line.replace("\xa0", " ").strip())
        for line in split_lines(text)
    ]
    while names and not names[-1]:
        names.pop()
    if not names:
        raise SourceError(f"{path} has no class names. Write one name per line.")
    if "" in names:
        raise SourceError(
            f"{path}, line {names.index('') + 1} is blank, so it is unclear which number the "
            "classes below it have. Remove the line, or write a name on it."
        )
    return names


def _templates(path: Path, text: str) -> list[str]:
    lines = [line.strip() for line in split_lines(text)]
    for number, line in enumerate(lines, 1):
        if line and (problem := template_problem(line)):
            raise SourceError(f"{path}, line {number}: {problem}.")
    return list(filter(None, lines))
