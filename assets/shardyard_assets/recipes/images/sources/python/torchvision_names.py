"""`torchvision:NAME`: one of torchvision's classes, or CLIP_benchmark's name for one."""

import inspect
from pathlib import Path
from typing import Any

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.recipes.images.sources.python.datasets import leave_files_unread, list_dataset
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import UsageError, nearest_hint, needs_extra

NAMES = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "stl10": "STL10",
    "food101": "Food101",
    "sun397": "SUN397",
    "cars": "StanfordCars",
    "fgvc_aircraft": "FGVCAircraft",
    "dtd": "DTD",
    "pets": "OxfordIIITPet",
    "flowers": "Flowers102",
    "eurosat": "EuroSAT",
    "gtsrb": "GTSRB",
    "country211": "Country211",
    "pcam": "PCAM",
    "renderedsst2": "RenderedSST2",
    "imagenet1k": "ImageNet",
    "imagenet-w": "ImageNet",
    "mscoco_captions": "CocoCaptions",
}
_TORCHVISION_SPLITS = {
    "ImageNet": {"test": "val"},
    "OxfordIIITPet": {"train": "trainval"},
    "Country211": {"val": "valid"},
}


def list_samples(request: SourceRequest) -> Listing:
    return list_dataset(request, lambda: leave_files_unread(_make(request)))


def _make(request: SourceRequest) -> Any:
    with needs_extra("torchvision", "A torchvision dataset"):
        from torchvision import datasets

    name = request.source.source.removeprefix("torchvision:")
    known = {each.lower(): each for each in datasets.__all__ if each[0].isupper()} | NAMES
    if name.lower() not in known:
        raise UsageError(f"torchvision has no dataset '{name}'. {nearest_hint(name, NAMES)}")
    kind = getattr(datasets, known[name.lower()])
    root, split = request.located(request.options.dataset_root), request.split
    if kind is datasets.CocoCaptions:
        return kind(*_coco_files(root, split))
    accepted = inspect.signature(kind).parameters
    arguments: dict[str, Any] = {}
    if "split" in accepted:
        arguments["split"] = _TORCHVISION_SPLITS.get(kind.__name__, {}).get(split, split)
    elif "train" in accepted:
        if split not in ("train", "test"):
            raise UsageError(f"torchvision:{name} has the splits train and test, not '{split}'.")
        arguments["train"] = split == "train"
    if name.lower() == "imagenet-w":
        arguments["transform"] = _watermark()
    try:
        return kind(str(root), **arguments)
    except (RuntimeError, FileNotFoundError):  # how torchvision says that the files are not there
        if "download" not in accepted or request.access.offline:
            raise
    return kind(str(root), download=True, **arguments)


def _coco_files(root: Path, split: str) -> tuple[str, str]:
    """The paths of COCO's images and captions, in CLIP_benchmark's layout."""
    images = root / ("train2014" if split == "train" else "val2014")
    return str(images), str(root / f"coco_{split}_karpathy.json")


def _watermark() -> Any:
    """ImageNet-W is ImageNet with a watermark, which is defined on the centre crop."""
    from imagenet_w import AddWatermark
    from torchvision import transforms

    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.CenterCrop(224), transforms.ToTensor(), AddWatermark(224)]
    return transforms.Compose(steps)
