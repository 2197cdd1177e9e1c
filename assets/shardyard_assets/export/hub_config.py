"""The hidden file that tells `datasets.load_dataset` which files of an export hold each split.

Without it, the library takes `classnames.txt` and its like for the data.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

CONFIG_FILE = ".huggingface.yaml"
_HEADER = b"# Written by `shardyard export`, for datasets.load_dataset.\n"


def remove_config(root: Path) -> None:
    """Delete an export's file, before the data that it describes is replaced."""
    if _is_ours(root / CONFIG_FILE):
        (root / CONFIG_FILE).unlink()


def write_config(
    root: Path,
    drafts: Path,
    files: Mapping[str, Sequence[str]],
    features: Sequence[Mapping[str, Any]] = (),
) -> list[str]:
    """Describe each split's `files`, which are relative to `root`. Return hints on reading them."""
    if os.path.lexists(target := root / CONFIG_FILE) and not _is_ours(target):
        return [f"{target} is not from an export, and was kept. datasets.load_dataset follows it."]
    names: dict[str, str] = {}
    for split in (split for split, paths in files.items() if paths):  # it refuses an empty split
        # It allows no '-' in a split's name, and reserves 'all'.
        name = re.sub(r"\W", "_", split)
        while (name != split and name in (*files, *names.values())) or name.lower() == "all":
            name += "_"
        names[split] = name
    data_files = [{"split": name, "path": list(files[split])} for split, name in names.items()]
    config: dict[str, Any] = {"configs": [{"config_name": "default", "data_files": data_files}]}
    if features:
        config["dataset_info"] = {"features": list(features)}
    (drafts / CONFIG_FILE).write_bytes(_HEADER + yaml.safe_dump(config, sort_keys=False).encode())
    os.replace(drafts / CONFIG_FILE, target)
    renamed = [f" It calls '{split}' '{name}'." for split, name in names.items() if name != split]
    return [f"datasets.load_dataset({str(root)!r}) reads it.{''.join(renamed)}"] if names else []


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_HEADER)
