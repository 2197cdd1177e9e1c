"""The standard recipe for classifiers: random resized crops, and normalising."""

import io
import math
import random
import zlib

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

from shardyard_loaders import Images, Loader
from shardyard_loaders.datasets.images.crops import RandomResized
from shardyard_loaders.sampling.order import derive
from shardyard_store import ShardyardError
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import EncodedImage
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.data import as_array, by_pillow, encoded, pixels, write_tar

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STANDARD = ((0.08, 1), (3 / 4, 4 / 3))


def reference_box(rows, columns, scale, ratio, rng):
    """torchvision's rule, as its manual and `RandomResizedCrop.get_params` state it."""
    for _ in range(10):
        area = rows * columns * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(*map(math.log, ratio)))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= rows and 0 < width <= columns:
            return rng.randint(0, rows - height), rng.randint(0, columns - width), height, width
    height, width = rows, columns
    if columns / rows < ratio[0]:
        height = round(columns / ratio[0])
    elif columns / rows > ratio[1]:
        width = round(rows * ratio[1])
    return (rows - height) // 2, (columns - width) // 2, height, width


@pytest.mark.parametrize(
    ("image", "scale", "ratio"),
    [
        ((375, 500), *STANDARD),
        ((900, 100), *STANDARD),
        ((40, 900), *STANDARD),
        ((64, 64), (0.05, 0.4), (0.25, 2)),
    ],
)
def test_boxes_have_the_distribution_of_torchvisions(image, scale, ratio):
    count, rng, boxes = 8000, random.Random(0), RandomResized(scale, ratio)
    found = [boxes.window(image, (8, 8), derive(n)).source for n in range(count)]
    expected = [reference_box(*image, scale, ratio, rng) for _ in range(count)]

    def statistics(boxes):
        top, left, height, width = np.array(boxes).T
        return np.sort([top, left, height, width, height * width, width / height, top * left])

    for ours, theirs in zip(statistics(found), statistics(expected), strict=True):
        gaps = np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")
        assert np.abs(gaps).max() / count < 2.2 * math.sqrt(2 / count)  # Kolmogorov-Smirnov


def test_a_box_lies_inside_any_image():
    rng, boxes = random.Random(0), RandomResized((0.001, 1), (0.1, 0.2))
    for seed in range(2000):
        rows, columns = (int(2 ** rng.uniform(0, 9)) for _ in range(2))
        top, left, height, width = boxes.window((rows, columns), (8, 8), seed).source
        assert 0 <= top < top + height <= rows
        assert 0 <= left < left + width <= columns


@pytest.fixture
def boxes(monkeypatch):
    """The boxes that are drawn, in order."""
    drawn, window = [], RandomResized.window

    def watched(*arguments):
        drawn.append((result := window(*arguments)).source)
        return result

    monkeypatch.setattr(RandomResized, "window", watched)
    return drawn


def release_of(folder, member, suffix="jpg"):
    data.write_release(folder, "one", [{"a": {suffix: member}}], {"task": "classification"})
    return {"data": "one", "store": folder}


def draws(dataset, count):
    """A batch of `count` samples, for which a dataset of one is repeated."""
    repeats = count if len(dataset) == 1 else 1
    return next(iter(Loader(dataset, count, repeats=repeats, workers=0)))


def turned(array):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(array).copy(), "JPEG", exif=exif)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("kind", ["jpg", "png", "turned", "image.npy"])
def test_pixels_are_within_two_of_pillows_crop_and_resize(tmp_path, boxes, kind, interpolation):
    array = pixels(0, 90, 70)
    member = turned(array) if kind == "turned" else None
    member = member or encoded(array, {"jpg": "JPEG", "png": "PNG", "image.npy": "NPY"}[kind])
    upright = array if kind == "image.npy" else by_pillow(member)
    upright = Image.fromarray(np.rot90(upright, -1) if kind == "turned" else upright)
    source = release_of(tmp_path, member, kind.replace("turned", "jpg"))
    options = {"crop": "random_resized", "interpolation": interpolation, "flip": True}
    images, mirrored = draws(Images(**source, size=(32, 40), **options), 24)["image"], 0
    for image, (top, left, height, width) in zip(images, boxes, strict=True):
        box = upright.crop((left, top, left + width, top + height))
        # Noise overshoots, and is clipped after each pass. Pillow's own order of passes varies.
        method = Image.Resampling[interpolation.upper()]
        expected = np.array(box.resize((40, height), method).resize((40, 32), method), int)
        errors = [np.abs(as_array(image) - each).max() for each in (expected, expected[:, ::-1])]
        assert min(errors) <= 2
        mirrored += errors[1] < errors[0]
    assert 4 < mirrored < 20
    assert len(set(boxes)) == 24


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_real_photographs_are_within_two_of_pillows(real_data, tmp_path, boxes, interpolation):
    files = {path.name: path.read_bytes() for path in sorted(real_data.glob("coco/*/*.jpg"))}
    options = {"size": 224, "crop": "random_resized", "interpolation": interpolation}
    batch = draws(Images(write_tar(tmp_path / "0.tar", files), **options), len(files))
    for key, image, (top, left, height, width) in zip(*batch.values(), boxes, strict=True):
        box = Image.fromarray(
            by_pillow(files[f"{key}.jpg"])[top : top + height, left : left + width]
        )
        expected = np.array(box.resize((224, 224), Image.Resampling[interpolation.upper()]), int)
        errors = np.abs(as_array(image) - expected)
        assert (errors > 2).mean() <= (0.005 if interpolation == "bicubic" else 0)  # clipped ones


def test_bilinear_also_serves_a_centre_crop(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": encoded(pixels(0, 40, 20))})
    expected = np.array(Image.fromarray(pixels(0, 40, 20)).resize((16, 8), Image.BILINEAR), int)
    found = as_array(Images(tar, size=8, interpolation="bilinear")[0]["image"])
    assert np.abs(found - expected[:, 4:12]).max() <= 2


def test_draft_shows_the_same_box(tmp_path):
    smooth = np.array(Image.fromarray(pixels(1, 9, 7)).resize((803, 601), Image.BILINEAR))
    source = release_of(tmp_path, encoded(smooth, "JPEG", quality=95))
    options = {"size": 32, "crop": "random_resized"}
    full, draft = (draws(Images(**source, **options, draft=d), 12)["image"] for d in (False, True))
    errors = (full.float() - draft).abs().mean((1, 2, 3))
    assert 0 < errors.min() <= errors.max() < 5


def test_a_buckets_boxes_have_its_shape_and_are_placed_in_the_resized_image(tmp_path, boxes):
    tar = write_tar(tmp_path / "0.tar", {"a.png": encoded(pixels(0, 120, 40))})
    options = {"crop": "random_resized", "scale": (0.25, 0.25), "ratio": (1, 1), "flip": True}
    batch = draws(Images(tar, buckets=[(40, 120), (8, 8)], **options), 8)
    assert {box[2:] for box in boxes} == {(20, 60)}
    assert batch["original_size"].tolist() == [[40, 120]] * 8
    whole = np.array(Image.fromarray(pixels(0, 120, 40)).resize((240, 80), Image.BICUBIC), int)
    for image, (top, left) in zip(batch["image"], batch["crop_top_left"], strict=True):
        windows = [each[top : top + 40, left : left + 120] for each in (whole, whole[:, ::-1])]
        assert min(np.abs(as_array(image) - each)[4:-4, 4:-4].max() for each in windows) <= 2


@pytest.fixture
def decoded_heights(monkeypatch):
    heights, decode = [], simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        heights.append(len(result := decode(*arguments, **options)))
        return result

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    return heights


@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": each} for each in range(3)),
        {"restart_marker_blocks": 3},
        {"optimize": True, "comment": b"\xff\xc0\0\x11\x08\0\x09"},
        {"keep_rgb": True},
        {"progressive": True},
        {"mode": "L"},
    ],
    ids=str,
)
def test_the_top_of_a_jpeg_has_the_pixels_of_the_whole(options):
    file = io.BytesIO()
    Image.fromarray(pixels(0, 37, 53)).convert(options.get("mode")).save(file, "JPEG", **options)
    image, whole = EncodedImage(file.getvalue()), by_pillow(file.getvalue())
    image.checksum = zlib.crc32(file.getvalue())
    for rows in range(1, 54):
        top = image.decode_top(rows)
        assert np.array_equal(top[:rows], whole[:rows])
        assert len(top) == (53 if "progressive" in options else min(53, rows + 2))


def test_only_a_checked_release_is_decoded_in_part_with_equal_pixels(tmp_path, decoded_heights):
    jpeg, options = encoded(pixels(0, 64, 64), "JPEG"), {"size": 16, "crop": "random_resized"}
    in_place = draws(Images(write_tar(tmp_path / "0.tar", {"a.jpg": jpeg}), **options), 20)
    assert decoded_heights == [64] * 20
    released = draws(Images(**release_of(tmp_path / "store", jpeg), **options), 20)
    assert np.mean(decoded_heights[20:]) < 60
    assert torch.equal(released["image"], in_place["image"])


@pytest.mark.parametrize("params", [{}, {"decode": False}], ids=str)
def test_a_tars_release_is_checked_only_if_its_build_decoded_it(tmp_path, decoded_heights, params):
    project = Project(tmp_path)
    write_tar(project.data / "0.tar", {"a.jpg": encoded(pixels(0, 64, 64), "JPEG")})
    project.write_catalog(web={"recipe": "tars", "source": "data", "params": params})
    project.build("web")
    draws(Images("web", store=project.store, size=16, crop="random_resized"), 20)
    assert (min(decoded_heights[-20:]) < 64) == (not params)


def test_real_photographs_are_equal_whether_decoded_in_part_or_whole(real_data):
    rng = random.Random(0)
    for path in sorted(real_data.rglob("*.jpg"), key=lambda each: -each.stat().st_size)[:24]:
        whole, image = EncodedImage(path.read_bytes()).decode(), EncodedImage(path.read_bytes())
        image.checksum, rows = zlib.crc32(path.read_bytes()), rng.randint(1, len(whole))
        assert np.array_equal(image.decode_top(rows)[:rows], whole[:rows]), path


@pytest.mark.parametrize("when", ["after the build", "zeros", "behind a flaw"])
def test_damage_below_the_box_is_caught(tmp_path, when):
    jpeg = encoded(pixels(0, 64, 256), "JPEG")
    damaged = jpeg[:-200] + b"\xff\xd9" + jpeg[-198:]
    # The first release's builds accepted these two.
    stored = {
        "zeros": jpeg[:-200] + bytes(200),
        "behind a flaw": damaged[:11] + b"\7" + damaged[12:],
    }
    source = release_of(tmp_path, stored.get(when, jpeg))
    [tar] = tmp_path.rglob("data.tar")
    tar.chmod(0o644)
    tar.write_bytes(tar.read_bytes().replace(jpeg, damaged))
    dataset = Images(**source, size=8, crop="random_resized", scale=(0.01, 0.02))
    for _ in range(10):
        with pytest.raises(SampleError, match="truncated or corrupt"):
            dataset[0]


def as_torchvision(images, mean=MEAN, std=STD):
    return (images.double() / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[
        :, None, None
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_mean_and_std_normalise(tars, dtype):
    found = draws(Images(tars, mean=MEAN, std=torch.tensor(STD), dtype=dtype), 21)["image"]
    expected = as_torchvision(draws(Images(tars), 21)["image"])
    torch.testing.assert_close(found, expected.to(dtype), atol=1e-6, rtol=torch.finfo(dtype).eps)
    assert found.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("unit", [False, True])
def test_a_transforms_result_is_normalised(tars, unit):
    def transform(image):
        return np.array(image) / 255 if unit else image

    found = draws(Images(tars, transform=transform, std=0.5, dtype=float), 4)["image"]
    torch.testing.assert_close(found, draws(Images(tars), 4)["image"] / 127.5)
    with pytest.raises(ShardyardError, match=r"gave uint8 \(1, 8, 12\), but `mean` and `std`"):
        Images(tars, transform=lambda image: image.convert("L"), mean=0.5, dtype=float)[0]
