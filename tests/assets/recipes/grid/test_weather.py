"""Weather records through the `grid` recipe: its options, `open_xarray`, exports and `init`."""

import pickle
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr

from shardyard_loaders import Loader, Rollout, Windows, open_xarray
from shardyard_store.releases.grid_reader import ReleasedStates
from tests import grids
from tests.helpers import Project
from tests.store.formats.grids.test_source import curved

RECORD = grids.weather(16)
STATE = ["z@500", "z@250", "t2m"]
SPLITS = {"train": {"end": "2020-01-04T00:00"}, "val": {"start": "2020-01-04T00:00"}}


def set_up(project, data=RECORD, name="era.nc", splits=SPLITS, **params):
    if data is not None:
        grids.write(data, project.data / name)
    params = {"prognostic": STATE, "boundary": [], "max_count": 5} | params
    entry = grids.grid_entry(f"data/{name}", splits, **params)
    project.write_catalog(era=entry | {"engine": {"kind": "inline"}})


def told(project, status=0):
    result = project.try_build()
    assert result.status == status, result.err
    assert "Traceback" not in result.err
    return " ".join(result.err.split())


def states(data):
    return np.stack([data.z.sel(level=500), data.z.sel(level=250), data.t2m], 1).astype("f8")


def exported(project, split="train"):
    assert project.run("export", "era", project.root / "out").status == 0
    return xr.open_zarr(project.root / f"out/{split}.zarr")


def test_a_release_says_what_each_channel_is(project):
    area = ("latitude", "longitude"), np.ones((4, 6)), {"units": "m2"}
    set_up(project, RECORD.assign_coords(area=area), boundary=["insolation"], static="orography")
    assert not told(project).count("warning")
    windows = Windows("era", inputs=2, targets=1, steps=2, store=project.store)
    assert windows.levels == {"z@500": 500, "z@250": 250, "t2m": None, "insolation": None}
    assert windows.static_names == ("orography",)
    expected = (RECORD.orography - RECORD.orography.mean()) / RECORD.orography.std()
    np.testing.assert_allclose(windows.static, [expected], atol=1e-4)
    static = windows.denormalize(windows.static, "static")
    np.testing.assert_allclose(static, [RECORD.orography], rtol=1e-6)

    train = states(RECORD.isel(time=slice(12)))
    with mock.patch.object(ReleasedStates, "read", side_effect=AssertionError):
        found = dict(windows.statistics)
    np.testing.assert_allclose(found["mean"], [*train.mean((0, 2, 3)), 340], rtol=1e-6)
    np.testing.assert_allclose(found["std"], [*train.std((0, 2, 3)), 440], rtol=1e-6)
    tendency = np.diff(train, axis=0).std((0, 2, 3))
    np.testing.assert_allclose(found["tendency_std"][:3], tendency, rtol=1e-5)
    daily = Rollout("era", "val", frequency="12h", hist=0, store=project.store)
    tendency = np.diff(train[::2], axis=0).std((0, 2, 3))
    np.testing.assert_allclose(daily.statistics["tendency_std"][:3], tendency, rtol=1e-4)

    with mock.patch.object(ReleasedStates, "read", side_effect=AssertionError):
        view = pickle.loads(pickle.dumps(open_xarray("era", "val", store=project.store)))
    source = RECORD.isel(time=slice(12, None)).sel(level=[250, 500])
    source = source.assign_coords(area=area).rename(latitude="lat", longitude="lon")
    xr.testing.assert_allclose(view.drop_vars("insolation"), source, rtol=1e-6)
    picked = {"time": [2, 0], "level": 1, "lat": 2, "lon": slice(5, 0, -2)}
    lazy = open_xarray("era", "val", store=project.store).z.isel(picked)
    np.testing.assert_allclose(lazy, source.z.isel(picked), rtol=1e-6)
    units = [view[name].units for name in ("z", "level", "area", "insolation")]
    assert units == ["m**2 s**-2", "hPa", "m2", "W m-2"]

    export = exported(project)
    np.testing.assert_array_equal(export["fields"].level, [500, 250, np.nan, np.nan])
    assert export["variable"].values.tolist() == ["z", "z", "t2m", "insolation"]
    np.testing.assert_array_equal(
        export["static"].sel(static_channel="orography"), RECORD.orography
    )
    np.testing.assert_array_equal(export["tendency_std"], found["tendency_std"])
    assert export["area"].units == "m2"

    in_place = Windows(
        project.data / "era.nc",
        prognostic=STATE,
        boundary=["insolation"],
        inputs=2,
        targets=1,
        steps=2,
        **{f"{k}s": dict(zip(STATE, found[k].tolist(), strict=False)) for k in ("mean", "std")},
    )
    for name in ("prognostic", "boundary", "label"):
        assert torch.equal(in_place[3][name], windows[3][name])


def test_a_release_of_format_1_gains_its_levels_and_keeps_its_version(tmp_path):
    frozen = Path(grids.__file__).parent / "frozen/format-1"
    project = Project(shutil.copytree(frozen, tmp_path / "project"))
    before = Windows("ocean", store=project.store)
    assert set(before.levels.values()) == {None}
    assert "thetao_2" in open_xarray("ocean", store=project.store)
    report = project.build("ocean")
    assert (report["version"], report["built"]) == (before.version, 0)
    after = Windows("ocean", prognostic=["thetao@22.5", "zos"], store=project.store)
    assert after.levels == {"thetao@22.5": 22.5, "zos": None, "hfds": None}
    measured = before.statistics["tendency_std"][[1, 0, 4]]
    np.testing.assert_allclose(after.statistics["tendency_std"], measured, rtol=1e-5)


def test_fixed_statistics_let_the_training_split_grow(project):
    options = {"name": "era.zarr", "splits": None, "statistics": {"end": "2020-01-02T18:00"}}
    set_up(project, RECORD.isel(time=slice(10)), **options)
    project.build()
    set_up(project, **options)
    assert list(project.stale().values()) == ["it is new", "it is new"]
    assert project.build()["reused"] == 2
    found, fixed = Windows("era", store=project.store).statistics, states(RECORD)[:7]
    np.testing.assert_allclose(found["mean"], fixed.mean((0, 2, 3)), rtol=1e-6)
    tendency = np.diff(fixed, axis=0).std((0, 2, 3))
    np.testing.assert_allclose(found["tendency_std"], tendency, rtol=1e-5)


def test_no_window_spans_a_gap(project):
    """Time 4 is absent, time 9 lacks a variable, and time 15 was never written."""
    grids.write(RECORD[["z"]].drop_isel(time=4), project.data / "z.nc")
    t2m = RECORD[["t2m"]].copy(deep=True)
    t2m.t2m[15] = np.nan
    grids.write(t2m.drop_isel(time=[4, 9]), project.data / "t.nc")
    set_up(project, None, "*.nc", None)
    assert "set `gaps` to 'skip'" in told(project, 1)
    set_up(project, None, "*.nc", None, gaps="skip", max_count=1)
    assert "no value at 2020-01-04T18:00:00. These are left out as gaps" in told(project)
    windows = Windows("era", inputs=2, targets=1, steps=1, store=project.store)
    starts = [0, 1, 5, 6, 10, 11, 12]
    assert windows.table()["key"].to_pylist() == list(
        np.datetime_as_string(RECORD.time[starts], "s")
    )
    labels = np.stack([windows.denormalize(each["label"][0]) for each in windows])
    np.testing.assert_allclose(labels, states(RECORD)[np.add(starts, 2)], rtol=1e-6)
    changes = np.diff(RECORD.t2m, axis=0)[[0, 1, 2, 5, 6, 7, 10, 11, 12, 13]]
    assert windows.statistics["tendency_std"][2] == pytest.approx(changes.std(), rel=1e-5)
    assert len(exported(project).time) == 13
    assert project.run("verify", "era").status == 0
    assert project.run("show", "era", "--output", project.root / "era.png").status == 0
    set_up(project, None, "*.nc", {"train": {"start": "2020-01-03T12:00"}}, max_count=1)
    assert "'t2m' has no value on water at 2020-01-04T18:00:00" in told(project, 1)


def test_select_and_frequency_in_a_catalog(project):
    members = xr.concat([RECORD[["z", "t2m"]] + n for n in range(2)], "number")
    select = {"number": 1, "lat": [0, 90], "lon": [-70, 70]}
    set_up(project, members, "era.zarr", None, select=select, frequency="12h")
    project.build()
    expected = members.isel(number=1, time=slice(None, None, 2), latitude=[0, 1])
    expected = expected.t2m.isel(longitude=[5, 0, 1]).rename(latitude="lat", longitude="lon")
    xr.testing.assert_allclose(open_xarray("era", store=project.store).t2m, expected, rtol=1e-6)
    set_up(project, None, "era.zarr", None, select=select, frequency="4h")
    assert "no multiple of the data's step of 6 hours" in told(project, 2)
    set_up(project, None, "era.zarr", None, select={"lat": 3})
    assert "takes a range for 'lat'" in told(project, 2)


def test_each_worker_numbers_the_levels_as_the_whole_source_does(project):
    for first, levels in ((0, (850, 500, 250)), (8, (250, 850, 500))):
        for order, level in enumerate(levels):
            part = RECORD[["z"]].isel(time=slice(first, first + 8)).sel(level=[level])
            grids.write(part, project.data / f"{first}-{order}.nc")
    set_up(project, None, "*.nc", prognostic=["z_2", "z_1"])
    project.build()
    found = open_xarray("era", "val", store=project.store).z
    np.testing.assert_allclose(found, RECORD.z[12:, [2, 1]], rtol=1e-6)


def test_splits_whose_sources_disagree_are_refused(project):
    grids.write(RECORD.isel(time=slice(12, None), level=[1, 0, 2]), project.data / "val.nc")
    splits = {"train": SPLITS["train"], "val": {"source": "data/val.nc"}}
    set_up(project, splits=splits, prognostic=["z_0"])
    assert "differs in its level of 'z_0' (500, not 850) from" in told(project, 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_valid_tells_a_missing_value_from_one_at_the_mean(project, bucket, dtype):
    data = RECORD.copy(deep=True)
    data.t2m[:, 0, 0] = data.t2m[2, 1, 1] = np.nan
    data.t2m[2, 2] = 280
    for kind, value in (("means", 280.0), ("stds", 5.0)):
        grids.write(xr.Dataset({"t2m": value}), project.data / f"era_{kind}.nc")
    given = {"means": "data/era_means.nc", "stds": "data/era_stds.nc"}
    set_up(project, data, prognostic=["t2m"], dtype=dtype, **given)
    project.build()
    [chunk, *_] = project.shard_files("era", name="fields/c/2/0/0/0")
    assert chunk.stat().st_size == 24 * np.dtype(dtype).itemsize
    assert exported(project)["fields"].dtype == dtype
    assert project.run("show", "era", "--output", project.root / "era.png").status == 0
    stored = ((data.t2m - 280) / 5).astype(dtype).astype("f4").values
    for store in (project.store, bucket.upload(project.store, "store")):
        windows = Windows("era", hist=0, steps=2, crop=(3, 5), valid=True, store=store)
        [batch, *_] = Loader(windows, 4, shuffle=False, workers=0)
        for row, (y, x) in enumerate(batch["crop_top_left"].tolist()):
            expected = stored[row + 1 : row + 3, None, y : y + 3, x : x + 5]
            np.testing.assert_array_equal(batch["valid"][row], ~np.isnan(expected))
            np.testing.assert_array_equal(batch["label"][row], np.nan_to_num(expected))
        np.testing.assert_allclose(open_xarray("era", store=store).t2m, data.t2m[:12], atol=0.01)


def test_a_value_that_half_precision_cannot_hold_is_refused(project):
    data = RECORD.copy(deep=True)
    data.t2m[14, 0, 0] = 1e6
    set_up(project, data, dtype="float16")
    assert "'t2m' has a value that is over 65504 deviations" in told(project, 1)


def test_a_static_field_may_be_stored_for_each_time_but_must_not_vary(project):
    set_up(project, RECORD.assign(lsm=RECORD.orography.expand_dims(time=RECORD.time)), static="lsm")
    project.build()
    np.testing.assert_array_equal(open_xarray("era", store=project.store).lsm, RECORD.orography)
    set_up(project, prognostic=["z@500"], static=["t2m"])
    assert "'t2m' is named as `static`, but it varies" in told(project, 1)
    set_up(project, prognostic=["orography"])
    assert "has no time. Name it under `static`" in told(project, 2)


def test_a_new_static_field_is_a_change_that_packs_nothing(project):
    set_up(project)
    version = project.build()["version"]
    set_up(project, None, static="orography")
    plan = project.run("plan", "--json").json["era"]
    assert (plan["state"], plan["stale"], plan["repairs"]) == ("changed", {}, [])
    report = project.build()
    assert (report["built"], report["version"] != version) == (0, True)


def test_a_curvilinear_grid_keeps_its_coordinates(project):
    data = curved(RECORD)
    set_up(project, data, boundary=["insolation"])
    project.build()
    context = Rollout("era", store=project.store).context
    [shard, *_] = project.shard_files("era", name="")
    for name, found in zip(("lat", "lon"), context.output_resolution_cpu, strict=True):
        np.testing.assert_array_equal(found, data[f"nav_{name}"])
        view = open_xarray("era", store=project.store).t2m
        for each in (exported(project)["fields"], xr.open_zarr(shard)["fields"], view):
            np.testing.assert_array_equal(each[name], found)
    assert project.run("show", "era", "--output", project.root / "era.png").status == 0


def test_times_that_are_only_numbered(project):
    set_up(project, RECORD.assign_coords(time=range(16)), splits=None)
    project.build()
    rollout = Rollout("era", start=8, end=12, hist=0, store=project.store)
    assert (rollout.times, rollout[2]["key"]) == ([8, 9, 10, 11], "10")
    assert exported(project).time.values.tolist() == list(range(16))
    set_up(project, None, splits=None, boundary=["sin_hour"])
    assert "'sin_hour' needs dates" in told(project, 1)


def test_warnings_name_a_date_with_no_time_and_a_time_with_only_the_fill(project):
    rain = RECORD.t2m.astype("i2").copy()
    rain[6] = rain[:, :2] = 0
    grids.write(rain.to_dataset(name="rain"), project.data / "era.zarr", 3, chunks={"latitude": 2})
    set_up(project, None, "era.zarr", {"train": {"end": "2020-01-04"}}, prognostic="rain")
    for _ in range(2):  # also when nothing is read
        warnings = told(project)
        assert "means noon" in warnings
        assert "For midnight, write 2020-01-04T00:00" in warnings
        assert "'rain' holds nothing but Zarr's fill value at 2020-01-02T12:00:00." in warnings
    np.testing.assert_allclose(open_xarray("era", store=project.store).rain, rain[:14], atol=1e-4)


def test_the_plan_says_when_a_span_is_stale_for_its_missing_data(project):
    data = RECORD.copy(deep=True)
    data.t2m[14, 0, 0] = -999
    set_up(project, data)
    project.build()
    with netCDF4.Dataset(project.data / "era.nc", "a") as file:
        file["t2m"].valid_min = np.float32(0)
    [reason] = project.stale().values()
    assert "gains the right reading of missing values" in reason


def initialised(project, path):
    result = project.run("init", path)
    return result.status, " ".join((result.out + result.err).split())


def test_init_names_levels_by_value_and_further_dimensions(project):
    for year, part in (("2019", slice(8)), ("2020", slice(8, None))):
        members = RECORD.isel(time=part).assign(t2m=lambda d: d.t2m.expand_dims(number=[0, 1]))
        grids.write(members, project.data / "era" / year / "all.nc")
    status, message = initialised(project, project.data / "era")
    assert status == 0, message
    catalog = project.catalog.read_text()
    assert 'prognostic: ["t2m", "z@850", "z@500", "z@250"]' in catalog
    assert "also has the dimension 'number'" in told(project, 2)
    project.catalog.write_text(catalog.replace("# s", "s"))
    assert project.build()["samples"] == 16
    assert Windows("era", store=project.store).static_names == ("orography",)


def test_init_sorts_levels_that_have_a_file_each(project):
    [dimension] = {*RECORD.z.dims} - {*RECORD.t2m.dims}
    for name, level in (("a", 500), ("b", 850), ("c", 250)):
        grids.write(RECORD[["z"]].sel({dimension: [level]}), project.data / "era" / f"{name}.nc")
    status, message = initialised(project, project.data / "era")
    assert status == 0, message
    assert 'prognostic: ["z@250", "z@500", "z@850"]' in project.catalog.read_text()


def test_init_speaks_of_grids_where_it_cannot_place_a_file(project):
    grids.write(RECORD.rename(latitude="j", longitude="i"), project.data / "axes.nc")
    grids.write(RECORD[["orography"]], project.data / "static.nc")
    with zipfile.ZipFile(project.data / "zip.nc", "w") as archive:
        archive.write(project.data / "axes.nc")
    (project.data / "era.grib").write_bytes(b"GRIB" + bytes(99))
    causes = {
        "axes.nc": "no horizontal axes",
        "static.nc": "no time axis",
        "zip.nc": "It is a zip archive",
        "era.grib": "It is GRIB",
    }
    for name, cause in causes.items():
        status, message = initialised(project, project.data / name)
        assert (status, "grid" in message, cause in message) == (2, True, True), message
