"""Legacy dump folders: packing one, and exporting one."""

import argparse
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders import Posteriors
from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.torch_files import load_plain
from tests.helpers import write_classes
from tests.posteriors import (
    Trap,
    records,
    save_sample,
    set_dump,
    set_motion,
    write_dump,
    write_encoder,
    write_motion,
)


def test_a_dump_is_packed_as_it_is(project):
    saved = write_dump(project.data)
    config = argparse.Namespace(lr=np.float32(0.5), dims=np.arange(2))
    torch.save({"config": config}, project.data / "meta_info.pt")
    torch.save(Trap(project.root / "ran"), project.data / "preprocess_config.pt")
    assert project.run("init", project.data).status == 0
    project.build()
    found = records(project, "project")
    assert list(found) == ["0", "1", "10", *"23456789"]
    for key, record in found.items():
        for ours, theirs in (("latent", "sample"), ("mean", "mean"), ("logvar", "logvar")):
            assert torch.equal(record[ours], saved[key][theirs])
        assert record["captions"] == saved[key]["text"]
    assert Posteriors("project", store=project.store).config == {"lr": 0.5, "dims": [0, 1]}


def test_init_finds_splits_and_takes_no_checkpoint_for_a_dump(project):
    for split in ("train", "val"):
        save_sample(project.data / split / f"{split}.pt")
    write_classes(project.root / "pets", each=1)
    torch.save({}, project.root / "pets/model.pt")
    assert "splits: [train, val]" in project.run("init", project.data).out
    assert "recipe: images" in project.run("init", project.root / "pets").out
    assert project.build("project")["samples"] == 2


def test_bad_files_are_listed_and_code_is_never_run(project):
    write_dump(project.data)
    faults = {
        "no 'm_len'": {"m_len": None},
        "no 'text'": {"text": None},
        "no 'logvar'": {"logvar": None},
        "neither 'sample' nor 'z'": {"mean": None, "logvar": None, "sample": None},
        "(1, 5, 4), not (steps, channels)": {"sample": torch.ones(1, 5, 4)},
        "(4,), not (steps, channels)": {"mean": torch.ones(4)},
        "shapes differ": {"mean": torch.ones(6, 4)},
        "3 channels, and the other files have 4": {"channels": 3},
        "NaN": {"sample": torch.full((5, 4), torch.nan)},
        "no dense tensor of floats": {"sample": torch.ones(5, 4, dtype=torch.int64)},
        "no draw is finite": {"logvar": torch.full((5, 4), 200.0)},
        "not one number": {"m_len": torch.tensor([1, 2])},
        "'m_len' is nan": {"m_len": float("nan")},
        "without 'caption'": {"text": {"tokens": []}},
        "no caption": {"text": 7},
        "'text' is empty": {"text": " "},
        ".mkdir, which is not plain data, and was not run": {"text": Trap(project.root / "ran")},
        "ObjectDType": {"text": np.array(["a", 1], object)},
        "truncated or damaged": {},
    }
    for number, changed in enumerate(faults.values()):
        save_sample(last := project.data / f"bad{number}.pt", **changed)
    last.write_bytes(last.read_bytes()[:-30])
    assert set_dump(project, checks={"max_rejected": 1}).build()["samples"] == 11
    rejects = project.rejects("latents")
    for number, cause in enumerate(faults):
        assert cause in rejects[f"bad{number}.pt"]
    torch.save({"config": Trap(project.root / "ran")}, project.data / "meta_info.pt")
    assert "meta_info.pt is refused" in project.try_build().err
    assert not (project.root / "ran").exists()


def test_arrays_of_numpy_1_load_and_the_callers_allow_list_is_kept():
    torch.save({"a": np.arange(3.0), "b": np.int64(2)}, new := io.BytesIO())
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(old := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        found = load_plain(old.getvalue())
        assert set(torch.serialization.get_safe_globals()) == before
    assert (found["a"].tolist(), found["b"]) == ([0, 1, 2], 2)


@given(st.binary(max_size=40))
def test_other_bytes_are_a_sample_error(data):
    with pytest.raises(SampleError):
        dump.decode_sample(data, "key")


@given(st.text(max_size=9) | st.sampled_from(["meta_info", "preprocess_config", ".a", "%2Ea"]))
def test_every_key_has_a_visible_file_of_its_own(key):
    from urllib.parse import unquote

    name = dump.file_name(key := key or "x")
    assert unquote(name.removesuffix(".pt")) == key
    assert "/" not in name
    assert not name.startswith((".", "meta_info.pt", "preprocess_config.pt"))


@pytest.fixture
def built(project):
    write_motion(project.data, {"1": 40, "2": 60, "3": 45})
    (project.data / "texts/2.txt").write_text("one#one/NUM#0#0\ntwo#two/NUM#0#0\n")
    write_encoder(project)
    set_motion(project).build()
    return project


def dump_files(folder):
    return set(os.listdir(folder)) - {".huggingface.yaml", "parquet"}


def test_an_export_is_a_legacy_dump_and_loses_nothing(built, tmp_path):
    out, original = tmp_path / "out", records(built)
    assert built.run("export", "latents", out).status == 0
    assert sorted(dump_files(out)) == ["1.pt", "2.pt", "3.pt", "meta_info.pt"]
    saved = torch.load(out / "2.pt")
    assert (saved["m_len"], saved["text"]) == (15, {"caption": "one", "tokens": ["one/NUM"]})
    assert torch.equal(saved["sample"], original["2"]["latent"])
    assert saved["sample"].untyped_storage().nbytes() == 15 * 4 * 4
    assert torch.load(out / "meta_info.pt")["config"]["release"] == built.release("latents").ref
    set_dump(built, source=str(out)).build()
    for key, record in records(built).items():
        for name, value in record.items():
            assert np.array_equal(value, original[key][name]), name


def test_a_caption_that_was_edited_after_the_export_wins(built, tmp_path):
    built.run("export", "latents", out := tmp_path / "out")
    torch.save(torch.load(out / "2.pt") | {"text": "edited"}, out / "2.pt")
    assert Posteriors(out)[1]["text"] == "edited"
    set_dump(built, source=str(out)).build()
    assert records(built)["2"]["captions"] == ["edited"]


def test_exporting_again_replaces_only_an_export(built, tmp_path, monkeypatch):
    out = tmp_path / "out"
    built.run("export", "latents", out)
    (built.data / "train.txt").write_text("1\n2\n")
    built.build()
    replace = os.replace

    def fail_midway(source, target):
        if str(target).endswith("2.pt"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_midway)
        assert built.run("export", "latents", out).status == 1
    with pytest.raises(SourceError, match="cut short"):
        Posteriors(out)
    assert built.run("export", "latents", out).status == 0
    assert sorted(dump_files(out)) == ["1.pt", "2.pt", "meta_info.pt"]
    save_sample(out / "mine.pt")
    assert "mine.pt, which no export wrote" in built.run("export", "latents", out).err
    assert "--link" in built.run("export", "latents", tmp_path / "linked", "--link").err


def test_each_split_is_exported_to_its_folder_unless_damaged(built, tmp_path):
    (built.data / "train.txt").write_text("1\n2\n")
    (built.data / "val.txt").write_text("3\n")
    set_motion(built, keys={"splits": ["train", "val"]}).build()
    built.run("export", "latents", tmp_path / "out")
    assert [len(Posteriors(tmp_path / "out", split)) for split in (None, "val")] == [2, 1]
    [shard] = built.shard_files("latents", "val", "records.arrow")
    data = shard.read_bytes()
    shard.unlink()
    shard.write_bytes(data.replace(b"walks", b"talks"))
    assert "checksum" in built.run("export", "latents", tmp_path / "other").err
    assert not (tmp_path / "other").exists()
