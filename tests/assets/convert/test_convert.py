import inspect
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardyard_assets import convert
from shardyard_assets.convert import (
    PIL_to_bytes,
    convert_dataset,
    convert_retrieval_dataset,
    path_to_bytes,
)
from shardyard_store import ShardyardError
from tests.assets.recipes.images.sources.building import (
    PETS,
    encoded,
    picture,
    pixels,
    read_tar,
    snapshot,
    write_pets,
)
from tests.assets.recipes.images.sources.test_caption_files import write_coco
from tests.assets.recipes.images.test_images_recipe import odd_images, upright  # noqa: F401
from tests.helpers import REPOSITORY, run_cli, write_image


class Named(list):
    def __init__(self, pairs, classes=("cat", "dog"), templates=("a {c}",)):
        super().__init__(pairs)
        self.classes, self.templates = classes, templates


def pairs(count):
    return [(encoded(n), n % 2) for n in range(count)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def members(out, split="test"):
    count = int((out / split / "nshards.txt").read_text())
    return {k: v for n in range(count) for k, v in read_tar(out / split / f"{n}.tar").items()}


def python(code, **environment):
    command = [sys.executable, "-c", code]
    options = {"cwd": REPOSITORY, "env": os.environ | environment, "capture_output": True}
    return subprocess.run(command, text=True, **options)


def test_signatures_and_flags_are_the_originals():
    defaults = {"transform": None, "image_format": "webp", "max_count": 10_000}
    defaults |= {"max_size": 1_000_000_000, "verbose": True}
    assert convert_retrieval_dataset.__kwdefaults__ == defaults
    assert convert_dataset.__kwdefaults__ == defaults | {"multilabel": False}
    assert list(inspect.signature(convert_dataset).parameters)[:3] == [
        "dataset",
        "split",
        "output_folder",
    ]
    flags = convert.get_parser_args(["-d", "x", "-o", "y"])
    assert (flags.split, flags.dataset_root, flags.image_format) == ("test", "data", "webp")


def test_the_layout_and_the_same_bytes_twice(out, tmp_path, capsys):
    dataset = Named((picture(n), n % 2) for n in range(40))
    for folder in (out, tmp_path / "again"):
        convert_dataset(dataset, "test", folder, transform=PIL_to_bytes("webp"), max_count=15)
    assert "--num_workers 3" in capsys.readouterr().out
    files = snapshot(out)
    assert files == snapshot(tmp_path / "again")
    assert {name: text for name, text in files.items() if name.endswith(".txt")} == {
        "classnames.txt": b"cat\ndog\n",
        "zeroshot_classification_templates.txt": b"a {c}\n",
        "test/nshards.txt": b"3\n",
    }
    found = members(out)
    assert list(found) == [f"s{n:07d}.{suffix}" for n in range(40) for suffix in ("cls", "webp")]
    for n, (image, label) in enumerate(dataset):
        assert np.array_equal(pixels(found[f"s{n:07d}.webp"]), image)
        assert found[f"s{n:07d}.cls"] == b"%d" % label


def test_bytes_pass_through_and_shards_overshoot(out):
    with pytest.warns(UserWarning, match="no image in a known format"):
        convert_dataset([(b"x" * 400, 1)] * 6, "test", out, max_size=1000)
    assert [len(read_tar(out / f"test/{n}.tar")) for n in (0, 1)] == [6, 6]


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 150)
)
def test_shards_roll_as_webdatasets_do(tmp_path_factory, sizes, max_count, max_size):
    import webdataset

    folder = tmp_path_factory.mktemp("roll")
    dataset = [(b"\xff\xd8\xff" + bytes(size), size) for size in sizes]
    convert_dataset(dataset, "test", folder, max_count=max_count, max_size=max_size, verbose=False)
    limits = {"maxcount": max_count, "maxsize": max_size, "verbose": 0}
    with webdataset.ShardWriter(f"{folder}/%d.tar", **limits) as sink:
        for n, (image, label) in enumerate(dataset):
            sink.write({"__key__": f"s{n:07d}", "jpg": image, "cls": label})
    theirs = {path.name: read_tar(path) for path in folder.glob("*.tar")}
    assert {path.name: read_tar(path) for path in folder.glob("test/*.tar")} == theirs


@pytest.mark.parametrize("image_format", ["webp", "png", "jpg", "jpeg"])
def test_odd_images_are_encoded_rightly(out, odd_images, image_format):  # noqa: F811
    files = [path for path in odd_images.iterdir() if path.suffix not in (".md", ".pillow")]
    dataset = ((Image.open(path), 0) for path in files)
    convert_dataset(dataset, "test", out, transform=PIL_to_bytes(image_format))
    found, suffix = members(out), image_format.replace("jpeg", "jpg")
    for n, path in enumerate(files):
        expected = upright(path)
        if suffix == "jpg":
            Image.fromarray(expected).save(file := io.BytesIO(), "JPEG")
            expected = pixels(file.getvalue())
        assert np.array_equal(pixels(found[f"s{n:07d}.{suffix}"]), expected), path.name


@pytest.mark.parametrize("kind", [str, Path])
def test_files_are_copied_under_the_suffix_of_their_content(out, tmp_path, kind):
    made = {
        "a.JPEG": "JPEG",
        "b.jpe": "JPEG",
        "c": "PNG",
        "d.jpg": "PNG",
        "e.tif": "TIFF",
        "f.gif": "GIF",
    }
    for name, image_format in made.items():
        picture().save(tmp_path / name, image_format)
    convert_dataset(
        [(kind(tmp_path / name), 0) for name in made], "test", out, transform=path_to_bytes
    )
    images = {name: data for name, data in members(out).items() if not name.endswith("cls")}
    assert [name[9:] for name in images] == ["jpg", "jpg", "png", "png", "webp", "webp"]
    assert list(images.values())[:4] == [(tmp_path / name).read_bytes() for name in list(made)[:4]]
    assert np.array_equal(pixels(images["s0000004.webp"]), picture())


def test_iterables_are_written_once_even_if_they_reuse_their_image(out):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            canvas = picture()
            for n in range(30):
                canvas.paste(picture(n))
                yield canvas, n

    convert_dataset(Stream(), "test", out, transform=PIL_to_bytes("png"))
    images = [data for name, data in members(out).items() if name.endswith("png")]
    assert [np.array_equal(pixels(x), picture(n)) for n, x in enumerate(images)] == [True] * 30


def test_labels_of_python_numpy_and_torch(out):
    values = [1, np.int64(1), np.array([1]), torch.tensor(1), torch.tensor([1.0]), True]
    convert_dataset([(encoded(), value) for value in values], "test", out)
    assert [data for name, data in members(out).items() if name.endswith("cls")] == [b"1"] * 6
    vectors = [[0, 1], np.array([False, True]), torch.tensor([0.0, 1.0])]
    convert_dataset(Named((encoded(), each) for each in vectors), "test", out, multilabel=True)
    stored = [np.load(io.BytesIO(x)) for name, x in members(out).items() if name.endswith("npy")]
    assert [(each.dtype, each.tolist()) for each in stored] == [(np.float32, [0, 1])] * 3
    assert (out / "dataset_type.txt").read_text() == "multilabel\n"


def test_captions_and_class_names_keep_their_lines(out):
    texts = [["a\nb", "c\r\nd", "e\u2028f"], "a bare string"]
    convert_retrieval_dataset(Named((encoded(), each) for each in texts), "test", out)
    stored = [x.decode().splitlines() for name, x in members(out).items() if name.endswith("txt")]
    assert stored == [["a\\nb", "c\\nd", "e\\nf"], ["a bare string"]]
    assert set(snapshot(out)) == {"dataset_type.txt", "test/0.tar", "test/nshards.txt"}
    convert_dataset(Named(pairs(2), classes=["two\nlines", "dog"]), "test", out)
    assert (out / "classnames.txt").read_text().splitlines() == ["two\\nlines", "dog"]


@pytest.mark.parametrize(
    ("last", "options", "words"),
    [
        ((encoded(), -1), {}, "Sample 3: its label -1 is out of range"),
        ((encoded(), 999), {}, "999 is out of range for 2 classes"),
        ((encoded(), "cat"), {}, "'cat' is no class number"),
        ((encoded(), 0.5), {}, "nor a whole number"),
        ((encoded(), [0, 1]), {}, "multilabel is not set"),
        ((encoded(), 0), {"multilabel": True}, "not a 0 or 1 for each of 2 classes"),
        ((encoded()[:60], 0), {"transform": PIL_to_bytes("png")}, "Sample 3: the image is"),
        (("gone.jpg", 0), {}, "Cannot read gone.jpg"),
        ((__file__, 0), {}, "test_convert.py.: the image is damaged"),
        (encoded(), {}, "no pair"),
        ((encoded(), 0), {"image_format": "tiff"}, "no image format 'tiff'"),
        ((encoded(), 0), {"max_size": 0}, "max_size should be"),
    ],
)
def test_a_failure_leaves_the_earlier_output(out, last, options, words):
    convert_dataset(Named(pairs(2)), "test", out)
    before = snapshot(out)
    with pytest.raises(ShardyardError, match=words):
        convert_dataset(Named([*pairs(3), last]), "test", out, max_count=1, **options)
    assert snapshot(out) == before


def test_nothing_to_convert_writes_nothing(out):
    with pytest.raises(ShardyardError, match="no samples"):
        convert_dataset([], "test", out)
    assert not out.exists()


def test_a_rerun_leaves_no_surplus_and_spares_other_splits(out):
    convert_retrieval_dataset([(encoded(), "a")] * 5, "test", out, max_count=1)
    (out / "test/notes.txt").write_text("mine")
    convert_dataset(Named(pairs(2)), "test", out)
    before = snapshot(out)
    assert {name for name in before if "name" not in name and "zero" not in name} == {
        "test/0.tar",
        "test/nshards.txt",
        "test/notes.txt",
    }
    convert_dataset(pairs(3), "train", out)
    assert snapshot(out).items() > before.items()
    with pytest.raises(ShardyardError, match="test is for another task"):
        convert_retrieval_dataset([(encoded(), "a")], "train", out)
    with pytest.raises(ShardyardError, match="test has other classes"):
        convert_dataset(Named(pairs(2), classes=["dog", "cat"]), "train", out)


def test_it_needs_no_dagster_torch_or_utf8_locale_and_clears_up_after_a_kill(out):
    code = f"""
import os, sys
from shardyard_assets.convert import convert_dataset
assert not {{"dagster", "torch"}} & set(sys.modules)
class Pets:
    classes = ["\\u732b"]
    def __init__(self, fatal): self.fatal = fatal
    def __iter__(self):
        yield from [({encoded()!r}, 0)] * 3
        if self.fatal: os.kill(os.getpid(), 9)
convert_dataset(Pets(False), "test", "{out}")
convert_dataset(Pets(True), "test", "{out}", max_count=1)
"""
    done = python(code, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert (out / "classnames.txt").read_bytes() == "猫\n".encode()
    assert sorted(os.listdir(out / "test")) == ["0.tar", "nshards.txt"]
    convert_dataset(pairs(1), "test", out)
    assert os.listdir(out) == ["test"]


def command(source, out, *flags, status=0):
    result = run_cli("convert", "-d", source, "-o", out, *flags)
    assert result.status == status, result.err
    return result.out + result.err


def test_the_command_on_splits_that_lack_a_class(out, tmp_path):
    write_pets(tmp_path / "pets/train"), write_image(tmp_path / "pets/test/dog/z.jpg")
    command(tmp_path / "pets", out, "-s", "train", "--image-format", "keep", "--max-count", 2)
    assert "--num_workers 1" in command(tmp_path / "pets/{split}", out)
    kept = [data for name, data in members(out, "train").items() if not name.endswith("cls")]
    assert kept == [(tmp_path / "pets/train" / name).read_bytes() for name in PETS]
    assert members(out)["s0000000.cls"] == b"1"
    assert np.array_equal(
        pixels(members(out)["s0000000.webp"]), pixels(tmp_path / "pets/test/dog/z.jpg")
    )


def test_the_command_keeps_the_templates_of_other_splits(out, tmp_path):
    convert_dataset(Named(pairs(2), templates=["a drawing of a {c}"]), "train", out)
    before = snapshot(out)
    command(write_pets(tmp_path / "pets"), out)
    assert snapshot(out).items() > before.items()


def test_the_command_and_main_give_the_same_bytes_in_source_order(out, tmp_path, monkeypatch):
    source = write_coco(tmp_path / "coco")
    command(source, out, "--retrieval")
    assert members(out)["s0000000.txt"] == b"first \nsecond"
    monkeypatch.setattr(
        "sys.argv", ["x", "-d", str(source), "-o", str(tmp_path / "b"), "--retrieval"]
    )
    convert.main()
    assert snapshot(out) == snapshot(tmp_path / "b")


def test_the_command_lists_all_rejects_with_their_rows(out, tmp_path):
    os.truncate(write_pets(tmp_path / "pets") / "dog/c.1.jpg", 700)
    listing = tmp_path / "pets/a.csv"
    listing.write_text("file,label\ncat/a.jpg,x\ngone.jpg,x\ndog/c.1.jpg,y\n")
    message = command(listing, out, status=1)
    assert "gone.jpg: the file does not exist (line 3 of a.csv)" in message
    assert "(line 4 of a.csv)" in message
    assert not out.exists()


def test_wrong_calls(out, tmp_path):
    source = write_pets(tmp_path / "pets/test")
    assert "exclude each other" in command(source, out, "--retrieval", "--multilabel", status=2)
    assert "Did you mean 'cifar10'" in command("cifar-10", out, status=2)
    assert "folder's name" in command(source, out, "-s", "../x", status=2)
    assert "holds the source" in command(source, source.parent, status=2)
    assert "within the source" in command(source, source / "out", status=2)
    assert not (source / "out").exists()


def test_text_in_a_code_page_is_warned_of_until_its_encoding_is_named(tmp_path):
    write_image(tmp_path / "pets/a.jpg")
    (tmp_path / "pets/metadata.csv").write_bytes("file_name,label\na.jpg,żółw\n".encode("cp1250"))
    command = ["convert", "-d", tmp_path / "pets", "-o"]
    assert "pass --encoding" in run_cli(*command, tmp_path / "guessed").out
    named = run_cli(*command, tmp_path / "named", "--encoding", "cp1250")
    assert "encoding" not in named.out.replace(str(tmp_path), "")
    assert (tmp_path / "named/classnames.txt").read_text().split() == ["żółw"]
    assert run_cli(*command, tmp_path / "wrong", "--encoding", "polish").status == 2
