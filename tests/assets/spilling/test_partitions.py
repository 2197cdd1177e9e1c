import resource

import pyarrow as pa
import pytest

from shardyard_assets.spilling import partitions
from shardyard_assets.spilling.partitions import Partitions
from shardyard_store.errors import StoreError
from shardyard_store.io.local import LocalFolder

ROWS = pa.table({"name": [str(n % 70) for n in range(3000)], "row": range(3000)})


@pytest.fixture
def spilling(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_MIN_MEMORY", 10_000)
    monkeypatch.setattr(partitions, "_WRITE_SIZE", 1)
    return Partitions(ROWS.schema, "name", ROWS.nbytes, LocalFolder(tmp_path).scratch)


def test_equal_values_come_back_together_and_in_order(spilling, tmp_path):
    with spilling:
        for start in range(0, len(ROWS), 100):
            spilling.add(ROWS[start : start + 100])
        assert any(path.is_file() for path in tmp_path.rglob("*"))
        parts = list(spilling)
    assert max(map(len, parts)) < len(ROWS)
    assert all(part == part.sort_by("row") for part in parts)
    assert sum(len(part["name"].unique()) for part in parts) == 70
    assert pa.concat_tables(parts).sort_by("row") == ROWS
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_disk_that_refuses_the_spill_is_named(spilling, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StoreError, match=f"Cannot write to {tmp_path}"), spilling:
            spilling.add(ROWS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
