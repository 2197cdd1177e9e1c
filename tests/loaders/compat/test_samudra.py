"""The surface that Samudra's code calls."""

import enum
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils.data import ConcatDataset, DataLoader

from shardyard_loaders import Loader, Mix
from shardyard_loaders.compat import samudra
from shardyard_store import ShardyardError
from tests import grids
from tests.grids import BOUNDARY, PROGNOSTIC

FINE, COARSE = grids.ocean(), grids.ocean(shape=(2, 4), seed=1)
STATE, FORCING = grids.normalised(FINE, PROGNOSTIC), grids.normalised(FINE, BOUNDARY)


def source(data, levels=(0, 2, 0, 0)):
    means, stds = grids.statistics(data)
    water = torch.from_numpy(data.wetmask.values)
    masks = SimpleNamespace(prognostic=water[list(levels)], boundary=water[0])
    return SimpleNamespace(data=data, means=means, stds=stds, masks=masks)


def training(src, dst=None, boundary=BOUNDARY):
    return samudra.TorchTrainDataset(src, dst, PROGNOSTIC, boundary, 1, 2, True, 0.0)


def test_batches_through_a_torch_loader():
    datasets = [training(source(FINE)), training(source(FINE), source(COARSE))]
    assert [each.grid_size for each in datasets[1].prognostic_srcs] == [(4, 6), (2, 4)]
    assert enum.Enum("LoaderVersion", {"OM4_TORCH": "om4-torch"}).OM4_TORCH == datasets[0].FLAG
    assert datasets[0][0].raw_data[0][0].shape == (2, 4, 4, 6)
    copies = ConcatDataset(pickle.loads(pickle.dumps(datasets)))
    collate = samudra.collate_raw_train_data
    inner = DataLoader(copies, batch_sampler=[[3, 4], [15, 16]], collate_fn=collate)
    loader = samudra.TrainDataLoader(inner, datasets, "cpu")
    same, across = loader
    assert (len(loader), list(same), same.num_prognostic_channels) == (2, [0, 1], 8)
    item = dict(
        zip(
            ("prognostic", "boundary", "label"),
            zip(*same.example_by_step, strict=True),
            strict=True,
        )
    )
    grids.assert_window({k: torch.stack(v)[:, 1] for k, v in item.items()}, STATE, FORCING, 4, 1, 2)
    assert same.get_input(1)[0].equal(same.get_label(0))
    assert same.load_stats.load_time_seconds > 0
    assert across.get_label(0).shape == (2, *across.ctx.label_mask.shape) == (2, 8, 2, 4)
    assert loader[3].get_initial_input()[1].equal(same[0][1][:1])
    assert same.to("meta").ctx.label_mask.is_meta
    assert same[0][0].is_meta
    assert same.ctx.input_resolution_cpu[0].is_cpu
    with pytest.raises(ShardyardError, match="samples of 2 datasets"):
        collate([each[0] for each in datasets])


def test_with_our_loader_no_sample_goes_unseen_in_every_epoch():
    datasets = [training(source(FINE)), training(source(COARSE), boundary=[])]
    inner = Loader(Mix({"a": datasets[0].windows, "b": datasets[1].windows}), 4, workers=0)
    loader, seen = samudra.TrainDataLoader(inner, datasets, "cpu"), set()
    for epoch in range(6):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            assert batch.get_label(1).shape[1:] == batch.ctx.label_mask.shape
            seen |= set(batch[0][0][:, 0, 1, 1].tolist())
    assert len(seen) == len(loader.dataset) == 30
    assert loader[15][0][1].shape == (1, 0, 2, 4)


def test_masks_follow_the_order_of_the_channels():
    dataset = training(source(FINE, levels=(2, 0, 0, 0)))
    np.testing.assert_array_equal(dataset.ctx.label_mask[:4], FINE.wetmask.values[[0, 2, 0, 0]])


def test_inference(tmp_path, monkeypatch):
    grids.write_with_statistics(FINE.isel(time=slice(11)), tmp_path / "OM4.nc")
    monkeypatch.chdir(tmp_path)
    dataset = samudra.InferenceDataset("OM4.nc", PROGNOSTIC, BOUNDARY, 1, True, 0.0, True)
    assert len(dataset) == 4
    assert [each.shape for each in dataset[1]] == [(1, 8, 4, 6), (1, 2, 4, 6), (1, 8, 4, 6)]
    assert dataset.inference_target(slice(0, 2)).equal(dataset[1:3][0])
    assert dataset.initial_prognostic.equal(dataset.get_initial_input()[0])
    assert dataset.get_boundary(2).equal(dataset[:][1][2:3])
    assert list(dataset.get_target_time(3, 5).values) == list(FINE.time.values[8:11])
    np.testing.assert_array_equal(dataset.get_coords_dict()["lat"], FINE.y)
    assert dataset.to("meta").ctx.label_mask.is_meta
    assert samudra.InferenceDatasets([dataset], [3])[0] == (dataset, 3)
    for index in (-1, 4, slice(-2, None), slice(4, 6)):
        with pytest.raises(IndexError):
            dataset[index]


NAMES = {"prognostic_var_names": PROGNOSTIC, "boundary_var_names": BOUNDARY}
OPTIONS = {"hist": 1, "steps": 2, "normalize_before_mask": True, "masked_fill_value": 0.0}


def test_dst_may_be_left_out_of_any_call():
    src, make = source(FINE), samudra.TorchTrainDataset
    for dataset in (
        make(src=src, **NAMES, **OPTIONS, stride=2),
        make(src, PROGNOSTIC, BOUNDARY, **OPTIONS, stride=2),
        make(src, PROGNOSTIC, BOUNDARY, 1, 2, True, 0.0, 2, False),
        make(src, None, PROGNOSTIC, BOUNDARY, 1, 2, True, 0.0, 2),
        make(src=src, dst=None, **NAMES, **OPTIONS, stride=2),
    ):
        assert (dataset.hist, dataset.steps, dataset.stride, dataset.size) == (1, 2, 2, 10)
        assert (dataset.prognostic_src.grid_size, len(dataset.prognostic_srcs)) == ((4, 6), 1)
    assert len(make(src, source(COARSE), PROGNOSTIC, BOUNDARY, 1, 2, True, 0.0).wet_prognostic) == 2
    with pytest.raises(TypeError, match="masked_fill_value"):
        make(src, None, PROGNOSTIC, BOUNDARY, 1, 2, True)


def test_the_attributes_of_a_training_dataset():
    src, water = source(FINE), torch.from_numpy(FINE.wetmask.values)
    src.filter = lambda names, prefix: SimpleNamespace(data=FINE[names], name=prefix)
    dataset = samudra.TorchTrainDataset(src, source(COARSE), **NAMES, **OPTIONS, stride=2)
    # With 20 times, sample 3 maps [3, 5] to [7, 9], and then [7, 9] to [11, 13].
    assert dataset.rolling_indices.isel(window=[3, 7]).values.tolist() == [
        [3, 5, 7, 9],
        [7, 9, 11, 13],
    ]
    assert dict(dataset.rolling_indices.sizes) == {"window": 14, "time": 4}
    assert (dataset.num_prognostic_channels, dataset.num_boundary_channels) == (8, 2)
    assert (dataset.wet.equal(water[[0, 2, 0, 0]]), dataset.wet_surface.equal(water[0])) == (1, 1)
    assert dataset.wet_prognostic[1].tolist() == COARSE.wetmask.values[[0, 2, 0, 0]].tolist()
    forcing = dataset.boundary_src
    assert (forcing.grid_size, list(forcing.data), forcing.name) == ((4, 6), BOUNDARY, "boundary")
    np.testing.assert_array_equal(forcing.resolution[1], FINE.x)
    inner = DataLoader(dataset)
    loader = samudra.TrainDataLoader(inner, [dataset], "cpu")
    assert (loader._dataloader, loader._datasets) == (inner, {dataset.id: dataset})


def test_the_attributes_of_an_inference_dataset():
    src, water = source(FINE.isel(time=slice(11))), torch.from_numpy(FINE.wetmask.values)
    dataset = samudra.InferenceDataset(src, PROGNOSTIC, [], 1, True, 0.0, False)
    assert (dataset.hist, dataset.size, dataset.num_prognostic_channels) == (1, 4, 8)
    assert dataset.rolling_indices.dims == ("window_dim", "time")
    assert dataset.rolling_indices.values.tolist() == [
        [*range(first, first + 4)] for first in (0, 2, 4, 6)
    ]
    assert (dataset.wet.equal(water[[0, 2, 0, 0]]), dataset.wet_surface.equal(water[0])) == (1, 1)
    assert dataset.wet_label.equal(water[[0, 2, 0, 0] * 2])
    assert [each.tolist() for each in dataset.input_res] == [list(FINE.y), list(FINE.x)]
    assert (dataset.to("meta").wet_label.is_meta, dataset.wet.is_cpu) == (True, True)


@pytest.mark.parametrize("first", [True, False])
def test_times_may_be_plain_integers(first):
    axes = {"time": range(10), "lat": range(2), "lon": range(2)}
    values = xr.DataArray(np.arange(10).repeat(4).reshape(10, 2, 2), axes)
    names = ["prognostic1", "prognostic2", "boundary1"]
    means, stds = (
        xr.Dataset(dict.fromkeys(names, value), {"lat": [0], "lon": [0]}) for value in (0.5, 2.0)
    )
    water = 1 - torch.eye(2)
    masks = SimpleNamespace(prognostic=water.expand(2, 2, 2), boundary=water)
    data = xr.Dataset(dict.fromkeys(names, values))
    src = SimpleNamespace(data=data, means=means, stds=stds, masks=masks)
    windows = samudra.TorchTrainDataset(src, names[:2], names[2:], 1, 2, first, -1.0)
    inner = DataLoader(windows, collate_fn=samudra.collate_raw_train_data)
    label = samudra.TrainDataLoader(inner, [windows], "cpu")[1].get_label(1)[0]
    assert label[:, 0, 1].tolist() == [(time - 0.5) / 2 for time in (5, 5, 6, 6)]
    assert label[:, 0, 0].tolist() == [-1 if first else -0.75] * 4
    rollout = samudra.InferenceDataset(src, names[:2], names[2:], 1, first, -1.0, True)
    assert rollout.get_target_time(1, 2).values.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("kind", ["object", "store", "release"])
def test_all_coordinates_are_kept_with_their_units(project, monkeypatch, kind):
    area = np.arange(24.0).reshape(4, 6)
    data = FINE.rename(y="lat", x="lon").assign_coords(
        areacello=(("lat", "lon"), area, {"units": "m2"}),
        lat=("lat", FINE.y.values, {"units": "degrees_north"}),
    )
    src = source(data)
    if kind != "object":
        src = grids.write_with_statistics(data, project.data / "ocean.zarr")
    if kind == "release":
        project.write_catalog(ocean=grids.grid_entry())
        project.build()
        monkeypatch.chdir(project.root)
        src = "ocean"
    found = samudra.InferenceDataset(
        src, PROGNOSTIC, BOUNDARY, 1, True, 0.0, True
    ).get_coords_dict()
    assert (found["areacello"].dims, found["areacello"].values.tolist()) == (
        ("lat", "lon"),
        area.tolist(),
    )
    assert (found["areacello"].attrs["units"], found["lat"].attrs["units"]) == (
        "m2",
        "degrees_north",
    )
    assert list(found["time"].values) == list(FINE.time.values)
