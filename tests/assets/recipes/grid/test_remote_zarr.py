"""Zarr sources at URLs, which are read by chunk, from a real S3 server and a web server."""

import os

import numpy as np
import pytest
import s3fs
import xarray as xr

from shardyard_assets.recipes.grid import remote
from shardyard_loaders import Loader, Rollout, open_xarray
from tests import grids
from tests.servers.web import serving

RECORD = grids.weather(24, (32, 64))
DAY = {"train": {"start": "2020-01-02T00:00", "end": "2020-01-04T00:00"}}  # times 4 to 11
NEEDED = RECORD.isel(time=slice(4, 12))


def set_source(project, source, splits=DAY, entry=None, **params):
    params = {"prognostic": ["z@500"], "max_count": 3} | params
    own = {"recipe": "grid", "source": str(source), "splits": splits, "params": params}
    project.write_catalog(era=own | {"engine": {"kind": "inline"}} | (entry or {}))


def assert_built(project, expected=NEEDED):
    found = open_xarray("era", store=project.store)
    expected = expected.rename(latitude="lat", longitude="lon")
    xr.testing.assert_allclose(found.z, expected.z.sel(level=[500]), rtol=1e-5)


def downloads(bucket):
    """The chunks of fields, and of coordinates, that were downloaded."""
    requests = bucket.proxy.requests
    return [each for each in requests if each.method == "GET" and "/c/" in each.path.split("?")[0]]


@pytest.mark.parametrize(
    ("chunks", "keep_all_bytes"),
    [({"level": 1}, 0), ({"time": 6, "level": 1}, 0), ({"time": 24, "longitude": 16}, 2 << 30)],
)
def test_a_build_fetches_little_more_than_the_chunks_that_it_needs(
    project, bucket, monkeypatch, chunks, keep_all_bytes
):
    monkeypatch.setattr(remote, "_KEEP_ALL_BYTES", keep_all_bytes)
    path = grids.write(RECORD, project.data / "era.zarr", 3, chunks=chunks)
    set_source(project, bucket.upload(path, "era.zarr"))
    version = project.build()["version"]
    assert_built(project)
    times = {time // chunks.get("time", 1) for time in range(4, 12)}
    level = 1 if "level" in chunks else 0
    needed = [file for time in times for file in path.glob(f"z/c/{time}/{level}/*/*")]
    sent = sum(each.sent for each in bucket.proxy.requests)
    assert sent <= 2.2 * sum(file.stat().st_size for file in needed)
    assert not any("/t2m/c/" in each.path for each in downloads(bucket))
    kept = project.store.glob("datasets/era/sources/zarr/*")
    assert max(file.stat().st_size for file in kept) < needed[0].stat().st_size

    bucket.proxy.requests.clear()
    assert project.stale() == {}
    assert project.build()["built"] == 0
    assert not downloads(bucket)
    set_source(project, path)
    assert project.build()["version"] == version


def test_a_changed_or_lost_chunk_in_a_bucket_is_noticed(project, bucket):
    path = grids.write(RECORD[["z"]].isel(time=slice(12)), project.data / "era.zarr")
    splits = {"train": {"end": "2020-01-02T00:00"}, "val": {"start": "2020-01-02T00:00"}}
    set_source(project, bucket.upload(path, "era.zarr"), splits)
    project.build()
    bucket.put("era.zarr/z/11.0.0.0", (RECORD.z.values[11] + 1).tobytes())
    assert list(project.stale().values()) == ["the content of its source changed"]
    assert project.build()["built"] == 1
    found = open_xarray("era", "val", store=project.store).z[-1, 0]
    np.testing.assert_allclose(found, RECORD.z[11, 1] + 1, rtol=1e-6)
    bucket.delete("era.zarr/z/5.0.0.0")
    told = " ".join(project.try_build().err.split())
    assert f"{bucket.url}/era.zarr/z/5.0.0.0 of 'z' is missing" in told


def test_fetch_downloads_what_an_offline_build_needs(project, bucket):
    path = grids.write(RECORD.isel(time=slice(14)), project.data / "era.zarr", 3)
    set_source(project, bucket.upload(path, "era.zarr"))
    assert "has not been fetched" in project.try_build("--offline").err
    assert project.run("fetch").status == 0
    assert sum("/z/c/" in each.path for each in downloads(bucket)) == 8
    bucket.proxy.requests.clear()
    for dtype in ("float16", "float32"):
        set_source(project, f"{bucket.url}/era.zarr", dtype=dtype)
        assert project.build("--offline")["built"] == 3
    assert not bucket.proxy.requests
    assert_built(project)
    set_source(project, f"{bucket.url}/era.zarr", prognostic=["t2m"])
    assert "has not been fetched" in " ".join(project.try_build("--offline").err.split())


def test_worker_processes_read_a_glob_of_stores_with_the_given_keys(project, bucket, monkeypatch):
    for first in (0, 6):
        part = RECORD[["z"]].isel(time=slice(first, first + 6))
        bucket.upload(grids.write(part, project.data / f"{first}.zarr"), f"{first}.zarr")
    keys = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY"}
    options = {name: os.environ[variable] for name, variable in keys.items()}
    for variable in keys.values():
        monkeypatch.setenv(variable, "dummy")
    set_source(project, f"{bucket.url}/*.zarr", entry={"storage_options": options})
    result = project.run("build", "--no-dagster", "--engine", "local", "--workers", "1")
    assert result.status == 0, result.err
    assert_built(project)
    stored = b"".join(each.read_bytes() for each in project.store.rglob("*.json"))
    assert options["secret"].encode() not in stored


@pytest.mark.parametrize("ranges", [True, False])
def test_a_sharded_store_on_a_web_server(project, ranges):
    encoding = {"z": {"chunks": (1, 1, 32, 64), "shards": (12, 3, 32, 64)}}
    project.data.mkdir()
    with pytest.warns(UserWarning, match="Consolidated"):
        RECORD.to_zarr(project.data / "era.zarr", encoding=encoding, consolidated=True)
    with serving(project.data, ranges) as url:
        set_source(project, f"{url}/era.zarr/")
        project.build()
    assert_built(project)


@pytest.mark.parametrize("chunks", [None, {}])
def test_an_xarray_dataset_from_a_bucket_loads_in_forked_workers(project, bucket, chunks):
    path = grids.write(RECORD[["t2m"]].isel(time=slice(5)), project.data / "era.zarr")
    s3fs.S3FileSystem.clear_instance_cache()  # a cached one has an earlier test's endpoint
    data = xr.open_zarr(bucket.upload(path, "era.zarr"), chunks=chunks)
    rollout = Rollout(data, prognostic=["t2m"], hist=0, means={"t2m": 0}, stds={"t2m": 1})
    with Loader(rollout, 2, shuffle=False, workers=2, timeout=60) as loader:
        found = np.concatenate([batch["label"][:, 0] for batch in loader])
    np.testing.assert_array_equal(found, RECORD.t2m[1:5])
    np.testing.assert_array_equal(rollout[0]["label"][0], RECORD.t2m[1])
