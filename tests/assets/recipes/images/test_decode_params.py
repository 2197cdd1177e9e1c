"""Deep and flawed images, from the catalog to the loader."""

import imagecodecs
import numpy as np
import pytest

from shardyard_assets.convert import PIL_to_bytes
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.tar_samples import locate, thumbnail
from shardyard_loaders import Images
from shardyard_store.errors import SampleError
from shardyard_store.formats.images.decoding import warn_of_guessed_range
from shardyard_store.releases.shards import Reject
from tests.helpers import run_cli
from tests.odd_images import GREY, HEIC, RGB, as_rgb, by_pillow, png, saved, tiff, with_stray_bytes
from tests.tar_samples import write_samples

JPEG = saved("JPEG")
RECIPES = pytest.mark.parametrize("recipe", ["images", "tars"])


def set_source(project, recipe, files, *, max_rejected=0, **params):
    project.data.mkdir(exist_ok=True)
    if recipe == "tars":
        names = {name: name.split(".") for name in files}
        write_samples(project.data / "0.tar", {k: {s: files[n]} for n, (k, s) in names.items()})
    for name, data in files.items() if recipe == "images" else ():
        (project.data / name).write_bytes(data)
    checks = {"max_rejected": max_rejected, "duplicates": "off"}
    project.write_catalog(
        pets={"recipe": recipe, "source": "data", "params": params, "checks": checks}
    )


def loaded(project):
    data = Images("pets", store=project.store)
    items = (data[index] for index in range(len(data)))
    return {item["key"]: item["image"].permute(1, 2, 0).numpy() for item in items}


@RECIPES
def test_a_guess_is_reported_and_can_be_overridden(project, recipe):
    deep = RGB.astype(np.uint16)
    files = {"a.png": png(deep), "b.tif": tiff(deep << 4), "c.png": saved("PNG")}
    set_source(project, recipe, files)
    for _ in ("built", "reused"):
        warning = project.try_build().err
        assert "0..255 for 1, such as 'a'; 0..4095 for 1, such as 'b'" in warning
        assert "pixel_range: [0, 4095]" in warning
    assert all(np.array_equal(each, RGB) for each in loaded(project).values())
    table = Images("pets", store=project.store).table()
    assert table["assumed_max"].to_pylist() == [255, 4095, None]

    set_source(project, recipe, files, pixel_range=[0, 4095])
    assert not project.try_build().err
    found = loaded(project)
    assert all(map(np.array_equal, found.values(), [RGB // 16, RGB, RGB]))


@RECIPES
def test_accepted_stray_bytes_can_be_loaded_and_shown(project, recipe):
    files = {"a.jpg": with_stray_bytes(JPEG)}
    set_source(project, recipe, files)
    assert "accept_stray_bytes: true" in project.try_build().err
    set_source(project, recipe, files, accept_stray_bytes=True)
    project.build()
    assert np.array_equal(loaded(project)["a"], by_pillow(JPEG))
    if recipe == "images":
        assert len(project.samples()["a"]["jpg"]) - len(JPEG) in range(9)
        return
    with pytest.raises(SampleError, match="stray bytes"):
        Images(project.data)[0]

    sampler = Sampler(project.release(), "train")
    assert thumbnail(*locate(sampler, sampler.positions(1)), among=1).size == (56, 40)


@RECIPES
def test_other_formats_are_read_or_named(project, recipe):
    jxl = bytes(imagecodecs.jpegxl_encode(RGB, lossless=True, effort=1))
    files = {"a.jxl": jxl, "b.avif": saved("AVIF"), "c.jpg": HEIC, "d.png": saved("PNG")[:-12]}
    set_source(project, recipe, files, max_rejected=0.5)
    project.build()
    found = loaded(project)
    assert list(found) == ["a", "b", "d"]
    assert all(map(np.array_equal, found.values(), [RGB, by_pillow(saved("AVIF")), RGB]))
    [reason] = project.rejects().values()
    assert "HEIC" in reason


@pytest.mark.parametrize("value", [4095, [4095], [1, 0], [0, "inf"], [0, "white"]])
def test_a_wrong_range_is_a_catalog_error(project, value):
    set_source(project, "images", {"a.jpg": JPEG}, pixel_range=value)
    result = project.try_build()
    assert (result.status, "params.pixel_range" in result.err) == (2, True)


def build_python(project, items, **params):
    head = (
        "import numpy as np, torch\nfrom PIL import Image\nfrom tests.odd_images import GREY, RGB"
    )
    (project.root / "own.py").write_text(f"{head}\nload = [{', '.join(items)}]")
    entry = {"recipe": "images", "source": "python:own:load", "checks": {"duplicates": "off"}}
    project.write_catalog(pets=entry | {"params": params})
    return project.try_build()


def test_arrays_from_python_follow_the_same_rules(project):
    colour = ["RGB.astype('u2')", "RGB.astype('u2') << 4", "RGB.astype('u2') << 8", "RGB / 255"]
    colour += ["RGB.astype('f4')", "torch.tensor(RGB).permute(2, 0, 1).long()"]
    colour += ["np.dstack([RGB.astype('u2'), np.full(GREY.shape, 65535, 'u2')])"]
    grey = ["Image.fromarray(GREY.astype('i4'))", "Image.fromarray(np.float32(GREY / 255))"]
    grey += ["torch.tensor(GREY).bfloat16()"]
    result = build_python(project, colour + grey)
    assert "0..255 for 4, such as '000000000'; 0..4095 for 1" in result.err
    expected = [RGB] * len(colour) + [as_rgb(GREY)] * len(grey)
    assert [np.array_equal(*x) for x in zip(loaded(project).values(), expected, strict=True)] == [
        True
    ] * len(expected)


def test_a_range_holds_for_every_array_from_python(project):
    items = ["RGB / 127.5 - 1", "(RGB | 128) / 127.5 - 1", "RGB"]
    assert "pixel_range" in build_python(project, items).err
    assert build_python(project, items, pixel_range=[-1, 1]).status == 0
    assert all(map(np.array_equal, loaded(project).values(), [RGB, RGB | 128, RGB]))


UNKNOWN = "the image is damaged at its start, or in no known format"
CORRUPT = "the image is truncated or corrupt (as another library words it)"


@RECIPES
@pytest.mark.parametrize(
    ("data", "old_reason", "expected"),
    [
        (png(GREY.astype("u2")), None, "the pixels of x.png are corrected"),
        (png(RGB.astype("u2") << 4), None, "the pixels of x.png are corrected"),
        (tiff(np.float32(GREY / 255)), None, "the pixels of x.png are corrected"),
        (tiff(GREY.astype("i2") - 99), None, "x.png was misread, and is rejected"),
        (png(GREY.astype("u2") << 8), None, None),
        (png(RGB.astype("u2") << 8), None, None),
        (tiff(np.float32(GREY)), None, None),
        (tiff(RGB), None, None),
        (saved("PNG")[:-12], CORRUPT, "x.png was rejected, and can be read"),
        (HEIC, UNKNOWN, "the reason for rejecting x.png is corrected"),
        (with_stray_bytes(JPEG), CORRUPT, "the reason for rejecting x.png is corrected"),
        (saved("PNG")[:999], CORRUPT, None),
        (b"no picture", UNKNOWN, None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value)[:20],
)
def test_a_shard_of_the_first_release_is_stale_only_if_it_changes(
    project, recipe, data, old_reason, expected
):
    set_source(project, recipe, {"a.png": saved("PNG"), "x.png": data}, max_rejected=0.5)
    project.build()
    release = project.release()
    [shard] = release.split("train").shards
    record = release.dataset.record(shard.id, shard.fingerprint)
    reason = f"key 'x': {old_reason}" if recipe == "tars" else old_reason
    rejects = [Reject(key="x", source="x.png", reason=reason)] if old_reason else []
    release.dataset.add_record(record.model_copy(update={"patch": 0, "rejects": rejects}))
    assert project.stale() == ({shard.id: expected} if expected else {})
    assert (project.build()["built"], project.stale()) == (bool(expected), {})


@pytest.mark.parametrize("brightest", [5000, 65535])
def test_a_dim_image_of_16_bits_is_reported(project, brightest):
    values = GREY.astype(np.uint16)
    values[0, 0] = brightest
    set_source(project, "images", {"a.png": png(values)})
    assert "0..65535 for 1, such as 'a'" in project.try_build().err


def test_a_guess_is_reported_without_a_build(project, caplog):
    deep = RGB.astype(np.uint16) << 4
    set_source(project, "tars", {"a.png": png(deep)})
    assert "0..4095 for" in run_cli("convert", "-d", project.data, "-o", project.root / "out").out
    for read in (lambda: Images(project.data)[0], lambda: PIL_to_bytes("png")(deep)):
        warn_of_guessed_range.cache_clear(), caplog.clear()
        read(), read()
        assert caplog.text.count("0..4095") == 1
