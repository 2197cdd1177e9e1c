"""Decoding and normalising on the loader's device.

Each test runs on the CPU, through nvImageCodec's CPU backend, and under `make test-gpu` on a GPU.
"""

import io
import json
from itertools import islice

import pytest
import torch
from PIL import Image

from shardyard_loaders import Images, Join, Loader, Mix
from shardyard_loaders.datasets.images.device_decoder import DeviceDecoder
from shardyard_loaders.pipeline import device as moving
from shardyard_store import ShardyardError
from shardyard_store.errors import SampleError
from tests.gpu import needs_gpu
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.data import encoded, pixels, write_tars

pytest.importorskip("nvidia.nvimgcodec")

RECIPE = {"size": 24, "crop": "random_resized", "flip": True, "interpolation": "bilinear"}
NORMAL = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3), "dtype": torch.float32}
TURNED = Image.Exif()
TURNED[0x0112] = 6
BASELINE = [("RGB", {}), ("RGB", {"subsampling": 0}), ("L", {}), ("RGB", {"subsampling": 1})]
OTHERS = [("RGB", {"progressive": True}), ("CMYK", {}), ("RGB", {"exif": TURNED}), ("RGB", None)]


def photo(number):
    """Of every eight, the first four are baseline JPEGs."""
    mode, options = (BASELINE + OTHERS)[number % 8]
    size = (128 + number, 96) if number % 3 else (80, 140 + number)
    image = Image.fromarray(pixels(number, 4, 3) // 2 + 64).resize(size, Image.BICUBIC)
    file = io.BytesIO()
    image.convert(mode).save(file, "PNG" if options is None else "JPEG", **options or {})
    return {"jpg": file.getvalue(), "cls": b"%d" % number}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_tars(tmp_path_factory.mktemp("photos"), [16], photo)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    return request.param


@pytest.fixture
def decoded(monkeypatch):
    """The number of JPEGs in each call of the device's decoder."""
    counts, decode = [], DeviceDecoder.decode

    def watched(self, files, boxes):
        counts.append(len(files))
        return decode(self, files, boxes)

    monkeypatch.setattr(DeviceDecoder, "decode", watched)
    return counts


def batches(dataset, size=8, **options):
    with Loader(dataset, size, **{"workers": 0} | options) as loader:
        return list(loader)


def assert_close(found, expected, device, unit=1):
    """Floats round once where uint8 rounds twice, and a GPU's decoders are not libjpeg."""
    if isinstance(expected, dict | list):
        assert len(found) == len(expected)
        for name in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(found[name], expected[name], device, unit)
    elif isinstance(expected, torch.Tensor):
        assert found.device.type == device
        assert expected.is_contiguous() or found.stride()[1:] == expected.stride()[1:]
        tolerance = unit * (2 if device == "cpu" else 8) if expected.ndim == 4 else 0
        torch.testing.assert_close(found.cpu(), expected, atol=tolerance, rtol=0)
    else:
        assert found == expected


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        (RECIPE, {"workers": 1}),
        (RECIPE | NORMAL, {"workers": 2, "backend": "threads", "repeats": 2}),
        ({"size": (20, 30), "dtype": torch.float32}, {}),
        ({"size": 24, "resize": 28, "crop": "random", "flip": True}, {}),
        (RECIPE | {"size": None, "buckets": [(16, 24), (24, 16)]}, {"drop_last": False}),
    ],
    ids=["recipe", "normalised", "centre", "random", "buckets"],
)
def test_the_device_gives_what_the_workers_would(photos, device, decoded, options, loading):
    found = batches(Images(photos, decode="gpu", **options), device=device, **loading)
    unit = 1 / 51 if "mean" in options else 1 / 255 if "dtype" in options else 1
    assert_close(found, batches(Images(photos, **options), **loading), device, unit)
    assert sum(decoded) == 8 * loading.get("repeats", 1)


def test_a_samples_pixels_do_not_depend_on_its_batch(photos, device):
    dataset = Images(photos, decode="gpu", **RECIPE, **NORMAL)
    [whole] = batches(dataset, 16, device=device)
    shares = [batches(dataset, 1, device=device, rank=n, world_size=16)[0] for n in range(16)]
    assert torch.equal(torch.cat([each["image"] for each in shares]), whole["image"])


def test_a_rank_without_samples_gets_an_empty_batch(photos, device):
    dataset = Images(photos, limit=1, decode="gpu", **RECIPE, **NORMAL)
    [batch] = batches(dataset, 2, shuffle=False, rank=1, world_size=2, device=device)
    assert (batch["image"].shape, batch["image"].dtype) == ((0, 3, 24, 24), torch.float32)


def test_a_jpeg_that_the_decoder_refuses_is_decoded_on_the_cpu(photos, monkeypatch):
    dataset, decode = Images(photos, decode="gpu", **RECIPE), DeviceDecoder._decode
    expected = batches(dataset, device="cpu")

    def refusing(self, files, boxes):
        return [each if n % 2 == 0 else None for n, each in enumerate(decode(self, files, boxes))]

    monkeypatch.setattr(DeviceDecoder, "_decode", refusing)
    assert_close(batches(dataset, device="cpu"), expected, "cpu", unit=0)


COMPOSED = {
    "select": (lambda open: open().select(range(0, 16, 2)), 4),
    "Join": (lambda open: Join({"a": open(), "b": open(size=8).select(range(16))}), 16),
    "Mix": (lambda open: Mix({"a": open(), "b": open(size=8)}), 16),
    "Mix per sample": (lambda open: Mix({"a": open(), "b": open(flip=False)}, per="sample"), 16),
}


@pytest.mark.parametrize("kind", COMPOSED)
def test_wrappers_leave_decoding_to_the_device(photos, device, decoded, kind):
    compose, count = COMPOSED[kind]

    def dataset(decode):
        return compose(lambda **own: Images(photos, decode=decode, **RECIPE | own))

    assert_close(batches(dataset("gpu"), device=device), batches(dataset("cpu")), device)
    assert sum(decoded) == count


def test_a_view_of_a_release_is_decoded_on_the_device_alone(tmp_path, device, decoded, monkeypatch):
    project = Project(tmp_path).with_pets()
    params = {"where": "label = 1", "columns": {"text": "key"}}
    project.write_catalog(
        pets={"recipe": "images", "source": "data/train"},
        dogs={"recipe": "view", "from": "pets", "params": params},
    )
    project.build("pets"), project.build("dogs")
    expected = batches(Images("dogs", store=project.store, **RECIPE), 5)
    if device == "cpu":  # a GPU may refuse images this small
        monkeypatch.delattr("simplejpeg.decode_jpeg")
    found = batches(Images("dogs", store=project.store, decode="gpu", **RECIPE), 5, device=device)
    assert [each["text"] for each in found] == [each["key"] for each in expected]
    assert sum(decoded) == 5 * len(expected) > 0


@pytest.mark.parametrize("kind", ["map", "collate_fn", "Mix"])
def test_whatever_needs_pixels_in_the_worker_gets_them_with_a_warning(photos, device, kind):
    def read(decode, **loading):
        dataset = Images(photos, decode=decode, **RECIPE, **NORMAL)
        if kind == "map":
            dataset = dataset.map(lambda item: {"image": item["image"].mul(2).contiguous()})
        elif kind == "Mix":
            dataset = Mix({"a": dataset, "b": Images(photos, **RECIPE, **NORMAL)}, per="sample")
        else:
            loading["collate_fn"] = torch.utils.data.default_collate
        return batches(dataset, **loading)

    with pytest.warns(UserWarning, match="decode='gpu' has no effect"):
        assert_close(read("gpu", device=device), read("cpu"), device, unit=0)


@pytest.mark.parametrize("joined", [False, True])
def test_a_damaged_jpeg_raises_or_gets_the_usual_substitute(tmp_path, device, joined):
    jpeg = encoded(pixels(0, 64, 64), "JPEG")
    bad = {"jpg": jpeg[:-200] + b"\xff\xd9", "cls": b"1"}
    write_tars(tmp_path, [8], lambda n: bad if n == 2 else photo(n))

    def dataset(**options):
        images = Images(tmp_path, **RECIPE, **options)
        return Join({"a": images}) if joined else images

    with pytest.raises(SampleError, match=r"key '0002': the image is truncated"):
        batches(dataset(decode="gpu"), device=device)
    found = batches(dataset(decode="gpu"), device=device, on_error="skip")
    assert_close(found, batches(dataset(), on_error="skip"), device)


def test_the_state_records_the_decoder(photos, device, recwarn):
    def loader(**options):
        return Loader(Images(photos, **RECIPE, **options), 4, workers=0, device=device)

    rest = iter(first := loader(decode="gpu"))
    next(rest)
    state = json.loads(json.dumps(first.state_dict()))
    assert state["decoder"].startswith("nvImageCodec 0.")
    assert "decoder" not in loader().state_dict()
    (resumed := loader(decode="gpu")).load_state_dict(state)
    assert not recwarn
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip(resumed, rest, strict=True))
    with pytest.warns(UserWarning, match="decoded by nvImageCodec.*this loader's are by the work"):
        (other := loader()).load_state_dict(state)
    assert data.keys(other) == data.keys(islice(loader(), 1, None))


def test_the_loader_needs_a_device(photos):
    with pytest.raises(ShardyardError, match=r"device=None. Pass device='cuda'"):
        Loader(Join({"a": Images(photos, size=8, decode="gpu")}), 4)


@pytest.mark.parametrize("transform", [None, lambda image: image.rotate(90)])
@pytest.mark.parametrize("per", ["batch", "sample"])
def test_uint8_is_copied_and_normalised_on_the_device(photos, monkeypatch, per, transform):
    copied, on_device = [], moving._on_device

    def watched(batch, device, copy):  # `meta` holds no values, so this computes on the CPU
        return on_device(batch, torch.device("cpu"), lambda each: copied.append(each) or each)

    images = Images(photos, **RECIPE, **NORMAL | {"dtype": torch.bfloat16}, transform=transform)
    mix = Mix({"a": images, "b": images}, per=per)
    [batch, *_] = batches(mix, device="meta")
    assert (batch["image"].is_meta, batch["image"].dtype) == (True, torch.bfloat16)
    monkeypatch.setattr(moving, "_on_device", watched)
    assert_close(batches(mix, device="meta", workers=1), batches(mix), "cpu", unit=0)
    expected = torch.bfloat16 if transform and per == "sample" else torch.uint8
    assert {each.dtype for each in copied if each.ndim == 4} == {expected}


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_normalises_to_the_bits_of_the_cpu(photos, dtype):
    images = Images(photos, **RECIPE, **NORMAL | {"dtype": dtype})
    assert_close(batches(images, device="cuda", workers=1), batches(images), "cuda", unit=0)
