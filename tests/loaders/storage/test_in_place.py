"""Existing tars and save_to_disk folders, read with no build."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from shardyard_loaders import Images, Loader, Samples
from shardyard_loaders.storage import index_cache
from shardyard_loaders.storage.tars import in_place as tars_in_place
from shardyard_store import ShardyardError
from tests.loaders import data
from tests.loaders.data import as_array, encoded, flat_keys, pixels, write_tar, write_tars

PNG = encoded(pixels(0))


def all_keys(dataset):
    return flat_keys(Loader(dataset, 5, shuffle=False, workers=0))


def snapshot(folder):
    return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The name of each tar that is scanned, and the process that scans it."""
    log, scan = tmp_path / "scans", tars_in_place.scan_tar
    log.touch()

    def logged(path):
        with open(log, "a") as file:
            print(os.path.basename(path), os.getpid(), file=file)
        return scan(path)

    monkeypatch.setattr(tars_in_place, "scan_tar", logged)
    return lambda: [line.split() for line in log.read_text().splitlines()]


def test_folders_files_globs_ranges_and_lists_name_tars_in_numeric_order(tmp_path):
    folder = write_tars(tmp_path / "a [b]" / "train", [1] * 12)
    (folder / "._0.tar").write_bytes(b"left by macOS")
    everything = [f"{n:04d}" for n in range(12)]
    assert all_keys(Images(folder)) == all_keys(Images(str(folder.parent))) == everything
    assert all_keys(Images(f"{folder}/{{2..10}}.tar")) == everything[2:11]
    assert all_keys(Images(f"{folder}/{{1,3}}.tar")) == ["0001", "0003"]
    assert all_keys(Images([folder / "3.tar", f"{folder}/1.tar"])) == ["0003", "0001"]
    plain = shutil.copytree(folder, tmp_path / "plain/val")
    assert all_keys(Images(f"{plain}/1*.tar")) == ["0001", "0010", "0011"]
    assert len(Images(f"{tmp_path}/plain/{{split}}/?.tar", split="val")) == 10
    assert len(Images(plain.parent, split="val", limit=4)) == 4


def test_what_is_not_there_is_an_error(tmp_path):
    write_tars(tmp_path / "train", [1, 1])
    (tmp_path / "empty").mkdir()
    write_tar(tmp_path / "odd/0.tar", {"README": b"no suffix"})
    for arguments, message in [
        ((f"{tmp_path}/train/{{0..2}}.tar",), "2.tar does not exist"),
        ((f"{tmp_path}/train/x*.tar",), "no tars at"),
        ((tmp_path / "empty",), "holds no tars.*shardyard init"),
        ((tmp_path, "trian"), "no split 'trian'. Did you mean 'train'"),
        ((tmp_path / "train/0.tar", "val"), "no split 'val'"),
        ((tmp_path / "odd",), "holds no samples"),
        (([],), "a REF, a path or paths"),
    ]:
        with pytest.raises(ShardyardError, match=message):
            Images(*arguments)


def test_a_path_is_never_a_ref(tmp_path, monkeypatch):
    write_tars(tmp_path / "pets", [2])
    monkeypatch.chdir(tmp_path)
    datasets = Images(Path("pets")), Images("./pets")
    monkeypatch.chdir("/")
    assert all(all_keys(each) == ["0000", "0001"] for each in datasets)
    with pytest.raises(ShardyardError, match="No store"):
        Images("pets")


def test_the_index_is_cached_and_nothing_is_written_to_the_data(tmp_path, cache, scans):
    folder = write_tars(tmp_path / "data", [3, 3, 3])
    before, first = snapshot(folder), Images(folder)
    assert all_keys(Images(folder)) == all_keys(first)
    assert (len(scans()), snapshot(folder)) == (3, before)
    write_tar(folder / "3.tar", {"new.png": PNG, "new.cls": b"0"})
    grown = Images(folder)
    assert (len(grown), [name for name, _ in scans()[3:]]) == (10, ["3.tar"])
    assert grown.version != first.version
    assert Images(shutil.copytree(folder, tmp_path / "copy")).version == grown.version


def test_a_rewrite_of_the_same_size_and_time_is_noticed(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": PNG, "b.png": PNG})
    old, before = Images(tar), tar.stat()
    write_tar(tar, {"c.png": PNG})
    os.utime(tar, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tar.stat().st_size == before.st_size
    assert all_keys(Images(tar)) == ["c"]
    assert Images(tar).version != old.version


@pytest.mark.parametrize("already_read", [False, True])
def test_a_tar_that_changes_under_a_reader_is_an_error(tmp_path, already_read):
    tar = write_tar(tmp_path / "0.tar", {"a.png": PNG})
    dataset = Images(tar)
    if already_read:
        dataset[0]
    write_tar(tar, {"b.png": encoded(pixels(1))})
    with pytest.raises(ShardyardError, match=r"0.tar has changed since the dataset was opened"):
        list(Loader(dataset, 1, workers=0, on_error="skip"))


def test_a_cleared_or_damaged_cache_costs_only_time(tmp_path, cache):
    folder = write_tars(tmp_path / "data", [3, 3])
    opened = Images(folder)
    shutil.rmtree(cache)
    assert len(all_keys(opened)) == 6
    Images(folder)
    for path in cache.rglob("*.*"):
        cut = path.read_bytes()[:40]
        path.unlink()
        path.write_bytes(cut)
    assert len(all_keys(Images(folder))) == 6


def test_a_cache_that_cannot_be_written_names_its_variable(tars, cache):
    cache.write_text("a file")
    with pytest.raises(ShardyardError, match="Set SHARDYARD_CACHE"):
        Images(tars)


def test_large_data_is_indexed_in_parallel_with_progress(tmp_path, scans, capsys, monkeypatch):
    monkeypatch.setattr(index_cache, "available_cpus", lambda: 2)
    folder = write_tars(tmp_path / "data", [1] * 4, lambda n: {"bin": bytes(9 << 20)})
    assert len(Samples(folder)) == 4
    assert len({pid for _, pid in scans()} - {str(os.getpid())}) == 2
    assert "4 of 4 files" in capsys.readouterr().err
    os.truncate(folder / "2.tar", 8 << 20)
    with pytest.raises(ShardyardError, match=r"2.tar is truncated"):
        Samples(folder)


def test_ranks_that_open_data_at_once_index_it_once(tmp_path, scans):
    folder = write_tars(tmp_path / "data", [1] * 30)
    forking = torch.multiprocessing.get_context("fork")
    ranks = [forking.Process(target=Images, args=(folder,)) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert ([rank.exitcode for rank in ranks], len(scans())) == ([0, 0, 0], 30)


def test_clutter_is_passed_over_and_counted_and_case_is_ignored(tmp_path):
    clutter = {"._a.jpg": b"x", ".DS_Store": b"x", "__MACOSX/d/b.jpg": b"x", "d": None}
    tar = write_tar(tmp_path / "0.TAR", clutter | {"d/a.PNG": PNG, "d/a.Cls": b"4"})
    dataset = Images(tar.parent)
    assert (all_keys(dataset), dataset[0]["label"], dataset.passed_over) == (["d/a"], 4, 4)


def test_members_out_of_order_make_whole_samples(tmp_path):
    members = {"0.jpg": PNG, "1.jpg": encoded(pixels(1)), "0.txt": b"zero", "1.txt": b"one"}
    items = list(Images(write_tar(tmp_path / "0.tar", members)))
    assert [(item["key"], item["text"]) for item in items] == [("0", "zero"), ("1", "one")]
    assert np.array_equal(as_array(items[1]["image"]), pixels(1))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_every_kind_of_header(tmp_path, format):
    key = f"{'é' * 60}/{'x' * 80}"
    assert all_keys(Images(write_tar(tmp_path / "0.tar", {f"{key}.png": PNG}, format))) == [key]


def test_dots_follow_the_first_dot_rule_and_a_broken_pair_is_explained(tmp_path):
    dotted = {"Track 2.0 (Clean).jpg": PNG, "22.0/1.1.png": PNG, "a.left.png": PNG}
    tar = write_tar(tmp_path / "0.tar", dotted)
    assert all_keys(Samples(tar)) == ["Track 2", "22.0/1", "a"]
    with pytest.raises(ShardyardError, match=r"no image member.*'left.png'.*first dot"):
        Images(tar)
    tar = write_tar(tmp_path / "1.tar", {"a.jpg": PNG, "b.1.jpg": PNG})
    with pytest.raises(ShardyardError, match=r"1.tar, key 'b': .*only '1.jpg'.*first dot"):
        all_keys(Images(tar))


def test_a_compressed_tar_is_refused_with_the_advice_to_build(tmp_path):
    write_tars(tmp_path, [1])
    write_tar(tmp_path / "1.tar.gz", {"a.png": PNG}, mode="w:gz")
    with pytest.raises(ShardyardError, match=r"1.tar.gz is compressed with gzip.*`tars` recipe"):
        Images(tmp_path)
    write_tar(tmp_path / "1.tar", {"a.png": PNG})
    assert len(Images(tmp_path)) == 2


def test_a_last_sample_without_its_caption_is_named(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.png": PNG, "a.txt": b"first", "b.png": PNG})
    with pytest.raises(ShardyardError, match=r"0.tar, key 'b': its 'txt' is missing"):
        all_keys(Images(tar))
    os.truncate(tar, 6 * 512)  # just after b.png
    with pytest.raises(ShardyardError, match=r"0.tar is truncated.*key, 'b', lacks 'b.txt'"):
        Images(tar)


def test_clip_benchmarks_layout_brings_its_classes_and_task(tmp_path):
    vector = np.array([0, 1], np.int64)
    write_tar(tmp_path / "test/0.tar", {"s0.webp": PNG, "s0.npy": encoded(vector, "NPY")})
    (tmp_path / "classnames.txt").write_text("tabby cat\r\nhusky\r\n")
    (tmp_path / "dataset_type.txt").write_text("multilabel\n")
    dataset = Images(tmp_path, split="test")
    assert (dataset.classes, dataset[0]["label"].tolist()) == (["tabby cat", "husky"], [0.0, 1.0])


def test_a_saved_dataset_reads_as_the_datasets_library_reads_it(tmp_path):
    import datasets

    count = 250  # several record batches in each file
    columns = {"img": [encoded(pixels(n), "JPEG") for n in range(count)]}
    columns |= {"label": [n % 3 for n in range(count)], "score": [n / 2 for n in range(count)]}
    train = data.saved(columns, ["a", "b", "c"])
    splits = datasets.DatasetDict(train=train, test=train.select([5, 1]))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    before = snapshot(tmp_path)
    dataset = Images(tmp_path, columns=["label", "score"])
    [batch] = Loader(dataset, count, shuffle=False, workers=1)
    for n, row in enumerate(datasets.load_from_disk(tmp_path)["train"]):
        assert np.array_equal(as_array(batch["image"][n]), np.array(row["img"]))
        assert (batch["label"][n], batch["score"][n]) == (row["label"], row["score"])
    assert (dataset.classes, snapshot(tmp_path)) == (["a", "b", "c"], before)
    assert [item["label"] for item in Images(tmp_path, split="test")] == [2, 1]
    with pytest.raises(ShardyardError, match="Read it with Images"):
        Samples(tmp_path)


def test_lists_of_labels_and_of_captions_in_a_saved_dataset(tmp_path):
    columns = {"image": [PNG, PNG], "label": [[0, 2], []], "caption": [["a", "b"], ["c"]]}
    [batch] = Loader(Images(data.write_arrow(tmp_path, columns, list("xyz"))), 2, shuffle=False)
    assert batch["label"].tolist() == [[1, 0, 1], [0, 0, 0]]
    assert (batch["text"], batch["texts"]) == (["a", "c"], [["a", "b"], ["c"]])


def test_damage_to_a_saved_dataset_is_named(tmp_path):
    folder = data.write_arrow(tmp_path / "data", {"image": [PNG, b"no", PNG]}, shards=2)
    opened, last = Images(folder), folder / "data-00001-of-00002.arrow"
    with pytest.raises(ShardyardError, match=r"00000-of-00002.arrow, key '1'"):
        opened[1]
    opened[2]
    os.truncate(last, last.stat().st_size - 8)  # between two batches, which pyarrow lets pass
    with pytest.raises(ShardyardError, match="has changed since"):
        opened[2]
    with pytest.raises(ShardyardError, match=f"{last.name} is truncated"):
        Images(folder)
    last.unlink()
    with pytest.raises(ShardyardError, match=last.name):
        Images(folder)
    with pytest.raises(ShardyardError, match="no column 'image', only text"):
        Images(data.write_arrow(tmp_path / "texts", {"text": ["a"]}))


def test_held_out_tars_never_pass_for_the_training_split(tmp_path):
    write_tar(tmp_path / "flat/pets-train-0.tar", {"a.png": PNG})
    write_tar(tmp_path / "flat/pets-latest-train-1.tar", {"b.png": PNG})
    assert sorted(all_keys(Images(tmp_path / "flat", "train"))) == ["a", "b"]
    write_tar(tmp_path / "flat/pets-val-0.tar", {"c.png": PNG})
    with pytest.raises(ShardyardError, match=r"'pets-val-0\.tar' looks like another split"):
        Images(tmp_path / "flat", "train")
    assert sorted(all_keys(Images(f"{tmp_path}/flat/*{{split}}*.tar", "train"))) == ["a", "b"]
    assert len(Images(tmp_path / "flat")) == 3
    write_tar(tmp_path / "val/0.tar", {"d.png": PNG})
    with pytest.raises(ShardyardError, match="no subfolder 'train'"):
        Images(tmp_path / "val", "train")
    assert all_keys(Images(tmp_path / "val", "val")) == ["d"]


def test_a_tar_that_is_named_twice_is_refused(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    with pytest.raises(ShardyardError, match=r"0\.tar is named twice\."):
        Samples([tmp_path, tmp_path / "0.tar"])
    (tmp_path / "latest.tar").symlink_to("0.tar")
    with pytest.raises(ShardyardError, match=r"latest\.tar is named twice, also as .*0\.tar"):
        Samples(tmp_path)
