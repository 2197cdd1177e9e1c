"""Building one dataset, `pets`, from any source, and reading back what it holds."""

import io
import tarfile
import zlib

import numpy as np
from braceexpand import braceexpand
from PIL import Image

from tests.helpers import write_image

PETS = {"cat/a.jpg": "cat", "cat/b é.png": "cat", "dog/c.1.jpg": "dog"}
PET_LABELS = {"cat/a": "cat", "cat/b é": "cat", "dog/c%2E1": "dog"}


def write_pets(folder):
    for name in PETS:
        write_image(folder / name, seed=len(name) + ord(name[4]))
    return folder


def describe(project, source, splits=("train",), rejects=0, **params):
    entry = {"recipe": "images", "source": str(source), "splits": list(splits), "params": params}
    project.write_catalog(
        pets=entry | {"checks": {"max_rejected": rejects, "leakage": "off", "max_shrink": 1}}
    )


def build(project, source, *arguments, **params):
    describe(project, source, *arguments, **params)
    return project.build()


def failure(project, source, *arguments, status=1, **params):
    describe(project, source, *arguments, **params)
    result = project.try_build()
    assert result.status == status, result.err
    assert "Traceback" not in result.err
    return result.err


def tables(project):
    return project.release().manifest.tables


def labels(project, split="train"):
    """The name of each sample's class, or the names of its classes."""
    classes = tables(project)["classes"]
    return {
        key: classes[int(sample["cls"])]
        if "cls" in sample
        else [classes[n] for n in np.flatnonzero(np.load(io.BytesIO(sample["npy"])))]
        for key, sample in project.samples(split=split).items()
    }


def captions(project, split="train"):
    samples = project.samples(split=split)
    return {key: sample["txt"].decode().splitlines() for key, sample in samples.items()}


def pixels(image):
    """What Pillow reads from a file, from bytes, or from a sample's image member."""
    if isinstance(image, dict):
        if "image.npy" in image:
            return np.load(io.BytesIO(image["image.npy"]))
        [image] = [image[suffix] for suffix in ("jpg", "png", "webp") if suffix in image]
    with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
        return np.array(opened.convert("RGB"))


def picture(seed=0, size=(12, 8)):
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(noise)


def encoded(seed=0, kind="PNG"):
    file = io.BytesIO()
    picture(seed).save(file, kind)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def read_tar(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_tree(folder, *images, **texts):
    """Write images named by brace patterns, each with other pixels, and text files by name."""
    for pattern in images:
        for name in braceexpand(pattern):
            write_image(folder / name, size=(8, 8), seed=zlib.crc32(name.encode()))
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def annotations(project, ref="pets"):
    """By split, the sorted class names or captions of all samples, with `-` for none."""
    manifest = project.release(ref).manifest

    def of(sample):
        if "cls" in sample:
            return manifest.tables["classes"][int(sample["cls"])]
        return sample.get("txt", b"-").decode()

    return {
        split: " ".join(sorted(map(of, project.samples(ref, split).values())))
        for split in manifest.splits
    }
