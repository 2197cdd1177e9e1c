import io
import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from shardyard_loaders import Images, Loader
from shardyard_store import ShardyardError
from shardyard_store.errors import SampleError
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.data import as_array, by_pillow, encoded, pixels, write_tar, write_tars


def everything(dataset, **options):
    return next(iter(Loader(dataset, len(dataset), **{"shuffle": False, "workers": 0} | options)))


def smooth(width, height):
    return np.array(Image.fromarray(pixels(1, 9, 7)).resize((width, height), Image.BILINEAR))


def test_a_release_gives_its_source_files_pixels_and_labels(tmp_path):
    project = Project(tmp_path).with_pets(splits=("train", "test"))
    version = project.build()["version"]
    dataset = Images("pets", split="test", store=project.store)
    batch = everything(dataset, workers=1)
    assert (len(dataset), dataset.version, dataset.classes) == (20, version, ["cat", "dog"])
    assert list(batch) == ["key", "image", "label"]
    assert (batch["image"].dtype, batch["label"].dtype) == (torch.uint8, torch.int64)
    for key, image, label in zip(*batch.values(), strict=True):
        source = project.data / "test" / f"{key}.jpg"
        assert np.array_equal(as_array(image), by_pillow(source.read_bytes()))
        assert dataset.classes[label] == source.parent.name


def test_real_cifar_and_coco_load_as_their_files_say(real_data, tmp_path):
    project = Project(tmp_path)
    [annotations] = (real_data / "coco").rglob("captions_val*.json")
    project.write_catalog(
        cifar={"recipe": "images", "source": f"{real_data}/cifar10/train"},
        coco={"recipe": "images", "source": str(annotations)},
    )
    project.build("cifar")
    project.build("coco")
    cifar = Images("cifar", store=project.store)
    files = {f"{p.parent.name}/{p.stem}": p for p in (real_data / "cifar10/train").glob("*/*")}
    batch = everything(cifar, workers=1)
    assert sorted(batch["key"]) == sorted(files)
    for key, image, label in zip(*batch.values(), strict=True):
        assert np.array_equal(as_array(image), by_pillow(files[key].read_bytes()))
        assert cifar.classes[label] == files[key].parent.name
    batch = everything(Images("coco", store=project.store, size=32))
    captions = [each["caption"] for each in json.loads(annotations.read_text())["annotations"]]
    assert sorted(t.strip() for ts in batch["texts"] for t in ts) == sorted(
        map(str.strip, captions)
    )
    assert batch["text"] == [texts[0] for texts in batch["texts"]]


def test_raw_images_and_label_vectors(tmp_path):
    vectors = np.eye(3, dtype=np.float32)
    samples = {
        f"{n}": {"image.npy": encoded(pixels(n), "NPY"), "npy": encoded(vectors[n], "NPY")}
        for n in range(3)
    }
    samples["2"]["image.npy"] = encoded(np.asfortranarray(pixels(2)), "NPY")
    tables = {"task": "multilabel", "classes": list("abc")}
    data.write_release(tmp_path, "raw", [{}, samples, {}], tables)
    for size in (None, (8, 12)):
        batch = everything(Images("raw", store=tmp_path, size=size))
        assert all(np.array_equal(as_array(batch["image"][n]), pixels(n)) for n in range(3))
        assert torch.equal(batch["label"], torch.eye(3))
    # As many bytes as the frame has, but another shape: it must be resized, not poured in.
    turned = everything(Images("raw", store=tmp_path, size=(12, 8)))["image"][0]
    expected = np.array(Image.fromarray(pixels(0)).resize((18, 12), Image.BICUBIC))[:, 5:13]
    assert np.abs(as_array(turned).astype(int) - expected).max() <= 2


@pytest.mark.parametrize(
    ("stored", "size", "resized", "corner"),
    [
        ((500, 375), 256, (341, 256), (42, 0)),
        ((375, 500), 224, (224, 298), (0, 37)),
        ((20, 30), 64, (64, 96), (0, 16)),
        ((100, 100), (20, 50), (50, 50), (0, 15)),
        ((64, 67), 64, (64, 67), (0, 2)),
    ],
)
def test_size_is_a_bicubic_resize_and_a_centre_crop(tmp_path, stored, size, resized, corner):
    jpeg = encoded(smooth(*stored), "JPEG")
    image = Images(write_tar(tmp_path / "0.tar", {"a.jpg": jpeg}), size=size)[0]["image"]
    (height, width), (left, top) = size if isinstance(size, tuple) else (size, size), corner
    expected = np.array(Image.open(io.BytesIO(jpeg)).resize(resized, Image.BICUBIC))
    expected = expected[top : top + height, left : left + width]
    assert np.abs(as_array(image).astype(int) - expected).max() <= 2


@pytest.mark.parametrize(
    ("stored", "resized", "corner"),
    [
        ((500, 375), (341, 256), (58, 16)),
        ((224, 224), (256, 256), (16, 16)),
        ((256, 300), (256, 300), (16, 38)),
    ],
)
@pytest.mark.parametrize("draft", [False, True])
def test_resize_gives_imagenets_evaluation_crop(tmp_path, stored, resized, corner, draft):
    jpeg = encoded(smooth(*stored), "JPEG")
    write_tar(tmp_path / "0.tar", {"a.jpg": jpeg})
    whole = Image.fromarray(by_pillow(jpeg)).resize(resized, Image.BILINEAR)
    expected = np.array(whole.crop((*corner, corner[0] + 224, corner[1] + 224)), int)
    dataset = Images(tmp_path, resize=256, size=224, interpolation="bilinear", draft=draft)
    assert np.abs(as_array(dataset[0]["image"]) - expected).max() <= 2


def test_random_crops_and_flips_reach_every_window(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": encoded(pixels(0))})
    windows = [pixels(0)[:, left : left + 8] for left in range(5)]
    expected = {each.tobytes() for window in windows for each in (window, window[:, ::-1])}
    loader = Loader(
        Images(tar, size=8, crop="random", flip=True), 1, steps_per_epoch=150, workers=0
    )
    assert {as_array(batch["image"][0]).tobytes() for batch in loader} == expected


def test_a_jpeg_decoded_in_place_is_flipped_whole(tmp_path):
    jpeg = encoded(pixels(0, 16, 16), "JPEG")
    dataset = Images(write_tar(tmp_path / "0.tar", {"a.jpg": jpeg}), size=16, flip=True)
    found = {as_array(dataset[0]["image"]).tobytes() for _ in range(40)}
    assert found == {by_pillow(jpeg).tobytes(), by_pillow(jpeg)[:, ::-1].tobytes()}


@pytest.mark.parametrize("dtype", [torch.float32, "float32", float, np.float32, torch.bfloat16])
def test_floats_are_what_to_tensor_gives(tars, dtype):
    expected = torch.from_numpy(np.stack([pixels(n) for n in range(21)])).permute(0, 3, 1, 2) / 255
    found = everything(Images(tars, dtype=dtype))["image"]
    assert found.dtype == (dtype if dtype is torch.bfloat16 else torch.float32)
    assert torch.equal(found, expected.to(found.dtype))


def test_draft_is_close_but_not_equal(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.jpg": encoded(smooth(520, 400), "JPEG", quality=95)})
    full, draft = (Images(tar, size=64, draft=each)[0]["image"].float() for each in (False, True))
    assert 0 < (full - draft).abs().mean() < 2


def test_exif_orientation_is_applied_unless_turned_off(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = encoded(pixels(0), "JPEG", exif=exif)
    tar = write_tar(tmp_path / "0.tar", {"a.jpg": jpeg})
    assert np.array_equal(as_array(Images(tar)[0]["image"]), np.rot90(by_pillow(jpeg), -1))
    assert np.array_equal(as_array(Images(tar, exif=False)[0]["image"]), by_pillow(jpeg))


@pytest.mark.parametrize(
    "finish", [lambda im: im, np.array, lambda im: torch.from_numpy(np.array(im)).permute(2, 0, 1)]
)
def test_a_transform_gets_a_pil_image_and_may_give_any_kind(tars, finish):
    def transform(image):
        assert (image.mode, image.size) == ("RGB", (8, 8))
        return finish(image.rotate(180))

    expected = torch.from_numpy(pixels(3)[::-1, 9:1:-1].copy()).permute(2, 0, 1)
    assert torch.equal(Images(tars, size=8, transform=transform)[3]["image"], expected)
    as_float = Images(tars, size=8, transform=transform, dtype=torch.float32)
    assert torch.equal(as_float[3]["image"], expected / 255)


def test_a_transform_gets_fresh_randomness_and_leaves_the_callers_alone(tars):
    def draws(_=None):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    def seed():
        random.seed(1), np.random.seed(2), torch.manual_seed(3)

    loader = Loader(Images(tars, transform=draws), 21, shuffle=False, workers=0)
    seed()
    found, after = torch.cat([batch["image"] for _ in range(2) for batch in loader]), draws()
    assert len(found.unique()) == 2 * 21 * 3
    seed()
    assert torch.equal(after, draws())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transforms_own_error_is_never_skipped(tars, workers):
    loader = Loader(Images(tars, transform=lambda _: 1 / 0), 4, workers=workers, on_error="skip")
    with pytest.raises(ZeroDivisionError) as caught:
        next(iter(loader))
    assert "on the key '00" in caught.value.__notes__[0]


def test_columns_select_and_rename(tmp_path):
    members = {"a.left.png": encoded(pixels(1)), "a.png": encoded(pixels(2)), "a.cls": b" 7\n"}
    members |= {"a.json": b"{}", "a.txt": "Zoë\r\nrests\n".encode(), "a.npy": b"an embedding"}
    tar = write_tar(tmp_path / "0.tar", members)
    item = Images(tar)[0]
    assert item.keys() == {"key", "image", "label", "text", "texts"}
    assert (item["label"], item["text"], item["texts"]) == (7, "Zoë\r\nrests", ["Zoë", "rests"])
    assert Images(tar, columns=[])[0].keys() == {"key", "image"}
    item = Images(tar, columns={"image": "left.png", "meta": "json"})[0]
    assert (list(item), item["meta"]) == (["key", "image", "meta"], b"{}")
    assert np.array_equal(as_array(item["image"]), pixels(1))
    with pytest.raises(ShardyardError, match=r"no member or column 'jsn'. Did you mean 'json'"):
        Images(tar, columns=["label", "jsn"])


def test_images_of_different_sizes_need_a_size(tmp_path):
    write_tars(tmp_path, [2], lambda n: data.labelled(n, 12 + n))
    with pytest.raises(ShardyardError, match=r"0.tar.*'0001' is 13x8.*'0000'.*12x8. Pass size="):
        everything(Images(tmp_path), on_error="skip")
    with pytest.raises(ShardyardError, match=r"transform gave uint8 \(3, 8, 13\) for '0001'"):
        everything(Images(tmp_path, transform=lambda image: image))


BAD_SAMPLES = {
    "truncated or corrupt": {"jpg": encoded(pixels(0, 64, 64), "JPEG")[:-200], "cls": b"1"},
    "empty": {"png": b"", "cls": b"1"},
    "no image member": {"cls": b"1"},
    "'cls' is missing": {"png": encoded(pixels(0))},
    "'cls' is no label": {"png": encoded(pixels(0)), "cls": b"cat"},
    "not uint8": {"image.npy": encoded(np.zeros((8, 12, 3)), "NPY"), "cls": b"1"},
}


@pytest.mark.parametrize("cause", BAD_SAMPLES)
def test_a_bad_sample_raises_with_shard_and_key_or_is_replaced(tmp_path, cause, caplog):
    write_tars(tmp_path, [3, 3], lambda n: BAD_SAMPLES[cause] if n == 4 else data.labelled(n))
    dataset = Images(tmp_path, size=(8, 12))
    loader = Loader(dataset, 2, shuffle=False, workers=1)
    batches = iter(loader)
    assert next(batches)["key"] + next(batches)["key"] == ["0000", "0001", "0002", "0003"]
    for _ in range(2):  # asking again must not look like the epoch's end
        with pytest.raises(SampleError, match=f"1.tar, key '0004': .*{cause}.*on_error='skip'"):
            next(batches)

    loader = Loader(dataset, 6, shuffle=False, workers=1, on_error="skip")
    [batch] = loader
    assert batch["key"][:4] + batch["key"][5:] == ["0000", "0001", "0002", "0003", "0005"]
    substitute = int(batch["key"][4])
    assert batch["label"][4] == substitute != 4
    assert np.array_equal(as_array(batch["image"][4]), pixels(substitute))
    assert loader.stats.skipped == 1
    assert "key '0004'" in caplog.text


def test_skipping_gives_up_where_nothing_decodes(tmp_path):
    write_tars(tmp_path, [3], lambda n: {"png": b"no"})
    with pytest.raises(SampleError, match="dataset as a whole"):
        everything(Images(tmp_path), on_error="skip")


def test_a_sliver_is_not_blown_up_to_gigabytes(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": encoded(pixels(0, 60_000, 1))})
    with pytest.raises(SampleError, match="resized to 15360000x256"):
        Images(tar, size=256)[0]


def test_bytes_that_cannot_be_read_are_never_skipped(tmp_path):
    project = Project(tmp_path).with_pets()
    project.build()
    opened, tar = Images("pets", store=project.store), project.shard_files()[0]
    everything(opened)
    tar.write_bytes(tar.read_bytes()[:1000])
    for dataset in (opened, Images("pets", store=project.store)):
        with pytest.raises(ShardyardError, match=f"{tar} has changed, or was damaged"):
            everything(dataset, on_error="skip")
    dataset = Images("pets", store=project.store)
    shutil.rmtree(tar.parent)
    with pytest.raises(ShardyardError, match=r"part of pets@.*collected"):
        everything(dataset, on_error="skip")


def test_torchs_own_dataloader_takes_it(images):
    [batch] = torch.utils.data.DataLoader(images, batch_size=21, num_workers=1)
    assert batch["label"].tolist() == list(range(21))
    assert torch.equal(batch["image"], everything(images)["image"])
    for index in (21, -22):
        with pytest.raises(IndexError):
            images[index]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must"),
        ({"size": (1, 2, 3)}, "size must"),
        ({"size": "32"}, "size must .* not '32'"),
        ({"resize": 256}, "`resize` needs `size`"),
        ({"resize": 224, "size": 256}, "size=256 cannot be cropped from resize=224"),
        ({"resize": 9, "size": 8, "crop": "random_resized"}, "Leave `resize` out"),
        ({"crop": "centre"}, "crop must.*'center'"),
        ({"crop": "random"}, "needs a size"),
        ({"crop": "random_resized"}, "crop='random_resized' needs a size"),
        ({"size": 8, "scale": (0.5, 1)}, "need crop='random_resized'"),
        ({"size": 8, "crop": "random_resized", "scale": (8, 100)}, "scale must.*high <= 1"),
        ({"size": 8, "crop": "random_resized", "ratio": (2, 1)}, "ratio must"),
        ({"size": 8, "crop": "random_resized", "ratio": 1}, "ratio must"),
        ({"interpolation": "nearest"}, "interpolation must"),
        ({"mean": 0.5}, "need a floating dtype"),
        ({"mean": (0.5, 0.5), "dtype": float}, "mean must"),
        ({"mean": (123.7, 116.3, 103.5), "dtype": float}, "Divide it and std by 255"),
        ({"std": float("nan"), "dtype": float}, "std must"),
        ({"std": (1, 0, 1), "dtype": float}, "std must be positive"),
        ({"decode": "cuda"}, "decode must"),
        ({"decode": "gpu"}, "decode='gpu' needs a size"),
        ({"decode": "gpu", "size": 8, "transform": abs}, "`transform` works on the CPU"),
        ({"dtype": torch.int32}, "dtype must"),
        ({"limit": 0}, "limit must"),
        ({"transform": "flip"}, "transform must"),
        ({"split": "val"}, "no subfolder 'val'"),
    ],
)
def test_wrong_arguments_are_named(tars, options, message):
    with pytest.raises(ShardyardError, match=message):
        Images(tars, **options)
