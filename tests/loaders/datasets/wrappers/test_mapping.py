import json
import random

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from shardyard_loaders import Images, Loader, Records, SkipSample
from shardyard_store.errors import SampleError, UsageError
from tests.loaders import data
from tests.loaders.conformance import check_conformance
from tests.loaders.records import build_records


def draws(item):
    return item | {"draws": [*item.get("draws", []), random.random(), np.random.rand(), rand()]}


def rand():
    return torch.rand(()).item()


def skip_some(item):
    if item["label"] % 3 == 0 or random.random() < 0.2:
        raise SkipSample("too dark")
    return draws(item)


def test_exact_with_skipped_samples(images):
    check_conformance(images.map(skip_some), on_error="raise")


def test_a_skipped_sample_is_replaced_and_counted(images, caplog):
    def odd_only(item):
        if item["label"] % 2 == 0:
            raise SkipSample
        return {"label": item["label"]}

    loader = Loader(images.map(odd_only).map(dict), 21, workers=0, shuffle=False)
    [batch] = loader
    assert batch["label"][1::2].tolist() == list(range(1, 21, 2))
    assert all(label % 2 for label in batch["label"].tolist())
    assert batch["key"] == [f"{label:04d}" for label in batch["label"].tolist()]
    assert loader.stats.skipped == 11
    assert "0.tar, key '0000': it was skipped" in caplog.text
    with pytest.raises(SkipSample, match="key '0002'"):
        images.map(odd_only).by_key("0002")


def test_a_transform_may_skip_too(tars):
    def picky(image):
        if random.random() < 0.5:
            raise SkipSample
        return image

    loader = Loader(Images(tars, transform=picky), 21, workers=0)
    assert len(next(iter(loader))["key"]) == 21
    assert 0 < loader.stats.skipped < 21


def test_every_function_has_its_own_randomness(tars):
    images = Images(tars, transform=lambda image: torch.rand((), dtype=torch.float32))
    before = random.getstate(), torch.get_rng_state()
    [batch] = Loader(images.map(draws).select(range(20)).map(draws), 20, workers=0)
    values = [*batch["image"].tolist(), *(value for row in batch["draws"] for value in row)]
    assert len(set(values)) == 20 * 7
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_an_undecodable_sample_follows_on_error(tmp_path):
    data.write_tars(tmp_path, [6], lambda n: data.labelled(n) | ({"png": b"no"} if n == 4 else {}))
    dataset = Images(tmp_path).map(dict)
    with pytest.raises(SampleError, match="key '0004'") as raised:
        list(Loader(dataset, 6, workers=0))
    assert str(raised.value).count("on_error") == 1
    loader = Loader(dataset, 6, workers=0, on_error="skip")
    assert "0004" not in data.flat_keys(loader)
    assert loader.stats.skipped == 1


def test_bad_functions(images):
    def load(function):
        list(Loader(images.map(function), 4, shuffle=False, workers=1))

    with pytest.raises(UsageError, match="map takes a function"):
        images.map(None)
    with pytest.raises(KeyError, match=r"(?s)caption.*`map` raised this on the key '0000' of"):
        load(lambda item: item["caption"])
    with pytest.raises(UsageError, match=r"gave a NoneType for '0000', not a dict.*SkipSample"):
        load(lambda item: None)

    def skip_all(item):
        raise SkipSample("too dark")

    with pytest.raises(SampleError, match=r"key '0000': too dark. 100 substitutes"):
        load(skip_all)


def test_a_ragged_field_stays_listed_until_it_is_padded(tmp_path):
    records = Records("things", store=build_records(tmp_path).store).select(range(6, 10))

    def nested(item):
        return {"inner": {"same": item["ragged"]}, "padded": item["ragged"].clone()}

    [batch] = Loader(records.map(nested).map(dict), 4, workers=0)
    assert [tuple(each.shape) for each in batch["inner"]["same"]] == [(4, 2)] * 4
    assert isinstance(batch["inner"]["same"], list)
    assert batch["padded"].shape == (4, 4, 2)


def random_view(image, side, least, most):
    height, width = (int(n * random.uniform(least, most) ** 0.5) for n in image.shape[1:])
    top, left = (
        random.randint(0, image.shape[1] - height),
        random.randint(0, image.shape[2] - width),
    )
    crop = image[None, :, top : top + height, left : left + width]
    return interpolate(crop, side, mode="bicubic", antialias=True)[0]


def multi_crop(item):
    return {
        "global": torch.stack([random_view(item["image"], 16, 0.4, 1) for _ in range(2)]),
        "local": torch.stack([random_view(item["image"], 8, 0.05, 0.4) for _ in range(8)]),
    }


def test_dino_multi_crop(tmp_path):
    data.write_tars(tmp_path, [9], lambda n: data.labelled(n, 40 + n, 50 - n))
    dataset = Images(tmp_path).map(multi_crop)
    [batch] = Loader(dataset, 9, workers=1)
    assert (batch["global"].shape, batch["local"].shape) == ((9, 2, 3, 16, 16), (9, 8, 3, 8, 8))
    assert not torch.equal(batch["global"][:, 0], batch["global"][:, 1])
    check_conformance(dataset)


def crop_with_boxes(item, side=32):
    top, left = (random.randint(0, n - side) for n in item["image"].shape[1:])
    boxes = torch.tensor(json.loads(item["json"])["boxes"]).view(-1, 4)
    boxes = (boxes - torch.tensor([left, top, left, top])).clamp(0, side)
    boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    if not len(boxes):
        raise SkipSample("no box is left")
    return {"image": item["image"][:, top : top + side, left : left + side], "boxes": boxes}


def test_boxes_follow_a_crop(tmp_path):
    def sample(n):
        image = np.zeros((60, 70 + n, 3), np.uint8)
        boxes = [[20, 12, 26, 18], [24, 20, 30, 28]][: 1 + n % 2]
        for left, top, right, bottom in boxes:
            image[top:bottom, left:right] = 255
        return {"png": data.encoded(image), "json": json.dumps({"boxes": boxes}).encode()}

    dataset = Images(data.write_tars(tmp_path, [16], sample), columns=["json"]).map(crop_with_boxes)
    loader = Loader(dataset, 16, workers=1)
    [batch] = loader
    assert {len(each) for each in batch["boxes"]} == {1, 2}
    assert loader.stats.skipped > 0
    for image, boxes in zip(batch["image"], batch["boxes"], strict=True):
        painted = torch.zeros_like(image)
        for left, top, right, bottom in boxes.tolist():
            painted[:, top:bottom, left:right] = 255
        assert torch.equal(painted, image)


def test_a_chain_restores_the_generators_once_for_a_batch(tars, monkeypatch):
    other = Images(tars, transform=lambda image: image)

    def draws(item):
        before = random.getstate()
        other[0]
        return item | {"undisturbed": before == random.getstate()}

    assert all(next(iter(Loader(other.map(dict).map(draws), 4, workers=0)))["undisturbed"])
    before, restored, restore = random.getstate(), [], random.setstate
    monkeypatch.setattr(random, "setstate", lambda state: restored.append(restore(state)))
    next(iter(Loader(other.map(dict).map(dict), 8, workers=0)))
    assert len(restored) == 1
    assert random.getstate() == before


def test_a_note_escapes_the_key(tmp_path):
    data.write_tars(tmp_path, [1], prefix="a\x1b[2J")
    for dataset in (Images(tmp_path).map(lambda _: 1 / 0), Images(tmp_path, transform=len)):
        with pytest.raises((ZeroDivisionError, TypeError)) as caught:
            dataset[0]
        assert r"'a\x1b[2J0000'" in caught.value.__notes__[0]
