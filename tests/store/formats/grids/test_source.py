"""Reading ordinary files rightly or refusing them, compared with xarray and netCDF4."""

import itertools
import tempfile
import warnings
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_store import ShardyardError
from shardyard_store.formats.grids.selection import parse_select
from shardyard_store.formats.grids.source import GridSource
from shardyard_store.formats.grids.times import Period, Times
from shardyard_store.formats.grids.units import same_units
from tests import grids

RECORD = grids.weather(6)[["z", "t2m"]]
EARLY, LATE = RECORD.isel(time=slice(3)), RECORD.isel(time=slice(3, None))


def opened(sources, *channels, select=None, boundary=()):
    return GridSource(sources, channels, boundary, parse_select(select or {}))


def values_of(source):
    states = np.empty((len(source.times), *source.shape), "f4")
    source.read(range(source.shape[0]), dict(enumerate(states)), None)
    return states


def written(folder, *parts):
    return [grids.write(part, folder / f"{name}.nc") for name, part in zip("abcd", parts)]  # noqa: B905


def refused(message):
    return pytest.raises(ShardyardError, match=message)


def cut(items, draw):
    """`items` in consecutive pieces."""
    cuts = draw(st.sets(st.integers(1, len(items) - 1), max_size=1))
    return [items[a:b] for a, b in itertools.pairwise([0, *cuts, len(items)])]


@settings(max_examples=25)
@given(st.data())
def test_a_record_that_is_cut_into_files_in_any_way_reads_as_xarray_joins_it(data):
    draw, parts = data.draw, []
    for times in cut(range(6), draw):
        groups = cut(draw(st.permutations([0, 1, 2])), draw)
        for number, levels in enumerate(groups):
            part = RECORD.isel(time=list(times), level=list(levels))
            part = part.drop_vars("t2m") if number else part
            part = part.transpose(*draw(st.permutations(list(part.dims))))
            if len(levels) == 1 and draw(st.booleans()):
                part = part.isel(level=0)
            if len(times) == 1 and draw(st.booleans()):
                part = part.isel(time=0)
            names = {"level": "pressure_level", "time": "valid_time"}
            parts.append(part.rename(names) if draw(st.booleans()) else part)
    with tempfile.TemporaryDirectory() as folder:
        paths, decoded = [], []
        for number, part in enumerate(draw(st.permutations(parts))):
            paths.append(path := Path(folder, f"{number}.{draw(st.sampled_from(['nc', 'zarr']))}"))
            packing = {"dtype": "i2", "scale_factor": 2.0 + number, "add_offset": 57_000.0}
            encoding = {"z": packing | {"_FillValue": -32767}} if draw(st.booleans()) else {}
            if path.suffix == ".nc":
                part.to_netcdf(path, encoding=encoding)
            else:
                part.to_zarr(path, encoding=encoding, consolidated=False)
            own = xr.load_dataset(path, **{"consolidated": False} if path.is_dir() else {})
            usual = {"pressure_level": "level", "valid_time": "time"}
            own = own.rename(usual if "valid_time" in own.coords else {})
            z = own.z.expand_dims([name for name in ("time", "level") if name not in own.dims])
            decoded.append(z.transpose("time", "level", "latitude", "longitude"))
        found = values_of(opened(paths, "z@250", "t2m", "z@850"))
    expected = xr.merge(decoded, join="outer", compat="no_conflicts").z.astype("f4")
    np.testing.assert_array_equal(found[:, [0, 2]], expected.sel(level=[250, 850]))
    np.testing.assert_array_equal(found[:, 1], RECORD.t2m)


@settings(max_examples=80)
@given(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "f4", "f8"]), st.data())
def test_missing_data_is_what_netcdf4_masks(kind, data):
    draw, default = data.draw, netCDF4.default_fillvals[kind]
    numbers = st.integers(0 if kind[0] == "u" else -20, 20)
    stored = np.array(draw(st.lists(numbers | st.just(default), min_size=12, max_size=12)), kind)
    attributes = draw(
        st.fixed_dictionaries(
            {},
            optional={
                "valid_range": st.tuples(numbers, numbers).map(sorted),
                "valid_min": numbers,
                "valid_max": numbers,
                "missing_value": numbers,
            },
        )
    )
    attributes = {name: np.array(value, kind) for name, value in attributes.items()}
    if draw(st.booleans()):
        attributes |= {"scale_factor": 0.5, "add_offset": 3.0}
    if kind[0] == "i" and draw(st.booleans()):
        attributes["_Unsigned"] = "true"
    fill = draw(st.sampled_from([None, False]) | numbers)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "a.nc")
        grids.weather(3, (2, 3)).coords.to_dataset().to_netcdf(path)
        with netCDF4.Dataset(path, "a") as file:
            variable = file.createVariable(
                "v", kind, ("time", "latitude", "longitude"), fill_value=fill
            )
            variable.set_auto_maskandscale(False)
            variable[:2] = stored.reshape(2, 2, 3)
            if fill is False:  # with no prefilling, an unwritten time may hold anything
                variable[2] = 1
            variable.setncatts(attributes)
        with netCDF4.Dataset(path) as file:
            expected = np.ma.filled(file["v"][:].astype("f4"), np.nan)
        found = values_of(opened([path], "v"))[:, 0]
    is_checked = np.abs(np.nan_to_num(expected)) < 1e30  # netCDF4 keeps this beside a `_FillValue`
    np.testing.assert_array_equal(found[is_checked], expected[is_checked])


def test_a_valid_range_holds_in_zarr_and_in_a_dataset_that_xarray_has_unpacked(tmp_path):
    data = RECORD[["t2m"]].copy(deep=True)
    data.t2m[:, 0, 0] = 310
    expected = data.t2m.where(data.t2m < 305)
    data.t2m.attrs["valid_max"] = 305.0
    zarr = grids.write(data, tmp_path / "a.zarr")
    data.t2m.attrs["valid_max"] = np.int16(25_000)
    packing = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 280.0, "_FillValue": -32767}
    data.to_netcdf(tmp_path / "a.nc", encoding={"t2m": packing})
    # As NCEP's reanalysis has it: in the data's units, on a packed variable.
    data.t2m.attrs = {"valid_range": np.float32([200, 305])}
    data.to_netcdf(tmp_path / "b.nc", encoding={"t2m": packing})
    for source in (zarr, xr.open_dataset(tmp_path / "a.nc"), tmp_path / "b.nc"):
        np.testing.assert_allclose(values_of(opened([source], "t2m"))[:, 0], expected, atol=1e-3)


def test_a_range_that_netcdf4_ignores_is_named_in_a_warning(tmp_path):
    data = RECORD.assign(t2m=RECORD.t2m.assign_attrs(valid_min=280.1))
    source = opened(written(tmp_path, data), "t2m")
    np.testing.assert_array_equal(values_of(source)[:, 0], RECORD.t2m)
    assert "The `valid_min` of 't2m'" in source.warnings()[0]


@pytest.mark.parametrize(
    ("dtype", "zarr_format", "encoding"),
    [
        ("i2", 3, {}),
        ("i2", 2, {}),
        ("f4", 3, {"fill_value": 0, "compressors": None, "chunks": (1, 4, 6)}),
        ("f4", 3, {"fill_value": 0, "shards": (3, 4, 6)}),
        ("f4", 3, {"dtype": "i2", "scale_factor": 0.5, "add_offset": 7.0, "_FillValue": -99}),
    ],
)
def test_an_absent_chunk_with_a_finite_fill_is_that_value(tmp_path, dtype, zarr_format, encoding):
    rain = RECORD.t2m.round().astype(dtype).copy()
    rain[:, :2] = rain[4] = encoding.get("add_offset", 0)
    path, encoding = tmp_path / "a.zarr", {"rain": {"chunks": (1, 2, 6)} | encoding}
    rain.to_dataset(name="rain").to_zarr(
        path, encoding=encoding, zarr_format=zarr_format, consolidated=False
    )
    assert not [*path.glob("rain/c/4/*/*"), *path.glob("rain/4.*")]
    source, state = opened([path], "rain"), np.empty((6, 1, 4, 6), "f4")
    source.read([0], dict(enumerate(state)), np.ones((1, 4, 6), bool))
    np.testing.assert_array_equal(state[:, 0], rain)
    assert [t for t in range(6) if source.holds_only_fill(state[t, 0], t, 0)] == [4]


def units(data, name, text):
    return data.assign({name: data[name].assign_attrs(units=text)})


def scalar(data, level):
    return data.sel(level=level)


def curved(data, shift=0):
    """On a curvilinear grid as NEMO writes it, with no coordinates along y and x."""
    lat, lon = np.meshgrid(data.latitude, data.longitude, indexing="ij")
    data = data.rename(latitude="y", longitude="x").drop_vars(["y", "x"])
    return data.assign_coords(
        nav_lat=(("y", "x"), lat + lon / 100 + shift), nav_lon=(("y", "x"), lon + lat / 10)
    )


@pytest.mark.parametrize(
    ("first", "second", "channel", "message"),
    [
        (EARLY, units(LATE, "t2m", "degC"), "t2m", "units of 't2m' are 'degC'"),
        (EARLY, units(LATE, "level", "Pa"), "z@500", "units of the levels of 'z' are 'Pa'"),
        (EARLY, LATE.convert_calendar("noleap"), "t2m", "has the calendar noleap"),
        (EARLY, LATE.isel(latitude=slice(None, None, -1)), "t2m", "another `latitude`"),
        (EARLY, LATE.assign_coords(longitude=LATE.longitude - 180), "t2m", "another `longitude`"),
        (EARLY, LATE.drop_vars(["latitude", "longitude"]), "t2m", "Only one of"),
        (curved(EARLY), curved(LATE, 1), "t2m", "another `nav_lat`"),
        (EARLY, LATE.rename(latitude="j", longitude="i"), "t2m", r"and \(time, j, i\) in"),
        (scalar(EARLY, 500), scalar(LATE, 850), "z", "level 500 in .* and 850 in .*'z@500'"),
        (EARLY.drop_vars("level"), LATE, "z_0", "cannot be matched"),
        (EARLY.drop_vars("level"), LATE.drop_vars("level").isel(level=[1, 2]), "z_0", "matched"),
        (EARLY.isel(level=0, drop=True), LATE, "z", r"\(time, level, latitude, longitude\) in"),
        (EARLY, LATE.isel(level=0, drop=True), "z@500", "therefore lacks the channel 'z@500'"),
        (EARLY.assign_coords(number=0), LATE.assign_coords(number=1), "t2m", "select: {number"),
        (EARLY.expand_dims(member=[0]), LATE.expand_dims(member=[1]), "t2m", "select: {member"),
    ],
)
def test_files_that_disagree_are_refused_by_name(tmp_path, first, second, channel, message):
    with refused(message) as error:
        opened(written(tmp_path, first, second), channel)
    assert "a.nc" in str(error.value)
    assert "b.nc" in str(error.value)


@pytest.mark.parametrize(("origin", "cell"), [(5_400_000, 30), (300, 0.002)])
def test_fine_grids_may_differ_by_rounding_but_not_by_a_cell(tmp_path, origin, cell):
    x = origin + cell * np.arange(6.0)
    early = EARLY.assign_coords(longitude=x)
    rounded = written(tmp_path / "rounded", early, LATE.assign_coords(longitude=x.astype("f4")))
    np.testing.assert_array_equal(values_of(opened(rounded, "t2m"))[:, 0], RECORD.t2m)
    with refused("another `longitude`"):
        opened(written(tmp_path, early, LATE.assign_coords(longitude=x + cell)), "t2m")


@pytest.mark.parametrize(
    ("missing", "fill", "warns"),
    [(-999.9, None, True), ("-999", None, True), (1e20, 1e20, False), (np.nan, None, False)],
)
def test_a_missing_value_that_masks_nothing_is_named_in_a_warning(tmp_path, missing, fill, warns):
    RECORD.to_netcdf(path := tmp_path / "a.nc", encoding={"t2m": {"_FillValue": fill}})
    with netCDF4.Dataset(path, "a") as file:
        file["t2m"].setncattr("missing_value", missing)
    assert any("`missing_value` of 't2m'" in w for w in opened([path], "t2m").warnings()) == warns


def test_times_may_be_in_nanoseconds(tmp_path):
    encoding = {"time": {"units": "nanoseconds since 1970-01-01"}}
    RECORD.to_netcdf(path := tmp_path / "a.nc", encoding=encoding)
    assert opened([path], "t2m").times.keys() == list(np.datetime_as_string(RECORD.time, "s"))


@pytest.mark.parametrize(
    ("lost", "months", "runs"), [(4, [1, 4, 7, 10], [4]), (6, [1, 4, 10], [2, 1])]
)
def test_every_third_month_counts_the_missing_ones(lost, months, runs):
    dates = [f"2021-{month:02}-15" for month in np.delete(np.arange(1, 13), lost)]
    _, times = Period(frequency=3, gaps="skip").pick(Times.of_dates(dates, "standard"), "")
    assert [date.month for date in times.dates()] == months
    assert [len(run) for run in times.runs()] == runs


def test_a_file_that_has_lost_its_packing_or_a_level_is_refused_by_name(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    paths = written(tmp_path, EARLY, LATE.assign(t2m=LATE.t2m.astype("i2")).sel(level=[500]))
    EARLY.to_netcdf(paths[0], encoding={"t2m": packing})
    with refused(r"packed in only one of .*b\.nc and .*a\.nc"):
        opened(paths, "t2m")
    with refused(r"18:00:00 is missing for 'z@850': .*b\.nc has that time .*a\.nc"):
        opened(paths, "z@500", "z@850").require_every_channel(np.arange(6))


def test_the_old_and_the_new_files_of_the_climate_data_store_agree(tmp_path):
    old = units(units(EARLY, "level", "millibars"), "z", "m2 s-2")
    old.time.encoding = {"calendar": "gregorian", "units": "hours since 1900-01-01"}
    new = LATE.isel(level=[2, 1, 0]).rename(level="pressure_level", time="valid_time")
    new = new.assign_coords(number=0, expver=("valid_time", ["0001", "0001", "0005"]))
    source = opened(written(tmp_path, old, new), "z_0", "z@250.0")
    np.testing.assert_array_equal(values_of(source), RECORD.z.sel(level=[850, 250]))
    assert [each.level for each in source.info().values()] == [850, 250]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("m s**-1", "m/s", True),
        ("W m^-2", "W/m2", True),
        ("kg.m-2.s-1", "kg/m2/s", True),
        ("degrees C", "Celsius", True),
        ("K", "degC", False),
        ("m", "mm", False),
        ("m s-1", "m s-2", False),
        ("1e-3", "1", False),
    ],
)
def test_units_are_compared_whatever_their_spelling(one, other, same):
    assert same_units(one, other) is same


MEANS = RECORD.mean(["time", "latitude", "longitude"], keep_attrs=True)


@pytest.mark.parametrize(
    "means",
    [
        MEANS.isel(level=[2, 0, 1]).rename(level="pressure_level"),
        MEANS.drop_vars("level"),
        MEANS.sel(level=500),
        {"z_1": MEANS.z[1].item()},
        {"z@500.0": MEANS.z[1].item()},
    ],
)
def test_statistics_are_matched_by_level(means):
    assert opened([RECORD], "z@500").statistic(means, "means") == [MEANS.z[1]]


@pytest.mark.parametrize(
    ("data", "channel", "means", "message"),
    [
        (RECORD, "t2m", units(MEANS, "t2m", "degC"), "units of 't2m'"),
        (RECORD, "z_0", MEANS.assign_coords(level=[1, 2, 3]), "lacks the channel 'z_0'"),
        (RECORD, "z_0", MEANS.isel(level=[1, 2]).drop_vars("level"), "cannot be matched"),
        (RECORD, "z@500", MEANS.sel(level=850), "lacks the channel"),
        (scalar(RECORD, 500), "z", MEANS.sel(level=850), "has the level 850"),
    ],
)
def test_statistics_that_disagree_are_refused_by_name(tmp_path, data, channel, means, message):
    data, means = written(tmp_path, data, means)
    with refused(message) as error:
        opened([data], channel).statistic(means, "means")
    assert "a.nc" in str(error.value)
    assert "b.nc" in str(error.value)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize(
    ("name", "labels", "wanted"),
    [("number", [0, 1], 1), ("expver", ["0001", "0005"], 5), ("member_id", ["r1", "r2"], "r2")],
)
def test_a_further_dimension_needs_select(tmp_path, name, labels, wanted, suffix):
    data = xr.concat([RECORD, RECORD + 1], name).assign_coords({name: labels})
    path = grids.write(data, tmp_path / f"a.{suffix}", chunks={name: 2 if wanted == 1 else 1})
    for channel in ("t2m", "t2m_0", "z@500"):
        with refused(rf"also has the dimension '{name}'.* select: {{{name}: {labels[0]}}}"):
            opened([path], channel)
    found = values_of(opened([path], "t2m", "z@500", select={name: wanted}))
    np.testing.assert_array_equal(found, np.stack([RECORD.t2m, RECORD.z[:, 1]], 1) + 1)
    with refused(f"has only {labels[0]}, {labels[1]}"):
        opened([path], "t2m", select={name: 7})
    with refused("'numbr', which is no dimension"):
        opened([path], "t2m", select={"numbr": 0})


def test_select_picks_among_files_and_sees_a_dimension_that_only_the_last_has(tmp_path):
    members = written(tmp_path, *((RECORD + n).assign_coords(number=n) for n in range(2)))
    found = values_of(opened(members, "t2m", select={"number": 1}))
    np.testing.assert_array_equal(found[:, 0], RECORD.t2m + 1)
    paths = written(tmp_path, EARLY, LATE.expand_dims(expver=[1, 5]))
    with refused(r"b\.nc also has the dimension 'expver'"):
        opened(paths, "t2m")
    found = values_of(opened(paths, "t2m", select={"expver": 1}))
    np.testing.assert_array_equal(found[:, 0], RECORD.t2m)


def test_an_unmarked_dimension_has_indices_but_no_levels():
    data = RECORD.assign(ice=RECORD.z.rename(level="category").drop_vars("category"))
    source = opened([data], "ice_2")
    np.testing.assert_array_equal(values_of(source)[:, 0], RECORD.z[:, 2])
    assert source.info()["ice_2"].level is None
    with refused("also has the dimension 'category'"):
        opened([data], "ice")


@settings(max_examples=40)
@given(
    st.sampled_from([0, -180]),
    st.integers(-180, 360),
    st.integers(31, 300),
    st.sampled_from(["a.nc", "raw.zarr", "tiled.zarr"]),
)
def test_a_region_runs_eastward_from_its_first_longitude(origin, west, width, name):
    data = grids.weather(2, (4, 12))[["t2m"]]
    data = data.assign_coords(longitude=data.longitude + origin)
    east = (west + width + 180) % 360 - 180
    with tempfile.TemporaryDirectory() as folder:
        options = {"chunks": {"longitude": 5, "latitude": 2}} if name == "tiled.zarr" else {}
        path = grids.write(data, Path(folder, name), **options)
        source = opened([path], "t2m", select={"lat": [-30, 80], "lon": [west, east]})
        found = values_of(source)[:, 0]
    eastward = [each % 360 for each in range(west, west + width + 1) if each % 30 == 0]
    expected = data.assign_coords(longitude=data.longitude % 360).t2m[:, :3].sel(longitude=eastward)
    np.testing.assert_array_equal(found, expected)
    assert (source.geometry.longitudes % 360).tolist() == eastward


def marked(**attributes):
    data = RECORD[["t2m"]].rename(time="a", latitude="b", longitude="c").transpose("c", "a", "b")
    return data.assign_coords({n: data[n].assign_attrs(each) for n, each in attributes.items()})


def auxiliary():
    data = marked(b={"units": "degrees_north"}, c={"units": "degrees_east"})
    coordinates = {f"{name}{name}": data[name].variable.to_base_variable() for name in "abc"}
    return data.drop_vars(list("abc")).assign_coords(coordinates)


def forecast():
    began = RECORD.time - np.timedelta64(6, "h")
    data = RECORD.assign_coords(valid_time=RECORD.time.assign_attrs(standard_name="time"))
    attributes = {"standard_name": "forecast_reference_time"}
    return data.assign_coords(time=("time", began.values, attributes))


@pytest.mark.parametrize(
    "data",
    [
        marked(b={"units": "degrees_north"}, c={"units": "degree_E"}),
        marked(b={"axis": "Y"}, c={"axis": "X"}),
        marked(b={"standard_name": "grid_latitude"}, c={"standard_name": "grid_longitude"}),
        marked(b={"cartesian_axis": "Y"}, c={"standard_name": "projection_x_coordinate"}),
        auxiliary(),
        auxiliary().reset_coords(),
        forecast(),
    ],
)
def test_axes_are_found_however_cf_marks_them(tmp_path, data):
    source = opened(written(tmp_path, data), "t2m")
    np.testing.assert_array_equal(values_of(source)[:, 0], RECORD.t2m)
    np.testing.assert_array_equal(source.geometry.latitudes, RECORD.latitude)
    assert source.times.keys() == np.datetime_as_string(RECORD.time, "s").tolist()


def test_a_forecast_runs_along_its_steps_or_takes_one():
    steps = RECORD.time - RECORD.time[0]
    data = RECORD.assign_coords(step=steps).swap_dims(time="step").rename(time="valid_time")
    assert len(opened([data.assign_coords(time=RECORD.time.values[0])], "t2m").times) == 6
    many = RECORD.expand_dims(step=steps.values[:2], axis=1)
    many = many.assign_coords(valid_time=(many.time + many.step).assign_attrs(standard_name="time"))
    many.time.attrs["standard_name"] = "forecast_reference_time"
    with refused("also has the dimension 'step'"):
        opened([many], "t2m")
    assert opened([many], "t2m", select={"step": 6}).times.key(0) == "2020-01-01T06:00:00"


def test_a_curvilinear_grid_keeps_its_coordinates_unless_they_repeat_its_axes():
    data = curved(RECORD)
    geometry = opened([data], "t2m", select={"lat": [0, 90]}).geometry
    np.testing.assert_array_equal(geometry.latitudes, data.nav_lat[:2])
    np.testing.assert_array_equal(geometry.longitudes, data.nav_lon[:2])
    mesh = RECORD.rename(latitude="y", longitude="x")
    mesh = mesh.assign_coords(dict(zip(("lat", "lon"), xr.broadcast(mesh.y, mesh.x), strict=True)))
    np.testing.assert_array_equal(opened([mesh], "t2m").geometry.latitudes, mesh.y)


def test_only_a_level_gets_a_levels_mask():
    ocean = grids.ocean(2)
    air = ocean.thetao.rename(lev="plev").assign_coords(plev=("plev", [9, 8, 7], {"units": "hPa"}))
    ocean.lev.attrs["units"] = "m"
    ocean = ocean.assign(u_2=ocean.zos, ta=air, so_2=ocean.zos)
    turned = ocean.wetmask.isel(lev=[0, 2, 1]).rename(lev="depth")
    for data in (ocean, ocean.assign(wetmask=turned)):
        mask = opened([data], "u_2", "ta_2", "so_2", "thetao@22.5", "thetao_1").mask()
        np.testing.assert_array_equal(mask, ocean.wetmask[[0, 0, 2, 2, 1]])


def test_a_valid_range_from_before_a_computation_masks_nothing(tmp_path):
    kelvin = RECORD[["t2m"]].astype("f4")
    kelvin["t2m"] = kelvin["t2m"].assign_attrs(valid_range=np.array([150, 350], "f4"))
    [path] = written(tmp_path, kelvin)
    with xr.open_dataset(path) as data, xr.set_options(keep_attrs=True):
        celsius = (data - np.float32(273.15)).load()
    np.testing.assert_array_equal(values_of(opened([celsius], "t2m"))[:, 0], celsius["t2m"].values)


def test_files_of_different_members_are_refused_but_a_scenario_continues_its_history(tmp_path):
    early = EARLY.assign_attrs(variant_label="r1i1p1f1", experiment_id="historical")
    late = LATE.assign_attrs(variant_label="r1i1p1f1", experiment_id="ssp585")
    assert len(opened(written(tmp_path, early, late), "t2m").times) == 6
    with refused(r"a\.nc has the `variant_label` r1i1p1f1, and .*b\.nc has r2i1p1f1"):
        opened(written(tmp_path, early, late.assign_attrs(variant_label="r2i1p1f1")), "t2m")


@pytest.mark.parametrize("second", [1000.0001, 1000.004])
def test_levels_too_close_to_name_keep_their_indices(second):
    data = RECORD.isel(level=[0, 1]).assign_coords(level=[1000.0, second])
    assert np.array_equal(values_of(opened([data], "z_0", "z_1")), data["z"].values)
    with refused("no channel 'z@1000'"):
        opened([data], "z@1000")


@pytest.mark.parametrize("later", [[1000.004, 1000.0], [500.0, 500.001], [1000.0, 500.0]])
def test_close_levels_are_read_by_index_only_if_the_files_agree(tmp_path, later):
    early, late = (
        each.isel(level=[0, 1]).assign_coords(level=[1000.0, 1000.004]) for each in (EARLY, LATE)
    )
    assert len(opened([early, late], "z_0").times) == 6
    with refused(r"differ between .*b\.nc and .*a\.nc, and some are too close"):
        opened(written(tmp_path, early, late.assign_coords(level=later)), "z_0")


def test_a_model_may_be_forced_by_data_of_another_source(tmp_path):
    model = RECORD[["z"]].assign_attrs(activity_id="OMIP", source_id="GFDL-OM4p5B")
    forcing = RECORD[["t2m"]].assign_attrs(activity_id="input4MIPs", source_id="MRI-JRA55-do")
    assert opened(written(tmp_path, model, forcing), "z_0", boundary=["t2m"]).shape[0] == 2


@pytest.mark.parametrize(("below", "level"), [(None, 0), (np.nan, 1), (0, 1)])
def test_numbered_neighbours_are_levels_only_if_they_end_at_the_sea_floor(below, level):
    field = RECORD["t2m"]
    water = xr.ones_like(field.isel(time=0, drop=True), bool)
    deep = water.copy()
    deep[:2] = False
    field = field if below is None else field.where(deep, below)
    data = xr.Dataset({"wave_1": field, "wave_2": field, "mask_0": water, "mask_1": deep})
    assert np.array_equal(opened([data], "wave_1").mask()[0], data[f"mask_{level}"])


def test_a_date_alone_warns_on_daily_data_at_midnight_but_not_at_noon():
    said = []
    for hour in ("12", "00"):
        times = Times.of_dates([f"2020-01-0{day}T{hour}:00" for day in (1, 2, 3)], "standard")
        assert times.between(None, "2020-01-02", "here", said.append).stop == 1 + len(said)
    assert "2020-01-02T00:00" in said[0]


def test_groups_are_named(tmp_path):
    RECORD.to_netcdf(tmp_path / "a.nc", group="surface")
    with refused(r"a\.nc keeps its variables in groups \(surface\)"):
        opened([tmp_path / "a.nc"], "t2m")
