"""A file name or a key stays text, and forges no line."""

import logging

import pytest

from shardyard_loaders import Images, Loader
from shardyard_store.errors import SampleError
from tests.helpers import write_image
from tests.odd_images import saved
from tests.tar_samples import write_samples

NAME = "x\nforged\x1b[2K\rforged\u2028forged"
SHOWN = r"x\nforged\x1b[2K\rforged\u2028forged"


def assert_is_text(*results):
    for result in results:
        text = result.out + result.err
        assert SHOWN in text
        assert not any(line.lstrip().startswith("forged") for line in text.splitlines())
        assert "\x1b" not in text


def test_in_the_names_of_files(project):
    project.with_pets(each=2)
    folder = project.data / "train/cat"
    (folder / f"{NAME}.jpg").write_bytes(b"no picture")
    failed = project.run("build", "--no-dagster", "--engine", "inline")
    assert_is_text(failed, project.run("status"))
    assert "is 0.\n  train, cat/x" in failed.err

    (folder / f"{NAME}.doc").touch()
    project.set_pets(checks={"max_rejected": 0.5})
    built = project.run("build", "--engine", "inline")
    assert_is_text(built, project.run("status"), project.run("plan"))
    assert list(project.rejects()) == [f"cat/{NAME}.jpg"]

    write_image(project.root / NAME / "a.jpg").unlink()
    project.set_pets(source=NAME)
    assert_is_text(project.try_build(), project.run("plan"), project.run("status"))


def test_in_the_keys_of_tars(project):
    entry = {"recipe": "tars", "source": "data", "checks": {"duplicates": "warn"}}
    project.write_catalog(web=entry)
    write_samples(project.data / "0.tar", {"a": {"jpg": saved("JPEG")}})
    first = project.build()["version"]
    write_samples(project.data / "1.tar", {NAME: {"jpg": saved("JPEG")}})
    built = project.run("build", "--no-dagster", "--engine", "inline")
    status = project.run("status")
    assert_is_text(built, status, project.run("diff", f"web@{first}", "web"))
    assert "same split.\n    train: 'a' equals" in status.out


def test_in_the_traceback_of_a_function(project):
    write_samples(project.data / "0.tar", {NAME: {"txt": b"a"}})
    (project.root / "raises_its_key.py").write_text(
        "def f(sample, rng): raise ValueError(sample['key'])"
    )
    params = {"function": "raises_its_key:f"}
    project.write_catalog(words={"recipe": "records", "source": "data", "params": params})
    assert_is_text(project.try_build(), project.run("status"))


def test_in_the_loaders_errors_and_log(tmp_path, caplog):
    good = {f"a{n}": {"jpg": saved("JPEG")} for n in range(9)}
    write_samples(tmp_path / "0.tar", good | {NAME: {"jpg": b"no picture"}})
    with pytest.raises(SampleError) as error:
        Images(tmp_path)[9]
    with caplog.at_level(logging.WARNING), Loader(Images(tmp_path), 10, on_error="skip") as loader:
        list(loader)
    for message in (str(error.value), *caplog.messages[:1]):
        assert SHOWN in message
        assert message.isprintable()
    assert caplog.messages
