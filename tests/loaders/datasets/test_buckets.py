import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardyard_loaders import Images, Join, Loader
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.reopening import reopen
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.formats.images.buckets import nearest_buckets
from tests.helpers import Project
from tests.loaders import data

BUCKETS = [(16, 16), (12, 24), (24, 12)]
SHAPES = [(30, 33), (20, 50), (45, 20), (32, 32), (12, 24), (50, 30)] * 2
EXPECTED = [0, 1, 2, 0, 1, 2] * 2


def image(n):
    return data.pixels(n, SHAPES[n][1], SHAPES[n][0])


def in_tars(folder, **options):
    data.write_tars(folder, [5, 7], lambda n: {"png": data.encoded(image(n))})
    return Images(folder, buckets=BUCKETS, **options)


def in_arrow(folder, **options):
    data.write_arrow(folder, {"image": [data.encoded(image(n)) for n in range(12)]}, shards=2)
    return Images(folder, buckets=BUCKETS, **options)


def released(folder, **options):
    project = Project(folder)
    (project.data / "train/a").mkdir(parents=True)
    for n in range(12):
        Image.fromarray(image(n)).save(project.data / f"train/a/{n:02d}.png")
    project.set_pets()
    project.build()
    return Images("pets", store=project.store, buckets=BUCKETS, **options)


sides = st.integers(1, 3000)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(sides, sides, st.lists(st.tuples(sides, sides), min_size=1, max_size=6))
def test_the_rule_is_the_nearest_log_aspect_ratio(height, width, buckets):
    distances = [abs(math.log(height / width) - math.log(h / w)) for h, w in buckets]
    [chosen] = nearest_buckets([height], [width], buckets)
    assert distances[chosen] <= min(distances) + 1e-12


def test_a_tie_takes_the_first_bucket():
    for buckets in ([(832, 1216), (1216, 832)], [(1216, 832), (832, 1216)]):
        assert not nearest_buckets(range(1, 999), range(1, 999), buckets).any()


@pytest.mark.parametrize("make", [in_tars, in_arrow, released])
def test_every_batch_has_one_bucket(make, tmp_path):
    dataset = make(tmp_path)
    keys = dataset.table(["key"])["key"].to_pylist()
    seen = []
    for batch in Loader(dataset, 3, drop_last=False, workers=0):
        numbers = list(map(keys.index, batch["key"]))
        assert {BUCKETS[EXPECTED[n]] for n in numbers} == {batch["image"].shape[2:]}
        assert batch["original_size"].tolist() == [list(SHAPES[n]) for n in numbers]
        seen += numbers
    assert sorted(seen) == list(range(12))
    info = reader_of(dataset).info
    reopened = reopen(info.identity, info.version, info.length, tmp_path / "store")
    assert reopened.buckets().ids.tolist() == EXPECTED


def test_crop_top_left_locates_the_crop(tmp_path):
    data.write_tars(tmp_path, [1], lambda n: {"png": data.encoded(data.pixels(n, 40, 12))})
    source, found = data.pixels(0, 40, 12), set()
    assert Images(tmp_path, buckets=BUCKETS)[0]["crop_top_left"].tolist() == [0, 8]
    dataset = Images(tmp_path, buckets=BUCKETS, crop="random", flip=True)
    for batch in Loader(dataset, 1, steps_per_epoch=40, workers=0):
        [[top, left]], pixels = batch["crop_top_left"].tolist(), data.as_array(batch["image"][0])
        [mirrored] = [
            step < 0 for step in (1, -1) if (source[:, ::step][:, left : left + 24] == pixels).all()
        ]
        found.add((top, left, mirrored))
    assert len(found) > 15
    assert {(t, m) for t, _, m in found} == {(0, False), (0, True)}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_orientation_decides_the_bucket(tmp_path, format):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(data.pixels(0, 50, 20)).save(file, format, exif=exif)
    data.write_tars(tmp_path, [1], lambda n: {"jpg": file.getvalue()})
    upright, stored = (Images(tmp_path, buckets=BUCKETS, exif=each)[0] for each in (True, False))
    assert (upright["image"].shape[1:], upright["original_size"].tolist()) == ((24, 12), [50, 20])
    assert (stored["image"].shape[1:], stored["original_size"].tolist()) == ((12, 24), [20, 50])


def test_draft_keeps_the_original_size(tmp_path):
    jpeg = data.encoded(np.zeros((128, 256, 3), np.uint8), "JPEG")
    data.write_tars(tmp_path, [1], lambda n: {"jpg": jpeg})
    assert Images(tmp_path, buckets=BUCKETS, draft=True)[0]["original_size"].tolist() == [128, 256]


def test_wrappers_keep_the_buckets(tmp_path):
    dataset = in_tars(tmp_path, limit=11)
    joined = Join(
        {"small": Images(tmp_path, size=4).select(range(2, 9)), "full": dataset.map(dict)}
    )
    assert reader_of(joined).buckets().ids.tolist() == EXPECTED[2:9]
    twice = reader_of(Join({"a": dataset, "b": Images(tmp_path, buckets=[(8, 9), (9, 4)])}))
    assert twice.buckets().names == ["16x16+8x9", "12x24+8x9", "24x12+9x4"]


def test_a_damaged_image_is_reported_when_it_is_read(tmp_path):
    data.write_tars(tmp_path, [3], lambda n: {"png": data.encoded(image(n)) if n else b"no"})
    dataset = Images(tmp_path, buckets=BUCKETS)
    assert dataset[1]["image"].shape == (3, 12, 24)
    with pytest.raises(SampleError, match="key '0000'"):
        dataset[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": BUCKETS, "size": 8}, "takes the place of `size`"),
        ({"buckets": []}, "must be a list of"),
        ({"buckets": (16, 16)}, "must be a list of"),
        ({"buckets": [(16, 0)]}, "must be a list of"),
        ({"buckets": [(16.5, 16)]}, "must be a list of"),
        ({"buckets": [(8, 16), (16, 32)]}, r"\(8, 16\) and \(16, 32\) have the same aspect ratio"),
    ],
)
def test_bad_buckets(tars, options, message):
    with pytest.raises(UsageError, match=message):
        Images(tars, **options)
