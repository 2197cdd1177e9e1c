import shutil

import pytest
import torch

from shardyard_loaders import Loader, Records, Scenes
from shardyard_loaders.trace import next_step
from shardyard_store.errors import SampleError, ShardyardError, StoreError, UsageError
from tests.loaders.records import build_records


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_records(tmp_path_factory.mktemp("records"))


def batches(dataset, size, **options):
    return list(Loader(dataset, size, shuffle=False, workers=0, **options))


def test_fixed_shapes_are_stacked_and_ragged_ones_are_lists(built):
    first, _, third, _ = batches(Records("things", store=built.store), 3)
    assert first["key"] == ["0", "1", "2"]
    torch.testing.assert_close(first["number"], torch.tensor([0, 1, 2]))
    torch.testing.assert_close(first["half"], torch.tensor([0, 0.5, 1]).half())
    torch.testing.assert_close(first["even"], torch.tensor([True, False, True]))
    torch.testing.assert_close(first["fixed"], torch.arange(3.0).view(3, 1, 1).expand(3, 64, 80))
    torch.testing.assert_close(first["ragged"], [torch.ones(n, 2, dtype=bool) for n in range(3)])
    assert (first["text"], first["texts"]) == (["", "é", "éé"], [[], ["a"], ["a", "a"]])
    assert first["blob"] == [b"", b"\0", b"\0\0"]
    assert isinstance(third["ragged"], list), "even where its shard has one shape"


def test_an_item_may_be_changed(built):
    records = Records("things", store=built.store)
    records[3]["fixed"].zero_()
    records[3]["ragged"].zero_()
    assert records[3]["fixed"].eq(3).all()
    assert records[3]["ragged"].all()


def test_columns_and_limit(built):
    records = Records("things", store=built.store, columns=["text", "key"], limit=2)
    assert list(records) == [{"key": "0", "text": ""}, {"key": "1", "text": "é"}]
    with pytest.raises(UsageError, match=r"no field 'txet'. Did you mean 'text'"):
        Records("things", store=built.store, columns=["txet"])


def test_a_transform_may_pad_or_keep_a_ragged_field(built):
    def pad(record):
        ragged = record["ragged"]
        padded = torch.nn.functional.pad(ragged, (0, 0, 0, 4 - len(ragged)))
        return {"ragged": ragged, "padded": padded, "negated": ~ragged}

    first, second = batches(Records("things", store=built.store, transform=pad), 5)
    assert first["padded"].shape == second["padded"].shape == (5, 4, 2)
    assert [len(each) for each in first["negated"]] == [0, 1, 2, 3, 4]
    assert isinstance(second["ragged"], list)


def test_a_transform_may_refuse_a_record(built):
    def refuse(record):
        if record["number"] == 7:
            raise SampleError("unlucky")
        return record

    records = Records("things", store=built.store, transform=refuse)
    with pytest.raises(SampleError, match=r"records\.arrow, key '7': unlucky"):
        batches(records, 10)
    assert "7" not in batches(records, 10, on_error="skip")[0]["key"]


def test_a_state_is_traced_to_its_tars(built):
    loader = Loader(Records("things", store=built.store), 7, shuffle=False, workers=0)
    origins = next_step(loader.state_dict(), built.store).samples
    assert [each.source for each in origins] == ["a.tar"] * 6 + ["b.tar"]


def test_files_are_read_in_place(built, tmp_path):
    files = built.shard_files("things", name="records.arrow")
    (tmp_path / "test").mkdir()
    for number, path in enumerate(files):
        shutil.copy(path, tmp_path / f"test/{number}.arrow")
    records = Records(tmp_path, "test")
    assert [item["number"] for item in records] == list(range(10))
    assert isinstance(batches(records, 2)[-1]["ragged"], list)
    assert len(Records(f"{tmp_path}/test/[1].arrow")) == 4
    with pytest.raises(UsageError, match="no subfolder 'val'"):
        Records(tmp_path / "test", "val")

    shutil.copy(files[0], tmp_path / "test/2.arrow")
    with pytest.raises(ShardyardError, match=r"'0' is in .*0\.arrow and in .*2\.arrow"):
        Records(tmp_path, "test")
    (tmp_path / "test/0.arrow").write_bytes(b"")
    with pytest.raises(ShardyardError, match="has changed"):
        records[0]


def test_a_lost_or_cut_shard_is_an_error(built, tmp_path):
    store = shutil.copytree(built.store, tmp_path / "store")
    files = built.shard_files("things", name="records.arrow")
    lost, cut = (store / path.relative_to(built.store) for path in files)
    records = Records("things", store=store)
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    for index in (0, 9):
        with pytest.raises(StoreError, match=f"things@{records.version}"):
            records[index]


def test_the_wrong_class_for_a_release(built, project):
    with pytest.raises(UsageError, match=r"holds no scenes\. Read it with Records"):
        Scenes("things", store=built.store)
    project.with_pets(each=1).build()
    with pytest.raises(UsageError, match="'images', and holds no records"):
        Records("pets", store=project.store)
