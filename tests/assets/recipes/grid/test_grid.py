"""The `grid` recipe, its export and `init`, as a user meets them."""

import os
import re
import runpy
import shutil
import tracemalloc
from unittest import mock

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from shardyard.demo.ocean import write_ocean
from shardyard_assets.catalog import load_catalog
from shardyard_assets.planning.dry_run import shard_ids
from shardyard_assets.recipes.grid import span
from shardyard_loaders import Rollout, Windows
from shardyard_store import ShardyardError
from shardyard_store.formats.grids.grid_file import GridFile
from shardyard_store.formats.grids.source import GridSource
from shardyard_store.formats.grids.statistics import DailyMeans, RunningMoments
from tests import grids
from tests.grids import BOUNDARY, PROGNOSTIC
from tests.helpers import REPOSITORY

LONG = grids.ocean(26)
OCEAN = LONG.isel(time=slice(20))
SPLITS = {"train": {"end": "1975-03-04"}, "val": {"start": "1975-03-04"}}  # at the 13th time


def set_up(project, data=OCEAN, name="ocean.nc", splits=SPLITS, **params):
    grids.write(data, project.data / name)
    entry = grids.grid_entry(f"data/{name}", splits, **{"max_count": 6} | params)
    project.write_catalog(ocean=entry | {"engine": {"kind": "inline"}})
    return project.data / name


def failure(project, status=1):
    result = project.try_build()
    assert result.status == status, result.err
    assert "Traceback" not in result.err
    return " ".join(result.err.split())


def test_statistics_come_from_the_training_split_alone(project):
    set_up(project, name="ocean.zarr")
    result = project.run("build", "--json", "--engine", "local", "--workers", "1")
    assert result.status == 0, result.err
    assert (result.json["ocean"]["samples"], result.json["ocean"]["built"]) == (20, 4)
    train = OCEAN.isel(time=slice(12))
    state, forcing = (grids.normalised(OCEAN, names, train) for names in (PROGNOSTIC, BOUNDARY))
    grids.assert_window(Windows("ocean", store=project.store)[2], state, forcing, 2, 1, 4)
    val = Windows("ocean", "val", steps=1, store=project.store)
    grids.assert_window(val[4], state, forcing, 16, 1, 1)

    [_, second] = project.shard_files("ocean", name="")
    packed = xr.open_zarr(second)
    assert list(packed.channel.values) == PROGNOSTIC + BOUNDARY
    assert list(packed.time.values) == list(OCEAN.time.values[6:12])
    np.testing.assert_allclose(packed.fields[:, :4], state[6:12], atol=1e-5)
    mapped = np.memmap(second / "fields/c/1/0/0/0", "<f4", "r", shape=(5, 4, 6))
    np.testing.assert_array_equal(mapped, packed.fields[1])


@given(st.lists(st.lists(st.floats(-1e3, 1e3, width=32), max_size=6), min_size=1, max_size=5))
def test_merged_moments_are_those_of_the_whole(parts):
    parts = [np.array(part, "f4") + np.float32(1e5) for part in [*parts, [0]]]
    merged, whole = (
        sum(map(RunningMoments.of, parts), RunningMoments()),
        np.concatenate(parts).astype("f8"),
    )
    assert (merged.mean, merged.std) == pytest.approx((whole.mean(), whole.std()), abs=1e-8)


@given(
    st.lists(st.tuples(st.integers(1, 3), st.none() | st.integers(-9, 9)), min_size=1), st.data()
)
def test_merged_daily_means_are_those_of_the_whole(values, data):
    values = [(1, 5), *values]
    cut, merged = data.draw(st.integers(1, len(values) - 1)), DailyMeans()
    for part in (values[:cut], values[cut:]):
        daily = DailyMeans()
        for day, value in part:
            daily.add(day, np.array([[value]], "f4"))
        merged.add_part(daily.to_part("x"), "x")
    known = [(day, value) for day, value in values if value is not None]
    anomalies = [value - np.mean([v for d, v in known if d == day]) for day, value in known]
    assert merged.anomalies.std == pytest.approx(np.std(anomalies), abs=1e-9)


def test_climatology_and_an_inferred_mask_leave_validation_out(project):
    data = grids.ocean(calendar="noleap", step=73).drop_vars("wetmask")
    splits = {"train": {"end": "1978-01-01"}, "val": {"start": "1978-01-01"}}
    data.zos[:15, 3, 3] = np.nan
    set_up(project, data, splits=splits, boundary=["hfds_anomalies"])
    project.build()
    daily = data.hfds[:15].groupby("time.dayofyear").mean()
    anomalies = data.hfds.groupby("time.dayofyear") - daily
    val = Rollout("ocean", "val", hist=0, store=project.store)
    expected = (anomalies[16] / anomalies[:15].std()).fillna(0)
    np.testing.assert_allclose(val[1]["boundary"][0], expected, atol=1e-5)
    np.testing.assert_array_equal(val.context.label_mask[0], data.zos[0].notnull())
    assert project.run("export", "ocean", project.root / "out").status == 0
    exported = xr.open_zarr(project.root / "out/val.zarr")
    np.testing.assert_allclose(exported.hfds_anomalies_climatology, daily, rtol=1e-6)

    data.zos[0, 3, 3] = 1
    data.hfds[0] += 1
    grids.write(data, project.data / "ocean.nc")
    reasons = project.stale()
    assert len(reasons) == 4
    for what in ("statistics", "climatology of hfds_anomalies", "mask"):
        assert all(f"the dataset's {what} changed" in reason for reason in reasons.values())


@pytest.mark.parametrize("name", ["ocean.zarr", "ocean.nc", "*.nc"])
def test_appending_rebuilds_only_the_last_span_and_the_new_ones(project, name):
    path = set_up(project, name=name.replace("*", "first"))
    project.catalog.write_text(project.catalog.read_text().replace("first", "*"))
    project.build()
    later = LONG.isel(time=slice(20, None))
    if name == "ocean.zarr":
        later.drop_vars("wetmask").to_zarr(path, append_dim="time")
    elif name == "*.nc":
        grids.write(later, project.data / "second.nc")
    else:
        with netCDF4.Dataset(path, "a") as file:
            for each in ("thetao", "zos", "sea_ice", "hfds"):
                file[each][20:] = later[each].values
            file["time"][20:] = 5 * np.arange(20, 26)
    assert sorted(project.stale().values()) == ["it is new", "its times went from 2 to 6"]
    report = project.build()
    assert (report["built"], report["reused"], report["samples"]) == (2, 3, 26)


def test_every_span_of_a_glob_is_read_by_the_names_of_the_whole(project):
    data = OCEAN.drop_vars("wetmask").assign(hfds_anomalies=OCEAN.hfds - 50)
    later = data.isel(time=slice(12, None), lev=[2, 1, 0])
    grids.write(data.isel(time=slice(12)), project.data / "a.nc")
    grids.write(later, project.data / "b.nc")
    entry = grids.grid_entry("data/*.nc", SPLITS, boundary=["hfds_anomalies"])
    project.write_catalog(ocean=entry | {"engine": {"kind": "inline"}})
    project.build()
    val = Rollout("ocean", "val", hist=0, store=project.store)
    np.testing.assert_allclose(val.denormalize(val[0]["label"])[1], OCEAN.thetao[13, 2], atol=1e-5)
    grids.write(later.drop_vars("hfds_anomalies"), project.data / "b.nc")
    assert "1975-03-04T12:00:00 is missing for 'hfds_anomalies'" in failure(project)


def test_only_content_decides_what_is_rebuilt(project):
    path = set_up(project)
    with mock.patch.object(GridSource, "read", side_effect=AssertionError):
        assert (
            len(project.stale()) == len(shard_ids(load_catalog(project.catalog).select()[0])) == 4
        )
    assert not project.store.exists()
    version = project.build()["version"]
    with mock.patch.object(GridFile, "open", side_effect=AssertionError):
        assert project.build()["built"] == 0
    os.utime(path)
    with mock.patch.object(GridSource, "read", side_effect=AssertionError):
        assert len(shard_ids(load_catalog(project.catalog).select()[0])) == 4
    assert project.build()["built"] == 0
    set_up(project, grids.flat(OCEAN), name="moved/other.zarr")
    assert project.stale() == {}
    changed = OCEAN.copy(deep=True)
    changed.zos[19, 2, 2] += 1
    set_up(project, changed)
    assert list(project.stale().values()) == ["the content of its source changed"]
    set_up(project)
    assert project.build()["version"] == version


def test_damaged_summaries_and_arrays_are_made_again(project):
    set_up(project)
    version = project.build()["version"]
    for path in (project.store / "datasets/ocean").glob("*/**/*"):
        if path.is_file() and {"summaries", "arrays"} & set(path.parts):
            path.write_bytes(
                path.read_bytes().replace(b"\x01\x01\x01", b"\x01\x00\x01").replace(b"5", b"6")
            )
    with pytest.raises(ShardyardError, match=r"arrays/\w+\.arrow"):
        Windows("ocean", store=project.store)
    report = project.build()
    assert (report["version"], report["built"]) == (version, 0)
    assert len(Windows("ocean", store=project.store)) == 3


def test_memory_does_not_grow_with_the_record(project):
    peaks = []
    set_up(project, OCEAN.isel(time=slice(2)), "ocean.zarr", None)
    project.build()  # so that the imports are done
    for times in (2, 12):
        shutil.rmtree(project.store, ignore_errors=True)
        set_up(project, grids.ocean(times, (150, 200)), "ocean.zarr", None, max_count=2)
        tracemalloc.start()
        project.build()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_given_statistics_and_masks(project):
    data = OCEAN.rename(wetmask="sea").fillna(0)
    for kind, values in zip(("means", "stds"), grids.statistics(OCEAN), strict=True):
        grids.write(values, project.data / f"{kind}.nc")
    grids.write(data[["sea"]], project.data / "sea.nc")
    given = {"means": "data/means.nc", "stds": "data/stds.nc", "splits": ["all"]}
    versions = set()
    for mask in ("sea", "data/sea.nc"):
        set_up(project, data, mask=mask, **given)
        versions.add(project.build()["version"])
    assert len(versions) == 1
    state, forcing = (grids.normalised(OCEAN, names) for names in (PROGNOSTIC, BOUNDARY))
    grids.assert_window(Windows("ocean", store=project.store)[0], state, forcing, 0, 1, 4)
    set_up(project, data, mask="see", **given)
    assert "Did you mean 'sea'?" in failure(project)
    set_up(project, data, splits=["all"])
    assert "come from the split 'train', and there is none" in failure(project, 2)


def spoiled(value, at=np.s_[14, 2, 2]):
    data = OCEAN.copy(deep=True)
    data.zos[at] = value
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(np.inf), "1975-03-14T12:00:00: 'zos' is inf on water, at latitude 20"),
        (spoiled(1e20), r"'zos' is 1e\+20 on water"),
        (spoiled(np.nan, 14), "'zos' has no value on water at 1975-03-14"),
        (spoiled(0.1, np.s_[:]), "'zos' has a standard deviation of zero"),
        (OCEAN.drop_isel(time=3), "times are missing between 1975-01-13"),
        (OCEAN.isel(time=slice(9)), "split 'val': the range .* lies outside the record"),
    ],
)
def test_bad_data_is_not_published(project, data, message, monkeypatch):
    monkeypatch.setenv("PANDERA_VALIDATION_DEPTH", "SCHEMA_ONLY")
    set_up(project, data)
    assert re.search(message, failure(project))
    assert project.run("export", "ocean", project.root / "out").status != 0


@pytest.mark.parametrize("fill", [netCDF4.default_fillvals["f4"], np.finfo("f4").min])
def test_nor_is_a_fill_value_that_a_conversion_to_zarr_left_behind(project, fill):
    set_up(project, spoiled(fill).isel(time=slice(13, 16)), "ocean.zarr", None)
    assert f"'zos' is {fill:g} on water" in failure(project)


@pytest.mark.parametrize("dropped", [[], ["wetmask"]])
def test_a_missing_chunk_blocks_the_release(project, dropped):
    path = set_up(project, OCEAN.drop_vars(dropped), "ocean.zarr")
    version = project.build()["version"]
    (path / "zos/15.0.0").unlink()
    assert "zos/15.0.0 of 'zos' is missing, and it covers water" in failure(project)
    assert project.release("ocean").manifest.version == version


def test_a_source_that_changes_after_its_scan_is_caught(project):
    path, pack = set_up(project, splits=None, max_count=20), span.Span.__init__
    calls = []

    def changing(self, inputs):
        if calls:
            grids.write(spoiled(1), path)
        calls.append(pack(self, inputs))

    with mock.patch.object(span.Span, "__init__", changing):
        assert "changed while it was being read" in failure(project)


def test_warnings(project):
    set_up(project, spoiled(np.nan), splits={"train": {"start": "1970-01-01"}})
    told = " ".join(project.try_build().err.split())
    assert "only partly covered by the record" in told
    assert "1 values on water are NaN" in told


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ("start: 1975-02-30", 0, ""),
        ("start: '1975-02-30'", 0, ""),
        ("start: 1975-02-31", 2, "no date in its 360_day calendar"),
        ("strat: 1975-02-01", 2, "line 8 .* unknown key 'strat'. Did you mean 'start'?"),
        ("end: 1975", 2, "line 8 .* written as 2013-10-05"),
    ],
)
def test_the_keys_of_a_split(project, keys, status, message):
    grids.write(grids.ocean(calendar="360_day"), project.data / "ocean.nc")
    project.catalog.write_text(
        "datasets:\n  ocean:\n    recipe: grid\n    source: data/ocean.nc\n"
        f"    params: {{prognostic: [zos]}}\n    splits:\n      train:\n        {keys}\n"
    )
    assert re.search(message, failure(project, status))
    if not status:
        assert Rollout("ocean", store=project.store)[0]["key"] == "1975-03-03T12:00:00"


def test_a_zarr_store_at_a_url(project):
    path = set_up(project, OCEAN.isel(time=slice(3)), "ocean.zarr", None, max_count=20)
    version = project.build()["version"]
    shutil.rmtree(project.store)
    project.write_catalog(ocean=grids.grid_entry(path.as_uri(), max_count=20))
    assert project.build()["version"] == version


def test_export_gives_one_store_for_each_split(project):
    set_up(project)
    project.build()
    for name, link in (("linked", ["--link"]), ("copied", [])):
        out = project.root / name
        for _ in range(2):
            assert project.run("export", "ocean", out, *link).status == 0
        assert sorted(os.listdir(out)) == [
            ".huggingface.yaml",
            *(f"{split}.zarr{x}" for split in ("train", "val") for x in ("", ".parquet")),
        ]
        val = xr.open_zarr(out / "val.zarr")
        values = (val["fields"] * val["std"] + val["mean"]).where(val["mask"])
        np.testing.assert_allclose(values.sel(channel="thetao_2"), OCEAN.thetao[12:, 2], atol=1e-5)
        assert list(val.time.values) == list(OCEAN.time.values[12:])
        np.testing.assert_array_equal(val.lon, OCEAN.x)
    grids.write(OCEAN, out / "val.zarr")
    assert "is no export" in project.run("export", "ocean", out).err
    assert "thetao" in xr.open_zarr(out / "val.zarr")


@pytest.mark.parametrize("given", ["data", "data/OM4.zarr", "parts", "parts/*.nc"])
def test_init_guesses_an_entry_that_builds(project, given):
    if given.startswith("data"):
        grids.write_with_statistics(OCEAN.isel(time=slice(10)), project.data / "OM4.zarr")
    for at in (0, 5):
        grids.write(OCEAN.isel(time=slice(at, at + 5)), project.root / f"parts/{at}.nc")
    result = project.run("init", project.root / given)
    assert result.status == 0, result.err
    assert project.build()["samples"] == 10
    [name] = load_catalog(project.catalog).datasets
    windows = Windows(name, store=project.store)
    assert windows.prognostic == ("sea_ice", "thetao_0", "thetao_1", "thetao_2", "zos")
    assert windows.boundary == ("hfds",)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("ostia_monthly.nc", {"prognostic": ["surface_temperature"]}),
        ("levitus_4deg_monthly.nc", {"prognostic": ["thetao_9", "so_0"], "boundary": ["tauuo"]}),
    ],
)
def test_real_files(project, real_data, name, params):
    path = real_data / "grids" / name
    project.write_catalog(real={"recipe": "grid", "source": str(path), "params": params})
    project.build()
    rollout = Rollout("real", hist=0, store=project.store)
    found = np.stack([rollout.denormalize(item["label"])[0] for item in rollout])
    with xr.open_dataset(path, decode_times=False) as file:
        expected = (
            file.thetao.where(file.wetmask)[:, 9] if "so" in file else file.surface_temperature
        )
        np.testing.assert_allclose(found, expected[1:], rtol=1e-6, atol=1e-5)


def test_the_example_emulator_beats_persistence_on_the_demo_ocean(project, capsys):
    shutil.copy(REPOSITORY / "shardyard.yaml", project.catalog)
    write_ocean(project.root / "demo/synthetic_ocean.zarr")
    project.build("synthetic_ocean")
    write_ocean(project.root / "demo/synthetic_ocean.zarr")
    assert project.build("synthetic_ocean")["built"] == 0
    arguments = ["", "synthetic_ocean", "--store", str(project.root / "demo/store")]
    arguments += ["--epochs", "15"]
    with mock.patch("sys.argv", arguments):
        runpy.run_path(str(REPOSITORY / "examples/train_emulator.py"), run_name="__main__")
    emulator, persistence = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert emulator < persistence / 2
