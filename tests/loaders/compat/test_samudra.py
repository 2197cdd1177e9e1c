"""The surface that Samudra's code calls."""

import enum
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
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
