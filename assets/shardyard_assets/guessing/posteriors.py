"""Recognising a motion folder or a legacy dump, for `shardyard init`."""

from pathlib import Path

from shardyard_assets.inputs.split_names import canonical_split
from shardyard_assets.inputs.walking import is_image, visible
from shardyard_assets.recipes.posteriors.motion import motion_root, split_lists
from shardyard_store.formats.posteriors.dump import sample_names

MOTION_LINES = (
    '# params: {encoder: "my_vae:load", weights: vae.pt}  # or a .pt2 file',
    "# checks: {max_rejected: 0.2}  # clips outside the length limits are rejects",
)


def motion_splits(path: Path) -> dict[str, Path]:
    """Each split's source, if `path` is a HumanML3D or KIT folder."""
    if motion_root(path) != path:
        return {}
    return dict.fromkeys(split_lists(path) or ["train"], path)


def dump_splits(path: Path) -> dict[str, Path]:
    """Each split's source, if `path` is a dump or holds one for each split."""
    folders = {each.name: each for each in visible(path) if canonical_split(each.name)}
    if found := {name: folder for name, folder in folders.items() if _is_dump(folder)}:
        return found
    return {path.name if canonical_split(path.name) else "train": path} if _is_dump(path) else {}


def _is_dump(folder: Path) -> bool:
    """Whether `.pt` files outnumber images and subfolders; a stray checkpoint is not a dump."""
    entries = visible(folder)
    others = sum(is_image(each.name) or (not each.suffix and each.is_dir()) for each in entries)
    return len(sample_names(folder)) > others
