import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from shardyard_loaders import Images
from tests.assets.recipes.images.sources.building import (
    build,
    captions,
    failure,
    labels,
    picture,
    pixels,
    tables,
    write_pets,
)
from tests.helpers import write_image

FORMATS = ["keep", "webp", "png", "jpg", "raw"]


def upright(path):
    """The decoding rule, in Pillow's own words."""
    with Image.open(path) as image:
        if image.mode == "I;16":
            top = np.max(image)  # 8, 10 and 16 bits occur
            step = 1 if top < 256 else 4 if top < 1024 else 256
            return np.stack([np.array(image) // step] * 3, axis=-1).astype(np.uint8)
        image.info.pop("transparency", None)
        return np.array(ImageOps.exif_transpose(image).convert("RGB"))


def write_odd_images(folder):
    folder.mkdir(parents=True)
    image, turned = picture(size=(24, 16)), Image.Exif()
    turned[274] = 6
    for mode, suffix in [("CMYK", "jpg"), ("L", "jpg"), ("P", "png"), ("LA", "png"), ("1", "png")]:
        image.convert(mode).save(folder / f"mode{mode}.{suffix}")
    clear = image.copy()
    clear.putalpha(0)
    clear.save(folder / "clear.png")
    for suffix in ("jpg", "webp", "png"):
        image.save(folder / f"turned_{suffix}.{suffix}", exif=turned)
    for suffix in ("png", "tif"):
        deep = np.array(image)[..., 0].astype(np.uint16) * 257
        Image.fromarray(deep).save(folder / f"deep_{suffix}.{suffix}")
    image.save(folder / "moving.gif", save_all=True, append_images=[picture(1, image.size)])
    image.save(folder / "misnamed.jpg", "PNG")
    return folder


@pytest.fixture(params=["synthetic", "real"])
def odd_images(request, tmp_path):
    if request.param == "real":
        return request.getfixturevalue("real_data") / "odd-images"
    return write_odd_images(tmp_path / "odd")


def loaded(project, split="train", **options):
    dataset = Images("pets", split=split, store=project.store, **options)
    return {item["key"]: item for item in (dataset[n] for n in range(len(dataset)))}


def as_array(item):
    return item["image"].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("image_format", FORMATS)
def test_odd_images_load_with_the_right_pixels(project, odd_images, image_format, tmp_path):
    build(project, odd_images, image_format=image_format)
    files = [path for path in odd_images.iterdir() if path.suffix not in (".md", ".pillow")]
    items, samples = loaded(project), project.samples()
    assert len(items) == len(files) > 10
    for path in files:
        key = next(x for x in (n.replace(".", "%2E") for n in (path.name, path.stem)) if x in items)
        expected = upright(path)
        if image_format == "jpg":
            Image.fromarray(expected).save(tmp_path / "defaults.jpg")
            expected = pixels(tmp_path / "defaults.jpg")
        assert np.array_equal(as_array(items[key]), expected), path.name
        if image_format != "keep":
            assert list(samples[key]) == [{"raw": "image.npy"}.get(image_format, image_format)]
        elif path.suffix in (".jpg", ".webp"):
            assert list(samples[key].values()) == [path.read_bytes()]
        elif Image.open(path).mode == "I;16" or path.suffix == ".gif":
            assert np.array_equal(pixels(samples[key]), expected)  # for plain Pillow too


@pytest.mark.parametrize("size", [16, [12, 20]])
@pytest.mark.parametrize("image_format", ["keep", "webp", "raw"])
def test_size_means_what_it_does_in_the_loader(project, size, image_format):
    project.data.mkdir()
    for n, sides in enumerate([(50, 31), (31, 50), (9, 8), (16, 16)]):
        picture(n, (5, 5)).resize(sides).save(project.data / f"{n}.png")
    build(project, "data")
    expected = loaded(project, size=size)
    build(project, "data", size=size, image_format=image_format)
    for key, item in loaded(project).items():
        assert item["image"].shape == expected[key]["image"].shape
        assert np.abs(as_array(item).astype(int) - as_array(expected[key])).max() <= 2


def test_an_image_too_wide_for_webp_is_a_reject(project):
    write_image(project.data / "wide.png", size=(17_000, 1))
    assert "at most 16,383 pixels" in failure(project, "data", image_format="webp")


def test_multilabel_loads_as_vectors_which_grow_with_the_classes(project):
    (write_pets(project.data) / "a.csv").write_text("file,tags\ncat/a.jpg,x;z\n")
    for classes, vector in ((["x", "z"], [1, 1]), (["x", "z", "y"], [1, 1, 0])):
        build(project, "data", classes=classes)
        assert loaded(project)["cat/a"]["label"].tolist() == vector


def test_classes_and_templates(project):
    build(project, write_pets(project.data))
    assert tables(project)["templates"] == ["a photo of a {c}."]
    report = build(project, project.data, classes=["cat", "dog", "emu"], templates=["{{a}} {c}"])
    assert report["built"] == 0
    assert tables(project)["templates"] == ["{{a}} {c}"]
    assert "'dog' is not among `classes`" in failure(project, project.data, classes=["cat"])
    assert "has no captions" in failure(project, project.data, task="retrieval")
    build(project, project.data, task="none")
    assert [len(sample) for sample in project.samples().values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"templates": ["a {}"]}, "should hold {c}"),
        ({"classes": ["a", "a"]}, "'a' twice"),
        ({"size": 0}, "greater than 0"),
        ({"size": [1, 2, 3]}, "[height, width]"),
        ({"image_format": "jpeg"}, "Did you mean 'jpg'"),
        ({"label_colum": "x"}, "Did you mean 'label_column'"),
    ],
)
def test_wrong_params(project, params, words):
    assert words in failure(project, "data", status=2, **params)


def test_class_names_in_the_catalog_stay_as_typed(project):
    write_image(project.data / "1.50/a.jpg")
    entry = "{recipe: images, source: data, params: {classes: [007, 7, 1.50]}}"
    project.catalog.write_text(f"datasets:\n  pets: {entry}\n")
    project.build()
    assert tables(project)["classes"] == ["007", "7", "1.50"]


def init_and_build(project, source):
    shutil.copytree(source, project.root / "pets")
    assert project.run("init", project.root / "pets").status == 0
    project.build()
    return project.root / "pets"


def test_real_cifar(project, real_data):
    root = init_and_build(project, real_data / "cifar10")
    classes = sorted(path.name for path in (root / "train").iterdir())
    for split, count in (("train", 500), ("test", 200)):
        items, names = loaded(project, split), labels(project, split)
        assert len(items) == len(names) == count
        for key, item in items.items():
            assert np.array_equal(as_array(item), pixels(root / split / f"{key}.jpg"))
            assert classes[item["label"]] == names[key] == key.partition("/")[0]


def test_real_coco(project, real_data):
    root = init_and_build(project, real_data / "coco")
    for split, count in (("train", 7), ("val", 15)):
        expected = {}
        document = json.loads((root / f"annotations/captions_{split}2017.json").read_text())
        for each in document["annotations"]:
            expected.setdefault(f"{each['image_id']:012d}", []).append(each["caption"].rstrip("\n"))
        assert len(expected) == count
        assert captions(project, split) == expected
        for key, item in loaded(project, split).items():
            assert np.array_equal(as_array(item), pixels(root / f"{split}2017/{key}.jpg"))
            assert item["texts"] == expected[key]
