"""The loaders whose states are frozen, and their batches as plain JSON."""

from itertools import islice

import pytest
import torch

import shardyard_loaders

FOLLOWING = 4


def open_loader(case, project, **options):
    def dataset(kind, data, arguments):
        data = project / data if "/" in data else data
        return getattr(shardyard_loaders, kind)(data, store=project / "store", **arguments)

    if "mix" in case:
        mix = {name: (dataset(*each), weight) for name, (each, weight) in case["mix"].items()}
        source = shardyard_loaders.Mix(mix)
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
        assert found == expected | {"values": pytest.approx(expected["values"], abs=1e-4)}, where
    elif isinstance(expected, dict):
        for name, value in expected.items():  # later versions may add fields
            assert_alike(found[name], value, f"{where}.{name}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, f"{where}[{at}]")
    else:
        assert found == expected, where
