"""`Windows` and `Rollout`, in place and on a release."""

import datetime
import pickle
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_loaders import Loader, Mix, Rollout, Windows
from shardyard_loaders.trace import next_step
from shardyard_store import ShardyardError
from shardyard_store.formats.grids.variables import ZarrVariable
from tests import grids
from tests.grids import BOUNDARY, CHANNELS, PROGNOSTIC
from tests.helpers import Project

OCEAN = grids.ocean()
STATE, FORCING = grids.normalised(OCEAN, PROGNOSTIC), grids.normalised(OCEAN, BOUNDARY)
UNIT = {"prognostic": ["zos"], "boundary": [], "means": {"zos": 0}, "stds": {"zos": 1}}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("grids"))
    grids.write_with_statistics(OCEAN, project.data / "ocean.zarr")
    grids.write_with_statistics(grids.ocean(shape=(2, 4), seed=1), project.data / "coarse.nc")
    project.write_catalog(
        ocean=grids.grid_entry(max_count=7), coarse=grids.grid_entry("data/coarse.nc")
    )
    result = project.try_build()
    assert result.status == 0, result.err
    return project


@pytest.fixture(params=["in place", "release"])
def source(request, built):
    data = "ocean" if request.param == "release" else built.data / "ocean.zarr"
    return {"data": data, "store": built.store, **CHANNELS}


def refused(message):
    return pytest.raises(ShardyardError, match=message)


def numbered(times):
    """Each value is the number of its time."""
    values = np.arange(times, dtype="f4").reshape(-1, 1, 1)
    dates = np.datetime64("2000-01-01") + np.arange(times)
    return xr.Dataset({"zos": (("time", "lat", "lon"), values)}, {"time": dates})


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(0, 3), st.integers(1, 4), st.integers(1, 3))
def test_a_window_starts_at_every_time_that_leaves_room(times, hist, steps, stride):
    n = hist + 1
    runs = [list(range(i, times, stride))[: (steps + 1) * n] for i in range(times)]
    runs = [run for run in runs if len(run) == (steps + 1) * n]
    if not runs:
        with refused(f"has {times} times, and one window .* is longer"):
            Windows(numbered(times), hist=hist, steps=steps, stride=stride, **UNIT)
        return
    windows = Windows(numbered(times), hist=hist, steps=steps, stride=stride, **UNIT)
    [batch] = Loader(windows, len(windows), shuffle=False, workers=0)
    assert batch["prognostic"].flatten(1).tolist() == [run[:-n] for run in runs]
    assert batch["label"].flatten(1).tolist() == [run[n:] for run in runs]
    assert batch["boundary"].shape == (len(runs), steps, 0, 1, 1)


@settings(max_examples=40)
@given(st.integers(8, 30), st.integers(0, 3))
def test_a_rollout_tiles_the_times(times, hist):
    n = hist + 1
    items = list(Rollout(numbered(times), hist=hist, **UNIT))
    inputs, labels = (torch.cat([i[k] for i in items]).flatten() for k in ("prognostic", "label"))
    assert labels.tolist() == list(range(n, times - times % n))
    assert inputs.tolist() == list(range(len(labels)))


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        (grids.flat, "a.zarr", {}),
        (grids.flat, "a.zarr", {"zarr_format": 3, "chunks": {"time": 3}}),
        (lambda x: grids.flat(x, by_depth=True).rename(y="lat", x="lon"), "a.nc", {}),
        (lambda x: x.transpose("lev", ...), "a.zarr", {"chunks": {"lev": 2, "time": 3}}),
        (lambda x: x, "a.zarr", {"zarr_format": 3, "compressed": True, "chunks": {"x": 4}}),
        (lambda x: x.transpose("x", "y", ...), "a.zarr", {}),
        (
            lambda x: x.assign(wetmask=x.wetmask.where(x.wetmask).expand_dims(time=x.time)),
            "a.nc",
            {},
        ),
        (lambda x: x.drop_vars("wetmask"), "a.nc", {}),
    ],
)
def test_every_layout_gives_the_same_windows(tmp_path, layout, name, options):
    path = grids.write(layout(OCEAN), tmp_path / name, **options)
    means, stds = (each.isel(lev=[2, 0]) for each in grids.statistics(OCEAN))
    if "lev" not in layout(OCEAN).dims:
        means, stds = map(grids.flat, grids.statistics(OCEAN))
    windows = Windows(path, steps=2, stride=2, means=means, stds=stds, **CHANNELS)
    grids.assert_window(windows[3], STATE, FORCING, 3, hist=1, steps=2, stride=2)
    water = OCEAN.wetmask.values[[0, 2, 0, 0] * 2]
    np.testing.assert_array_equal(windows.context.label_mask, water)


def test_a_glob_may_divide_times_and_variables(tmp_path):
    grids.write(OCEAN[["thetao", "zos", "sea_ice"]].isel(time=slice(8, None)), tmp_path / "a.nc")
    grids.write(OCEAN[["thetao", "zos", "sea_ice"]].isel(time=slice(8)), tmp_path / "b.nc")
    grids.write(OCEAN[["hfds"]].isel(time=slice(18)), tmp_path / "c.nc")
    grids.write(OCEAN[["wetmask"]], tmp_path / "d.nc")
    options = dict(zip(("means", "stds"), grids.statistics(OCEAN), strict=True)) | CHANNELS
    with refused("1975-04-03T12:00:00 is missing for 'hfds'"):
        Windows(tmp_path / "*.nc", **options)
    windows = Windows(tmp_path / "*.nc", end="1975-04-03", **options)
    grids.assert_window(windows[4], STATE, FORCING, 4, hist=1, steps=4)
    grids.write(OCEAN[["zos"]].isel(time=[2]), tmp_path / "e.nc")
    with refused(r"1975-01-13T12:00:00 of 'zos' is repeated, in .*b\.nc and in .*e\.nc"):
        Windows(tmp_path / "*.nc", **options)


@pytest.mark.parametrize(("first", "fill"), [(True, 0), (True, -1), (False, 0), (False, -1)])
def test_both_orders_of_normalising_and_masking(source, first, fill):
    windows = Windows(**source, normalize_before_mask=first, masked_fill_value=fill)
    state, forcing = (grids.normalised(OCEAN, n, None, first, fill) for n in (PROGNOSTIC, BOUNDARY))
    grids.assert_window(windows[5], state, forcing, 5, hist=1, steps=4)
    values = windows.denormalize(windows[5]["label"])[0, 5]
    np.testing.assert_allclose(values, OCEAN.thetao[8, 2], atol=1e-5)
    forcing = windows.denormalize(windows[5]["boundary"], "boundary", fill=7)[0, 0]
    np.testing.assert_allclose(forcing, OCEAN.hfds[5].fillna(7), atol=1e-5)
    with refused("is no label tensor"):
        windows.denormalize(windows[5]["boundary"])


def test_denormalize_guesses_no_kind_where_the_shape_fits_two(built):
    data = built.data / "ocean.zarr"
    rollout = Rollout(data, prognostic=["zos", "thetao_0"], boundary=["hfds"], hist=1)
    item = rollout[0]
    # Two times of one forcing channel look like one time of the state.
    for values in (item["boundary"], item["label"][:2], item["boundary"].repeat(3, 1, 1)):
        with refused("may be a label or a boundary tensor"):
            rollout.denormalize(values)
    np.testing.assert_allclose(rollout.denormalize(item["label"])[0], OCEAN.zos[2], atol=1e-5)
    forcing = rollout.denormalize(item["boundary"], "boundary")
    np.testing.assert_allclose(forcing, OCEAN.hfds[:2], atol=1e-5)
    windows = Windows(data, **CHANNELS, labels="ocean", store=built.store)
    with refused("may be a label or a prognostic tensor"):
        windows.denormalize(windows[0]["prognostic"])


def test_each_distinct_time_is_read_once(built, monkeypatch):
    windows, reads = Windows(built.data / "ocean.zarr", **CHANNELS), Counter()
    read = ZarrVariable.read

    def counted(self, wanted, region):
        reads.update((self.name, each.level, each.time) for each in wanted)
        return read(self, wanted, region)

    monkeypatch.setattr(ZarrVariable, "read", counted)
    next(iter(Loader(windows, 2, shuffle=False, workers=0)))
    assert set(reads.values()) == {1}
    assert len(reads) == 11 * len(PROGNOSTIC) + 9 * len(BOUNDARY)


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_workers_read_files_that_need_a_library(tmp_path, name):
    path = grids.write(OCEAN, tmp_path / name, compressed=True)
    rollout = Rollout(path, hist=0, **UNIT)
    rollout[0]
    for backend in ("processes", "threads"):
        with Loader(rollout, 4, shuffle=False, workers=2, backend=backend) as loader:
            found = torch.cat([batch["label"][:, 0] for batch in loader])
        np.testing.assert_array_equal(found, OCEAN.zos[1:].fillna(0))
    grids.write(OCEAN.isel(time=slice(1, None)), path)
    with refused("has changed since the dataset was opened"):
        pickle.loads(pickle.dumps(rollout))[0]


def test_indices_outside_raise(source):
    for dataset in (Windows(**source), Rollout(**source)):
        for index in (-1, len(dataset)):
            with pytest.raises(IndexError):
                dataset[index]


def test_labels_come_from_a_second_grid(source, built):
    coarse = grids.ocean(shape=(2, 4), seed=1)
    path = built.data / "coarse.nc"
    for labels in ("coarse", path, Rollout(path, **CHANNELS)):
        windows = Windows(**source, hist=0, steps=1, labels=labels, start="1975-01-13")
        item = pickle.loads(pickle.dumps(windows))[1]
        np.testing.assert_allclose(item["prognostic"][0], STATE[3], atol=1e-5)
        np.testing.assert_allclose(
            windows.denormalize(item["label"])[0, 0], coarse.zos[4], atol=1e-5
        )
        assert [len(v) for v in windows.context.input_resolution_cpu] == [4, 6]
        assert [len(v) for v in windows.context.output_resolution_cpu] == [2, 4]
    state = Loader(windows, 2, shuffle=False).state_dict()
    assert next_step(state, built.store).samples[1].key == "1975-01-18T12:00:00"
    with refused("times of the labels do not match.* 1975-01-08T12:00:00 where"):
        Windows(**source, labels=Rollout(path, **CHANNELS, start="1975-01-08"))


def test_a_store_that_labels_itself_keeps_the_statistics_that_were_given(built):
    path = built.data / "ocean.zarr"  # other statistics lie beside it
    item = Windows(path, labels=str(path), hist=0, steps=1, **UNIT)[0]
    np.testing.assert_array_equal(item["label"][0, 0], OCEAN.zos[1].fillna(0))


def test_a_mix_keeps_resolutions_apart(built):
    pairs = {
        f"{a} to {b}": Windows(a, labels=b, steps=1 + (a == b), store=built.store)
        for a in ("ocean", "coarse")
        for b in ("ocean", "coarse")
    }
    options = {"drop_last": False, "world_size": 2, "workers": 0}
    ranks = [Loader(Mix(pairs), 2, rank=rank, **options) for rank in range(2)]
    seen = Counter()
    for batches in zip(*ranks, strict=True):
        [name] = {batch["source"] for batch in batches}
        for batch in batches:
            assert batch["label"].shape[2:] == pairs[name].context.label_mask.shape
            seen.update((name, key) for key in batch["key"])
    assert seen == Counter((name, item["key"]) for name, each in pairs.items() for item in each)


def test_anomalies_take_their_climatology_from_the_given_years():
    values = np.array([10, 0, 30, 4, 500, 600], "f4").reshape(-1, 1, 1)
    time = (
        "time",
        180 * np.arange(6),
        {"units": "days since 2000-01-01 12:00", "calendar": "360_day"},
    )
    data = xr.Dataset({"zos": (("time", "y", "x"), values)}, {"time": time})
    options = UNIT | {"boundary": ["zos_anomalies"], "hist": 0}
    train = Rollout(data, end="2002-01-01", **options)
    found = [item["boundary"].item() for item in train]
    assert found == pytest.approx(np.array([-10, -2, 10]) / 7.2111, abs=1e-5)
    val = Rollout(data, start="2002-01-01", climatology=(None, "2002-01-01"), **options)
    assert val[0]["boundary"].item() == pytest.approx(480 / 7.2111, rel=1e-5)
    with refused("no day of the year comes twice"):
        Rollout(data, start="2002-01-01", **options)


@pytest.mark.parametrize("calendar", ["standard", "julian", "noleap", "all_leap", "360_day"])
def test_dates_are_read_in_the_calendar_of_the_store(calendar):
    data = grids.ocean(70, calendar=calendar, step=1)
    rollout = Rollout(data, start=datetime.date(1975, 2, 27), end="1975-03-03", hist=0, **UNIT)
    february = {"all_leap": [27, 28, 29], "360_day": [27, 28, 29, 30]}.get(calendar, [27, 28])
    assert [each.day for each in rollout.times] == [*february, 1, 2]
    if calendar == "360_day":
        assert Rollout(data, start="1975-02-30", **UNIT)[0]["key"] == "1975-02-30T12:00:00"
    else:
        with refused(f"1975-02-30, which is no date in its {calendar} calendar"):
            Rollout(data, start="1975-02-30", **UNIT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prognostic": ["thetao0"]}, "no channel 'thetao0'.* nearest names: .*thetao_0"),
        ({"prognostic": "thermo_all"}, "which the preset 'thermo_all' names"),
        ({"prognostic": ["zos", "zos"]}, "named twice"),
        ({"start": "1990-01-01"}, "outside the record, which runs from 1975-01-03"),
        ({"start": "1975-03-01", "end": "1975-02-01"}, "must come before"),
        ({"start": "last May"}, "written as 2013-10-05"),
        ({"steps": 10}, "20 times, and one window .* spans 22"),
        ({"stride": 0}, "stride must be a whole number"),
        ({"split": "val"}, "no split 'val'"),
        ({"hist": 0, "inputs": 2}, "take the place of hist"),
        ({"crop": (5, 2)}, r"has only \(4, 6\)"),
        ({"crop": 2}, r"crop must be \(height, width\)"),
        ({"frequency": "often"}, "a frequency is a duration"),
        ({"gaps": "fill"}, "gaps must be 'error' or 'skip'"),
        ({"static": ["depth"]}, "no channel 'depth', which `static` names"),
        ({"select": {"lat": [80, 90]}}, "leaves no cell|holds one selection"),
    ],
)
def test_wrong_arguments(source, options, message):
    with refused(message):
        Windows(**source | options)


def test_a_partial_overlap_warns(source):
    with pytest.warns(UserWarning, match="only partly covered"):
        assert len(Windows(**source, start="1970-01-01")) == 11


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (OCEAN.isel(time=[0, 2, 1, 3]), {}, "unsorted, as 1975-01-08T12:00:00 follows"),
        (OCEAN.isel(time=[0, 1, 1, 2]), {}, "1975-01-08T12:00:00 is repeated"),
        (OCEAN.drop_isel(time=5), {}, "missing between 1975-01-23T12:00:00 and 1975-02-02"),
        (OCEAN.assign_coords(time=np.arange(20) / 2), {}, "times are no dates"),
        (OCEAN, {"stds": {"zos": 0}}, "'zos' has a standard deviation of zero"),
        (OCEAN, {"means": {"zos": np.nan}}, "has the mean nan"),
        (OCEAN, {"means": {"hfds": 0}}, "`means`.* lacks the channel 'zos'"),
        (OCEAN, {"means": OCEAN}, "lacks the channel 'zos'"),
        (OCEAN, {"means": None}, "needs its statistics"),
        (OCEAN.assign(wetmask=OCEAN.wetmask & False), {}, "no water at all"),
        (OCEAN.assign(wetmask=OCEAN.wetmask[0]), {"prognostic": "thetao_2"}, "mask of level 2"),
    ],
)
def test_bad_data(data, options, message):
    with refused(message):
        Rollout(data, **UNIT | options)


@pytest.mark.parametrize("options", [{}, {"compressed": True, "chunks": {"y": 1, "x": 1}}])
def test_a_missing_chunk_is_not_land(tmp_path, options):
    path = grids.write(
        OCEAN[["zos", "wetmask"]].isel(time=range(4)), tmp_path / "a.zarr", **options
    )
    (path / "zos" / ("3.1.1" if options else "3.0.0")).unlink()
    if options:  # Zarr left out the chunks of land
        assert not (path / "zos/0.0.0").exists()
    rollout = Rollout(path, hist=0, **UNIT)
    np.testing.assert_array_equal(rollout[1]["label"][0], OCEAN.zos[2].fillna(0))
    with refused(r"chunk .*zos/3\..* is missing, and it covers water"):
        rollout[2]
    (path / "zos" / ("0.1.1" if options else "0.0.0")).write_bytes(b"short")
    with refused("Restore it"):
        rollout[0]


def test_nor_is_one_that_is_missing_from_a_shard_or_where_there_is_no_mask(tmp_path):
    data, path = OCEAN[["zos"]].fillna(1).isel(time=range(4)), tmp_path / "a.zarr"
    data.zos[0, 2:] = np.nan
    encoding = {"zos": {"chunks": (1, 2, 6), "shards": (4, 4, 6), "fill_value": np.nan}}
    data.to_zarr(path, encoding=encoding, consolidated=False)
    rollout = Rollout(path, hist=0, **UNIT)
    np.testing.assert_array_equal(rollout[1]["label"][0], data.zos[2])
    with refused(r"chunk in .*zos/c/0/0/0 .* is missing, and it covers water"):
        rollout[0]


def test_the_lost_end_of_a_classic_netcdf_file_is_not_zeros(tmp_path):
    data, path = grids.ocean(4, (20, 30)), tmp_path / "a.nc"
    xr.Dataset(coords=data.coords).assign(zos=data.zos).to_netcdf(path, format="NETCDF3_64BIT")
    np.testing.assert_array_equal(
        Rollout(path, hist=0, **UNIT)[2]["label"][0], data.zos[3].fillna(0)
    )
    path.write_bytes(path.read_bytes()[:-2000])
    with refused(r"a\.nc is cut short"):
        Rollout(path, hist=0, **UNIT)


def test_a_time_with_no_values_is_an_error_and_a_cell_with_none_is_zero():
    data = OCEAN.copy(deep=True)
    data.zos[1, 2, 2] = data.zos[5] = np.nan
    rollout = Rollout(data, hist=0, **UNIT)
    assert rollout[1]["prognostic"][0, 2, 2] == 0
    with refused("'zos' has no value on water at 1975-01-28"):
        rollout[4]


def test_a_chunk_that_leaves_a_release_is_an_error(project):
    grids.write(OCEAN, project.data / "ocean.nc")
    project.write_catalog(ocean=grids.grid_entry("data/ocean.nc"))
    project.build()
    windows = Windows("ocean", store=project.store)
    windows[0]
    [chunk] = project.shard_files("ocean", name="fields/c/2/0/0/0")
    chunk.write_bytes(b"")
    with refused(re.escape(f"{chunk} is missing")):
        windows[0]
    assert project.build()["built"] == 1
    grids.assert_window(Windows("ocean", store=project.store)[0], STATE, FORCING, 0, 1, 4)


def test_a_release_and_a_catalog_are_read_without_xarray(built):
    script = (
        "import sys; from shardyard_loaders import Windows\n"
        "from shardyard_assets.catalog import load_catalog\n"
        "load_catalog(); Windows('ocean')[0]\n"
        "print(sorted({'xarray', 'zarr', 'netCDF4', 'pandera'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=built.root) == b"[]\n"


@settings(max_examples=60)
@given(st.sets(st.integers(2, 29), max_size=3), *[st.integers(1, 3)] * 4)
def test_inputs_and_targets_advance_by_the_targets_and_span_no_gap(
    absent, inputs, targets, steps, stride
):
    data = numbered(30).isel(time=sorted(set(range(30)) - absent))
    options = UNIT | {"inputs": inputs, "targets": targets, "stride": stride, "gaps": "skip"}

    def fits(first, count):
        return not {*absent, 30} & set(range(first, first + stride * (count - 1) + 1))

    def times(first, step, offset, count):
        return [first + stride * (step * targets + offset + n) for n in range(count)]

    if starts := [first for first in range(30) if fits(first, inputs + steps * targets)]:
        windows = Windows(data, steps=steps, **options | {"boundary": ["cos_day_of_year"]})
        [batch] = Loader(windows, len(windows), shuffle=False, workers=0)
        given = [[times(first, step, 0, inputs) for step in range(steps)] for first in starts]
        wanted = [
            [times(first, step, inputs, targets) for step in range(steps)] for first in starts
        ]
        assert batch["prognostic"].flatten(2).tolist() == given
        assert batch["label"].flatten(2).tolist() == wanted
        forcing = np.cos(2 * np.pi * np.array(given) / 366)
        np.testing.assert_allclose(batch["boundary"].flatten(2), forcing, atol=1e-6)
        assert windows.context.label_mask.shape == (targets, 1, 1)

        first, expected = 0, []
        while first < 30:
            if fits(first, inputs + targets):
                expected.append(times(first, 0, 0, inputs + targets))
                first += stride * targets
                restart = min(gap for gap in {*absent, 30} if gap > expected[-1][0]) + 1
                first = first if first < restart - 1 and fits(first, inputs + targets) else restart
            else:
                first += 1
        found = [torch.cat([i["prognostic"], i["label"]]) for i in Rollout(data, **options)]
        assert [each.flatten().tolist() for each in found] == expected


@pytest.mark.parametrize(
    ("frequency", "hours"),
    [
        ("6h", [6, 12, 18]),
        ("1d", [3, 27, 51]),
        (2, [3, 9, 15]),
        (datetime.timedelta(0.5), [12, 24]),
    ],
)
def test_a_frequency_below_a_day_counts_from_midnight(tmp_path, frequency, hours):
    data = numbered(30).assign_coords(time=np.datetime64("2000-01-01T03") + 3 * np.arange(30))
    rollout = Rollout(grids.write(data, tmp_path / "a.nc"), hist=0, frequency=frequency, **UNIT)
    assert [3 + 3 * item["prognostic"].item() for item in rollout][: len(hours)] == hours
    state = Loader(rollout, 2, shuffle=False).state_dict()
    assert next_step(state).samples[1].key == rollout[1]["key"]


def test_a_crop_is_a_seeded_part_of_the_whole(source):
    options = {"inputs": 2, "targets": 1, "steps": 2, "masked_fill_value": -1, "valid": True}
    whole, cropped = Windows(**source, **options), Windows(**source, **options, crop=(3, 2))
    corners = []
    for batch in Loader(cropped, 5, seed=1, workers=2, backend="processes", steps_per_epoch=12):
        labels = cropped.denormalize(batch["label"], crop_top_left=batch["crop_top_left"])
        for row, (y, x) in enumerate(batch["crop_top_left"].tolist()):
            item = whole.by_key(batch["key"][row])
            for name in ("prognostic", "boundary", "label", "valid"):
                assert torch.equal(batch[name][row], item[name][..., y : y + 3, x : x + 2])
            expected = whole.denormalize(item["label"])[..., y : y + 3, x : x + 2]
            np.testing.assert_array_equal(labels[row], expected)
            assert torch.equal(batch["valid"][row], ~expected.isnan())
            corners.append([y, x])
    assert {tuple(each) for each in corners} == set(np.ndindex(2, 5))
    again = next(iter(Loader(cropped, 5, seed=1, workers=0, steps_per_epoch=12)))
    assert again["crop_top_left"].tolist() == corners[:5]
    with refused("pass their places"):
        cropped.denormalize(again["label"])


def test_a_crop_may_have_no_value_where_its_field_has_some():
    data = OCEAN.copy(deep=True)
    data.zos[1, :, 1:] = data.zos[3] = np.nan
    windows = Windows(data, hist=0, steps=1, crop=(4, 1), valid=True, **UNIT)
    torch.manual_seed(0)
    assert {windows[0]["valid"].sum().item() for _ in range(30)} == {0, 3}
    with refused("'zos' has no value on water"):
        windows[2]


def test_in_place_tendencies_and_the_table_of_windows(built):
    windows = Windows(built.data / "ocean.zarr", **CHANNELS, end="1975-03-04", steps=1)
    expected = OCEAN.thetao[:12, 2].diff("time").std().item()
    assert windows.statistics["tendency_std"][1] == pytest.approx(expected, rel=1e-5)
    row = {"key": "1975-02-02T12:00:00", "year": 1975, "month": 2, "day": 2, "hour": 12}
    assert windows.table().to_pylist()[6] == row


def test_warnings_in_place(tmp_path):
    data = grids.weather().rename(t2m="zos")[["zos"]].astype("i2")
    data.zos[1] = 0
    path = grids.write(data, tmp_path / "a.zarr", 3)
    with pytest.warns(UserWarning, match="For midnight, write 2020-01-02T00:00"):
        rollout = Rollout(path, end="2020-01-02", hist=0, **UNIT)
    with pytest.warns(UserWarning, match="nothing but Zarr's fill value at 2020-01-01T06:00:00"):
        assert not rollout[0]["label"].any()
