"""Tensors that Samudra itself made, against ours: in place, from a release, and through compat."""

import json
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr

from shardyard_loaders import Rollout, Windows
from shardyard_loaders.compat import samudra
from tests.helpers import Project

STATE = ["thetao_0", "thetao_1", "thetao_2", "so_0", "so_1", "so_2", "zos"]
NAMES = ("prognostic", "boundary", "label")
SHARED = ("prognostic", "boundary", "hist", "normalize_before_mask", "masked_fill_value")


@pytest.fixture(scope="module")
def cases(real_data, tmp_path_factory):
    folder, project = real_data / "grid-cases", Project(tmp_path_factory.mktemp("cases"))
    entries = {}
    for archive in (folder / "stores").glob("*.zip"):
        name = archive.stem
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(project.root / name)
        params = {
            "prognostic": STATE,
            "boundary": ["tauuo", "hfds", *["hfds_anomalies"] * (name == "noleap")],
            "means": f"{name}/OM4_means.zarr",
            "stds": f"{name}/OM4_stds.zarr",
            "max_count": 7,
        }
        entries[name] = {"recipe": "grid", "source": f"{name}/OM4.zarr", "params": params}
    project.write_catalog(**entries)
    result = project.try_build()
    assert result.status == 0, result.err
    found = json.loads((folder / "cases.json").read_text())["cases"]
    # These two stores hold the same values as the flat one, and no case names the second.
    found += [found[6] | {"store": store} for store in ("compact", "depthnames")]
    return project, [case | {"expected": np.load(folder / case["file"])} for case in found]


def source_object(folder, names):
    chunks = {} if folder.name == "noleap" else None  # Dask is slow, so one store stands for it
    paths = (folder / f"OM4{kind}.zarr" for kind in ("", "_means", "_stds"))
    data, means, stds = (xr.open_zarr(path, chunks=chunks) for path in paths)
    levels = [int(name[-1]) if name[-1].isdigit() else 0 for name in names]
    water = [data.wetmask[k] if "wetmask" in data else data[f"mask_{k}"] for k in (0, *levels)]
    water = torch.from_numpy(np.stack(water).astype(bool))
    masks = SimpleNamespace(prognostic=water[1:], boundary=water[0])
    data = data.drop_vars([name for name in data.variables if "mask" in name])
    return SimpleNamespace(data=data, means=means, stds=stds, masks=masks)


def assert_close(found, expected, case):
    assert found.dtype == torch.float32
    assert found.shape == expected.shape, case["name"]
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-6, err_msg=case["name"])


@pytest.mark.parametrize("released", [False, True])
def test_windows_and_rollouts(cases, released):
    project, every = cases
    assert len(every) == 15
    for case in every:
        data, labels = (
            name and (name if released else project.root / name / "OM4.zarr")
            for name in (case["store"], case["label_store"])
        )
        options = {name: case[name] for name in SHARED} | {"store": project.store}
        if is_training := case["kind"] == "train":
            options |= {"steps": case["steps"], "stride": case["stride"], "labels": labels}
        dataset = (Windows if is_training else Rollout)(data, **options)
        assert len(dataset) == case["length"]
        items = [dataset[i] for i in case["expected"].get("indices", range(len(dataset)))]
        for name in NAMES:
            found = torch.stack([item[name] for item in items], dim=int(is_training))
            assert_close(found, case["expected"][name], case)


@pytest.mark.parametrize("given", ["ref", "store", "object"])
def test_compat(cases, given, monkeypatch):
    project, every = cases
    monkeypatch.setenv("SHARDYARD_STORE", str(project.store))
    for case in every:
        make = {
            "ref": str,
            "store": lambda name: str(project.root / name / "OM4.zarr"),
            "object": lambda name, case=case: source_object(
                project.root / name, case["prognostic"]
            ),
        }[given]
        src, dst = (name and make(name) for name in (case["store"], case["label_store"]))
        state, forcing, hist, first, fill = (case[name] for name in SHARED)
        if case["kind"] == "train":
            dataset = samudra.TorchTrainDataset(
                src, dst, state, forcing, hist, case["steps"], first, fill, case["stride"]
            )
            raw = samudra.collate_raw_train_data([dataset[i] for i in case["expected"]["indices"]])
            batch = dataset.to_train_data(raw, "cpu")
            found = [torch.stack([batch[step][at] for step in batch]) for at in range(3)]
        else:
            dataset = samudra.InferenceDataset(src, state, forcing, hist, first, fill, False)
            found = dataset[:]
            times = [each.isoformat() for each in dataset.get_target_time(1, 2).values]
            assert times == case["target_time_start1_count2"]
        assert len(dataset) == case["length"]
        for name, tensor in zip(NAMES, found, strict=True):
            assert_close(tensor, case["expected"][name], case)
