"""The loaders whose states are frozen, and their batches as plain JSON."""

import json
from itertools import islice

import numpy as np
import torch

import shardyard_loaders

FOLLOWING = 4


def open_loader(case, project, store=None, **options):
    def dataset(kind, data, arguments):
        data = project / data if "/" in data else data
        return getattr(shardyard_loaders, kind)(data, store=store or project / "store", **arguments)

    if "mix" in case:
        mix = {name: (dataset(*each), weight) for name, (each, weight) in case["mix"].items()}
        source = shardyard_loaders.Mix(mix, **{"per": case["per"]} if "per" in case else {})
    elif "join" in case:
        source = shardyard_loaders.Join({n: dataset(*each) for n, each in case["join"].items()})
    else:
        source = dataset(*case["dataset"])
    return shardyard_loaders.Loader(source, **{"workers": 0} | case["loader"] | options)


def endless(loader):
    while True:
        yield from loader


def take(batches, count):
    return list(map(plain, islice(batches, count)))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor):
        flat = value.flatten().tolist()
        values = [round(each, 5) for each in flat] if value.is_floating_point() else flat
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return plain(torch.tensor(value))
    return value.hex() if isinstance(value, bytes) else value


def assert_alike(found, expected, where):
    if isinstance(expected, dict) and "dtype" in expected:
        assert (found["dtype"], found["shape"]) == (expected["dtype"], expected["shape"]), where
        np.testing.assert_allclose(found["values"], expected["values"], 0, 1e-4, err_msg=where)
    elif isinstance(expected, dict):
        for name, value in expected.items():  # later versions may add fields
            assert_alike(found[name], value, f"{where}.{name}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, f"{where}[{at}]")
    else:
        assert found == expected, where


def assert_resumes(path, store=None):
    """Load the state in a frozen project's `states`, and compare the batches that follow."""
    case = json.loads(path.read_text())
    with open_loader(case, path.parent.parent, store) as loader:
        loader.load_state_dict(case["state"])
        assert_alike(take(endless(loader), len(case["batches"])), case["batches"], path.stem)
