"""Turning RAEv2's config into a dataset: where each target's files are, and its conditioning."""

import glob
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from shardyard_loaders.arguments import check_choice
from shardyard_loaders.compat.raev2 import conditioning
from shardyard_loaders.compat.raev2.conditioning import Conditioned, Prompts, captioned_images
from shardyard_loaders.compat.raev2.results import (
    DataloaderResult,
    LoaderArguments,
    MixedDataloader,
)
from shardyard_loaders.datasets import Images, Trajectories
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.mix import checked_weight
from shardyard_loaders.storage.opening import open_storage
from shardyard_loaders.storage.tars.in_place import read_lines
from shardyard_store.errors import SourceError, UsageError, nearest_hint
from shardyard_store.errors.messages import displayed
from shardyard_store.formats.images.saved_dataset import is_saved_dataset

Config = Mapping[str, Any]


def prepare_unified_dataloader(
    config: Config,
    image_size: int,
    batch_size: int,
    num_workers: int,
    rank: int,
    world_size: int,
    transform: Callable[[Any], Any] | None = None,
    condition_type: str = "text",
    shuffle: bool = True,
    virtual_epoch_steps: int | None = None,
) -> DataloaderResult:
    """Return a loader of (images, conditioning) for the config's `target`, or for its `mix`."""
    options: dict[str, Any] = {"size": image_size}
    if transform is not None:
        options = {"transform": transform, "dtype": torch.float32}
    settings = LoaderArguments(batch_size, num_workers, rank, world_size, shuffle, seed=42)
    result = _prepare(config, _Output(options, condition_type), settings)
    result.virtual_epoch_steps = virtual_epoch_steps
    return result


@dataclass(frozen=True)
class _Output:
    """The form of the images and conditioning that the caller asked for, for every target."""

    options: Mapping[str, Any]
    """Keyword arguments for the dataset class."""
    condition_type: str


def _prepare(given: Config, output: _Output, settings: LoaderArguments) -> DataloaderResult:
    config = _without_nones(given)
    settings = replace(settings, seed=config.get("seed", settings.seed))
    if entries := list(map(_without_nones, config.get("mix", ()))):
        weights = [checked_weight(_name(each), each.get("weight", 1)) for each in entries]
        children = [_prepare(each, output, settings) for each in entries]
        mix = MixedDataloader(
            children, weights, settings.batch_size, settings.world_size, settings.seed
        )
        mix.child_names = list(map(_name, entries))
        return mix
    target = config.get("target", "imagenet")
    if target not in _TARGETS:
        raise UsageError(f"There is no target '{target}'. {nearest_hint(str(target), _TARGETS)}")
    dataset = _TARGETS[target](config | {"target": target}, output)
    return DataloaderResult(dataset, settings, _name(config))


def _without_nones(config: Config) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise UsageError(f"A config must be a dict, not {config!r}.")
    return {name: value for name, value in config.items() if value is not None}


def _name(config: Config) -> str:
    return str(config.get("name", config.get("target", "mix" if config.get("mix") else "imagenet")))


def _imagenet(config: Config, output: _Output) -> Conditioned:
    check_choice("condition_type", output.condition_type, "label", "text")
    check_choice("split", split := config.get("split", "train"), "train", "val")
    root = Path(config.get("data_dir", "./data/imagenet-256"))
    folder = _checked_arrow_folder(
        root / "imagenet-latents-images" / ("val" if split == "val" else "")
    )
    images = Images(folder, columns=["label"], **output.options)
    if output.condition_type == "label":
        return Conditioned(reader_of(images), conditioning.labels)
    if (root / "classnames.txt").is_file():
        names: Sequence[str] = read_lines(root / "classnames.txt")
    else:
        names = _configured_names(config) or images.classes or _torchvision_names(root)
    return Conditioned(reader_of(images), conditioning.PhotoOf(names))


def _configured_names(config: Config) -> Sequence[str]:
    """The config's `class_names`: a list, a text file, or `module:NAME`. Empty if it has none."""
    # RAEv2's training config refuses unknown keys, except under `params`.
    given = config.get("class_names") or config.get("params", {}).get("class_names") or ()
    if isinstance(given, str | os.PathLike) and os.path.isfile(given):
        return read_lines(Path(given))
    if isinstance(given, str | os.PathLike):
        try:
            given = pkgutil.resolve_name(os.fspath(given))
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"class_names is '{given}', which is no file, and no module:NAME: {error}."
            ) from error
    names: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    )
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"class_names must be a list of names, not {given!r:.60}.")
    return names


def _torchvision_names(root: Path) -> Sequence[str]:
    fix = (
        "Put a classnames.txt there, or set class_names in the config or its params; for RAEv2's "
        "own list, to 'data.imagenet_classes:IMAGENET_CLASSES'."
    )
    try:
        from torchvision.models import ResNet18_Weights
    except ImportError:
        raise UsageError(
            f"The labels under {root} have no names. {fix} Or pass condition_type='label'."
        ) from None
    message = (
        f"The labels under {root} have no names, so prompts use torchvision's. About 3 in 10 of "
        f"those differ from RAEv2's, such as 'eft' for 'newt'. {fix}"
    )
    warnings.warn(displayed(message), stacklevel=1)
    return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


def _evaluation(config: Config, output: _Output) -> Conditioned:
    if config["target"] == "arrow-eval":
        folder = Path(_required(config, "data_dir"))
    else:
        folder = Path(
            config.get("data_dir", "./data"), config["target"], config.get("split", "val")
        )
    storage = open_storage(_checked_arrow_folder(folder), None, None)
    if "text" in storage.names:
        if "image" not in storage.names:
            return Conditioned(Prompts(storage), conditioning.texts)
        return Conditioned(captioned_images(storage, "text", **output.options), conditioning.texts)
    if config["target"] != "arrow-eval":
        raise SourceError(f"{folder} has no column 'text', only {', '.join(storage.names)}.")
    images = Images(folder, columns=[], **output.options)
    return Conditioned(reader_of(images), conditioning.texts)


def _blip3o(config: Config, output: _Output) -> Conditioned:
    root = Path(config.get("data_dir", "./data/blip3o"))
    splits = _as_list(config.get("splits") or config.get("split") or "short-caption")
    tars = [_tars_in(root / split) for split in splits]
    reader = captioned_images(open_storage(tars, None, None), "txt", exif=False, **output.options)
    return Conditioned(reader, conditioning.texts, in_tars=True)


def _uncaptioned(config: Config, output: _Output) -> Conditioned:
    root = Path(config.get("data_dir", f"./data/{config['target']}"))
    subsets = _as_list(config.get("subsets") or _required(config, "subset"))
    tars = [_tars_in(root if subset == "root" else root / subset) for subset in subsets]
    images = Images(tars, columns=[], exif=False, **output.options)
    return Conditioned(reader_of(images), conditioning.texts, in_tars=True)


def _nwm(config: Config, output: _Output) -> Conditioned:
    config = {**config, **_without_nones(config.get("params", {}))}
    root = Path(config.get("data_dir", "./data/recon"))
    names = ("context_size", "len_traj_pred", "metric_waypoint_spacing")
    trajectories = Trajectories(
        _checked_arrow_folder(root / config.get("split", "train")),
        action_stats=root / "recon_action_stats.json",
        **{name: config[name] for name in names if name in config},
        **output.options,
    )
    return Conditioned(reader_of(trajectories), conditioning.moves, permuted=True)


def _release(config: Config, output: _Output) -> Conditioned:
    check_choice("condition_type", output.condition_type, "label", "text")
    by_label = output.condition_type == "label"
    images = Images(
        _required(config, "ref"),
        config.get("split"),
        store=config.get("store"),
        columns=["label"] if by_label else None,
        **output.options,
    )
    if by_label:
        return Conditioned(reader_of(images), conditioning.labels)
    names = images.classes and (_configured_names(config) or images.classes)
    condition = conditioning.PhotoOf(names) if names else conditioning.texts
    return Conditioned(reader_of(images), condition)


def _checked_arrow_folder(folder: Path) -> Path:
    if not is_saved_dataset(folder):
        raise SourceError(
            f"{folder} is no folder written by save_to_disk. Check `data_dir` and `split`."
        )
    return folder


def _tars_in(folder: Path) -> str:
    return f"{glob.escape(str(folder.expanduser().absolute()))}/*.tar"


def _as_list(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _required(config: Config, name: str) -> Any:
    if not config.get(name):
        raise UsageError(f"The target '{config['target']}' needs `{name}` in its config.")
    return config[name]


_EVALUATION_TARGETS = (
    "mscoco mjhq geneval dpgbench genaibench simpleeval sft_hack_datasets arrow-eval"
)
_TARGETS: dict[str, Callable[[Config, _Output], Conditioned]] = {
    "imagenet": _imagenet,
    **dict.fromkeys(_EVALUATION_TARGETS.split(), _evaluation),
    "blip3o": _blip3o,
    "flux-synthetic-256": _uncaptioned,
    "rendertext-256": _uncaptioned,
    "nwm": _nwm,
    "shardyard": _release,
}
