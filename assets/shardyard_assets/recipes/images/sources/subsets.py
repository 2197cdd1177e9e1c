"""The subsets of a Hugging Face repository, and the files of their splits.

`datasets` resolves the `configs` of the repository's card. Without a card, folders that each hold
tables or tars named after splits are subsets.
"""

import glob
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from shardyard_assets.inputs.remote_file import RemoteFile
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.split_names import split_in_name
from shardyard_assets.inputs.unpacking import PendingError
from shardyard_assets.inputs.walking import is_image, read_bytes, source_file
from shardyard_assets.messages import some_of
from shardyard_assets.recipes.images.sources import folder_layout, folder_names
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError, nearest_hint, needs_extra

CARD = "README.md"
_NO_SUBSET = re.compile(r"|data|0\d+|(part|shard|batch|chunk)[-_]?\d+", re.IGNORECASE)
_LEAVES_REPOSITORY = re.compile(r"^[/~]|::|://|(^|/)\.\.(/|$)")


@dataclass(frozen=True)
class Subsets:
    files: dict[str, dict[str, list[str]]]
    """By subset and split, the relative names of the files. A subset with no file is left out."""
    default: str | None = None
    has_card: bool = False

    @property
    def likeliest(self) -> str:
        return self.default if self.default in self.files else next(iter(self.files))

    def choose(self, wanted: str | None, where: object) -> str:
        if wanted is not None and wanted not in self.files:
            hint = nearest_hint(wanted, self.files)
            raise SourceError(f"{where} holds no files of a subset '{wanted}'. {hint}")
        chosen = wanted or (next(iter(self.files)) if len(self.files) == 1 else self.default)
        if chosen not in self.files:
            merge = "" if self.has_card else " To join them, write `source` as a pattern."
            raise SourceError(
                f"{where} has the subsets {some_of(self.files, 20)}. Name one as `subset` in the "
                f"dataset's `params`.{merge}"
            )
        return chosen

    def warnings(self, wanted: str | None, where: object) -> list[str]:
        if wanted or len(self.files) == 1:
            return []
        return [
            f"{where} has the subsets {some_of(self.files, 20)}. Only its default, "
            f"'{self.default}', is read. Name one as `subset` in the dataset's `params`."
        ]

    def splits(self, subset: str, root: Path) -> dict[str, tuple[Path, Sequence[Path]]]:
        """For each split, the folder that its keys start in, and the paths to read."""
        found = {x: folder_layout.paths_for(root, each) for x, each in self.files[subset].items()}
        [(folder, paths), *others] = found.values()
        if others or len(self.files) > 1 or folder != root or paths[0].is_dir():
            return dict(found)
        # A card calls undivided files `train`, though their names or rows may say otherwise.
        return {x: (root, each) for x, each in folder_layout.by_split(paths, root).items()}

    def names(self, subset: str) -> set[str]:
        return {name for names in self.files[subset].values() for name in names}


def in_folder(request: SourceRequest) -> Subsets | None:
    """The subsets of the request's folder. None if they would not decide which files are read."""
    root = request.path
    configs = _configs(root / CARD, root / CARD, request.access)
    found = _from_card(configs, root, root / CARD) or _from_folders(request.contents[0])
    if not found or len(found.files) > 1 or request.options.subset:
        return found
    [(name, splits)] = found.files.items()
    if any(map(is_image, found.names(name))):
        # Such a card says less than the folder: it may leave out the captions or the listing.
        has_listing = any(map(folder_layout.is_metadata, request.contents[0]))
        return found if len(splits) > 1 and not has_listing else None
    return found if found.has_card else None


def download(
    files: list[RemoteFile], wanted: str | None, access: SourceAccess, where: str
) -> tuple[Path, list[str]]:
    """Download a remote folder without its other subsets. Return the copy, and any warnings."""
    names, found = [file.name for file in files], None
    if CARD in names:
        try:
            card = access.mirror([files[names.index(CARD)]]) / CARD
        except PendingError:  # a plan may not unpack the card, but the whole copy may exist
            return access.mirror(files), []
        if configs := _configs(card, f"{where}/{CARD}", access):
            with TemporaryDirectory() as outline:
                for name in names:
                    Path(outline, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(outline, name).touch()
                found = _from_card(configs, Path(outline), f"{where}/{CARD}")
    if not (found := found or _from_folders(names)):
        return access.mirror(files), []
    chosen = found.choose(wanted, where)
    others = set().union(*map(found.names, found.files)) - found.names(chosen)
    kept = [file for file in files if file.name not in others]
    return access.mirror(kept), found.warnings(wanted, where)


def _configs(card: Path, shown: object, access: SourceAccess) -> list[dict[str, Any]]:
    if not card.is_file():
        return []
    parse = partial(_parse_card, card, shown)
    configs: list[dict[str, Any]] = access.cache.parsed(
        source_file(card, allow_pointer=True), parse, "card", 1
    )
    return configs


def _parse_card(card: Path, shown: object) -> list[dict[str, Any]]:
    """Each subset's name, folder and file patterns by split, and whether it is the default."""
    text = read_bytes(card).decode("utf-8-sig", errors="replace")
    if not text.lstrip().startswith("---") or not re.search(r"^configs:", text, re.MULTILINE):
        return []  # an ordinary README, for which `datasets` need not be imported
    with needs_extra("build", "Reading a dataset's card"):
        from datasets.data_files import sanitize_patterns
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        default = configs.get_default_config_name()
        parsed = [
            {
                "name": str(name),
                "is_default": name == default,
                "folder": each.get("data_dir") or "",
                "patterns": each.get("data_files") and sanitize_patterns(each["data_files"]),
            }
            for name, each in configs.items()
        ]
        for each in parsed:
            patterns = [x for split in (each["patterns"] or {}).values() for x in split]
            if outside := next(filter(_LEAVES_REPOSITORY.search, [each["folder"], *patterns]), ""):
                raise ValueError(f"{outside} lies outside the repository")
    except (ValueError, TypeError, LookupError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).partition("Examples")[0].split())[:300].rstrip(".")
        raise SourceError(
            f"The `configs` in {shown} cannot be used: {cause}. Correct them, or name the files "
            "as the `source`."
        ) from error
    return parsed


def _from_card(configs: list[dict[str, Any]], root: Path, shown: object) -> Subsets | None:
    if not configs:
        return None
    with needs_extra("build", "Reading a dataset's card"):
        from datasets.data_files import get_data_patterns, resolve_pattern

    files: dict[str, dict[str, list[str]]] = {}
    for config in configs:
        base = glob.escape(str(root / config["folder"]))
        try:
            by_split = config["patterns"] or _if_present(partial(get_data_patterns, base)) or {}
            for split, patterns in by_split.items():
                matches = (_if_present(partial(resolve_pattern, x, base)) or () for x in patterns)
                paths = dict.fromkeys(Path(path) for each in matches for path in each)
                if names := [path.relative_to(root).as_posix() for path in paths]:
                    files.setdefault(config["name"], {})[str(split)] = names
        except ValueError as error:
            raise SourceError(f"The `configs` in {shown} cannot be used: {error}.") from error
    default = next((each["name"] for each in configs if each["is_default"]), None)
    return Subsets(files, default, has_card=True) if files else None


def _if_present(resolve: Callable[[], Any]) -> Any:
    """Call `resolve`. Return None if no file matches, as in a partly downloaded repository."""
    with suppress(FileNotFoundError):
        return resolve()
    return None


def _from_folders(names: Sequence[str]) -> Subsets | None:
    files: dict[str, dict[str, list[str]]] = {}
    for name in folder_layout.dataset_files_among(names):
        if not (split := split_in_name(name)):
            return None
        above = takewhile(lambda part: not folder_names.splits_among([part]), name.split("/")[:-1])
        spelled = (re.sub(rf"[-_.]?{split}[-_.]?", "", part) for part in above)
        folders = [part for part in spelled if not _NO_SUBSET.fullmatch(part)]
        files.setdefault("/".join(folders) or "default", {}).setdefault(split, []).append(name)
    splits = [split for each in files.values() for split in each]
    # Folders that hold different splits complete each other.
    return Subsets(files) if len(files) == 1 or len(set(splits)) < len(splits) else None
