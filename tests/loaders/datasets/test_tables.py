import json
import pickle

import pytest

from shardyard_loaders import Images, Posteriors, Records, Samples, Trajectories
from shardyard_store.errors import UsageError
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.records import build_records
from tests.posteriors import set_dump, write_dump


def annotated(n):
    fields = {"score": n / 2 if n else 0, "width": 999, "nested": [1]} | (
        {"late": 1} if n > 3 else {}
    )
    return data.labelled(n, 10 + n, 8) | {
        "txt": b"cap %d\n" % n,
        "json": json.dumps(fields).encode(),
    }


EXPECTED = {
    "key": [f"{n:04d}" for n in range(6)],
    "label": list(range(6)),
    "text": [f"cap {n}" for n in range(6)],
    "width": [10 + n for n in range(6)],
    "height": [8] * 6,
}


@pytest.mark.parametrize("remote", [False, True])
def test_tars_in_place(tmp_path, remote, request):
    place = data.write_tars(tmp_path / "tars", [2, 0, 4], annotated)
    place = request.getfixturevalue("bucket").upload(place) if remote else place
    assert Samples(place).table().to_pydict() == EXPECTED | {
        "score": [n / 2 for n in range(6)],
        "json_width": [999] * 6,
        "late": [None] * 4 + [1, 1],
    }
    assert Images(place, limit=2).table(["text", "key"]).to_pylist() == [
        {"text": "cap 0", "key": "0000"},
        {"text": "cap 1", "key": "0001"},
    ]


def test_a_changed_tar_is_scanned_again(tmp_path):
    for label in (b"1", b"2", b"none"):
        data.write_tars(tmp_path, [2], lambda n, label=label: {"cls": label if n else b"0"})
        found = Samples(tmp_path).table(["label"])["label"].to_pylist()
        assert found == [0, int(label) if label.isdigit() else None]


@pytest.mark.parametrize("remote", [False, True])
def test_a_release_of_tars(tmp_path, remote, request):
    project = Project(tmp_path)
    data.write_tars(project.data, [2, 4], annotated)
    project.write_catalog(web={"recipe": "tars", "source": "data"})
    project.build()
    store = request.getfixturevalue("bucket").upload(project.store) if remote else project.store
    table = Images("web", store=store).table([*EXPECTED, "split"])
    assert table.to_pydict() == EXPECTED | {"split": ["train"] * 6}


def test_a_saved_folder(tmp_path):
    columns = {
        "image": [data.encoded(data.pixels(n, 10 + n)) for n in range(3)],
        "captions": [["a", "b"], [], ["c"]],
        "label": [2, 1, 0],
        "score": [0.5, 1.5, 2.5],
    }
    assert Images(data.write_arrow(tmp_path, columns, shards=2)).table().to_pydict() == {
        "key": ["0", "1", "2"],
        "label": [2, 1, 0],
        "text": ["a", None, "c"],
        "score": [0.5, 1.5, 2.5],
        "width": [10, 11, 12],
        "height": [8] * 3,
    }


@pytest.mark.parametrize("place", ["release", "remote", "in place"])
def test_records_have_their_numbers_and_texts(tmp_path, place, request):
    project = build_records(tmp_path)
    if place == "in place":
        dataset = Records(f"{project.store}/datasets/things/shards/*/records.arrow")
    else:
        upload = request.getfixturevalue("bucket").upload if place == "remote" else str
        dataset = Records("things", store=upload(project.store))
    rows = dataset.table().to_pylist()
    assert [row["key"] for row in rows] == [item["key"] for item in dataset]
    for row in rows:
        n = int(row["key"])
        assert (row["number"], row["even"], row["text"]) == (n, n % 2 == 0, "é" * n)
        assert not {"fixed", "blob", "fields"} & row.keys()


@pytest.mark.parametrize("built", [False, True])
def test_posteriors(tmp_path, built):
    project = Project(tmp_path)
    write_dump(project.data)
    if built:
        set_dump(project, params={"max_count": 4, "logvar_range": [-30, 30]}).build()
    dataset = Posteriors("latents" if built else project.data, store=project.store)
    expected = [{"key": x["key"], "text": x["text"], "length": int(x["lengths"])} for x in dataset]
    assert dataset.table(["key", "text", "length"]).to_pylist() == expected


def test_trajectories_are_described_by_their_current_frame(tmp_path):
    dataset = Trajectories(
        data.write_trajectories(tmp_path, data.frames([4, 2, 3])), context_size=2
    )
    assert dataset.table(["key", "traj_id", "frame_idx"]).to_pydict() == {
        "key": ["run0/1", "run0/2", "run2/1"],
        "traj_id": ["run0", "run0", "run2"],
        "frame_idx": [1, 2, 1],
    }
    assert dataset.by_key("run2/1")["key"] == "run2/1"


def test_by_key(tmp_path):
    keys = ["z", "é", "a", "Z", "😀", "\uff5a"]
    data.write_tar(tmp_path / "0.tar", {f"{key}.txt": key.encode() for key in keys})
    dataset = Samples(tmp_path)
    assert [dataset.by_key(key)["txt"].decode() for key in keys] == keys
    assert pickle.loads(pickle.dumps(dataset)).by_key("a")["txt"] == b"a"
    with pytest.raises(UsageError, match=r"has no key 'b'. Its keys look like 'z'"):
        dataset.by_key("b")
    with pytest.raises(UsageError, match="takes a key as text"):
        dataset.by_key(0)
    data.write_tar(tmp_path / "1.tar", {"a.txt": b""})
    with pytest.raises(UsageError, match="has the key 'a' at both 2 and 6"):
        Samples(tmp_path).by_key("a")


def test_bad_columns(images):
    with pytest.raises(UsageError, match=r"has no column 'lable'. Did you mean 'label'"):
        images.table(["lable"])
    with pytest.raises(UsageError, match="columns must be a list of column names"):
        images.table(3)
