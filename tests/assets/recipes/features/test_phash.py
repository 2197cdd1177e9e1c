"""The perceptual hash, on photographs and against SciPy's DCT."""

import io

import numpy as np
from PIL import Image, ImageEnhance
from scipy.fft import dctn
from sklearn.datasets import load_sample_images

from shardyard_assets.recipes.features.phash import perceptual_hash
from shardyard_loaders import Images
from tests.features import build
from tests.posteriors import records


def photographs():
    return list(map(Image.fromarray, load_sample_images().images))


def distance(one, other):
    hashes = (int(perceptual_hash(np.asarray(each)), 16) for each in (one, other))
    return (next(hashes) ^ next(hashes)).bit_count()


def test_the_bits_are_those_of_the_lowest_frequencies():
    for photo in photographs():
        grey = photo.convert("L").resize((64, 64), Image.Resampling.LANCZOS)
        low = dctn(np.asarray(grey, float))[:16, :16].ravel()
        bits = "".join("1" if each > np.median(low) else "0" for each in low)
        assert perceptual_hash(np.asarray(photo)) == f"{int(bits, 2):064x}"


def test_copies_are_near_and_other_photographs_are_far():
    for photo in photographs():
        photo.save(encoded := io.BytesIO(), "JPEG", quality=30)
        copies = Image.open(encoded), photo.reduce(2), ImageEnhance.Brightness(photo).enhance(1.2)
        assert all(distance(photo, copy) <= 31 for copy in copies)
    assert distance(*photographs()) > 90


def test_a_view_drops_a_copy_and_keeps_blank_images(project):
    project.data.mkdir()
    china, flower = photographs()
    blanks = {name: Image.new("RGB", (50, 30), name) for name in ("red", "white")}
    for name, image in {"a": china, "b": china.reduce(2), "c": flower, **blanks}.items():
        image.save(project.data / f"{name}.jpg")
    params = {"join": {"hashes": "features"}, "dedupe": {"by": "hashes.phash"}}
    more = {"clean": {"recipe": "view", "from": "pets", "params": params}}
    result = build(project, model="phash", more=more)
    assert result.status == 0, result.err
    hashes = records(project, "features")
    assert hashes["red"]["phash"] == hashes["white"]["phash"] == "0" * 64
    kept = Images("clean", store=project.store).table()["key"].to_pylist()
    assert kept[1:] == ["c", "red", "white"]
