"""`Windows` on a release and in place, against a memory copy and against plain xarray.

python -m benchmarks.grids FOLDER [--rounds N] [--prepare]
"""

import argparse
import gc
import shutil
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import xarray as xr
import yaml

from benchmarks import harness
from shardyard_assets.building.build import build_dataset
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from shardyard_loaders import Loader, Windows
from shardyard_loaders.datasets.base import reader_of

SHAPE = (180, 360)
QUARTER = (90, 180)
TIMES, HIST, STEPS = 24, 1, 4
WIDTH = HIST + 1
SAMPLES = 8  # of 200 MB each
PROGNOSTIC = [f"{name}_{k}" for name in ("uo", "vo", "thetao", "so") for k in range(19)] + ["zos"]
BOUNDARY = ["tauuo", "tauvo", "hfds", "hfds_anomalies"]
CHANNELS = {"prognostic": PROGNOSTIC, "boundary": BOUNDARY}


def level_of(name: str) -> int:
    return int(last) if (last := name.rpartition("_")[2]).isdigit() else 0


def prepare(folder: Path) -> None:
    """A synthetic store as OM4 is published: flat, uncompressed, a chunk a variable and time."""
    if (folder / "done").exists():
        return
    shutil.rmtree(folder / "store", ignore_errors=True)
    rng = np.random.default_rng(0)
    lat, lon = np.meshgrid(*(np.linspace(0, 12, size) for size in SHAPE), indexing="ij")
    floor = np.sin(lat) * np.cos(lon) + 0.05 * rng.standard_normal(SHAPE)
    masks = {f"mask_{k}": (("y", "x"), floor > -0.3 + 0.02 * k) for k in range(19)}
    data = xr.Dataset(masks, {"time": np.datetime64("1975-01-03T12") + 120 * np.arange(TIMES)})
    for name in PROGNOSTIC + BOUNDARY:
        values = 10 + 4 * rng.standard_normal((TIMES, *SHAPE), np.float32)
        data[name] = ("time", "y", "x"), np.where(data[f"mask_{level_of(name)}"], values, np.nan)
    plain = {name: {"chunks": (1, *SHAPE), "compressors": None} for name in PROGNOSTIC + BOUNDARY}
    data.to_zarr(folder / "OM4.zarr", mode="w", zarr_format=2, encoding=plain)
    for kind, value in (("means", 10.0), ("stds", 4.0)):
        scalars = xr.Dataset(dict.fromkeys(PROGNOSTIC + BOUNDARY, np.float32(value)))
        scalars.to_netcdf(folder / f"OM4_{kind}.nc")
    entries = {
        name: {"recipe": "grid", "source": "OM4.zarr", "params": CHANNELS | {"max_count": 12} | own}
        for name, own in (("ocean", {}), ("half", {"dtype": "float16"}))
    }
    (folder / "shardyard.yaml").write_text(yaml.safe_dump({"datasets": entries}))
    for dataset in load_catalog(folder).datasets.values():
        report = build_dataset(dataset, Progress())
        assert report.published, report.errors
    (folder / "done").touch()


def memory_copy() -> harness.Contender:
    """Each sample's distinct states, from a record in memory into one buffer that is used again."""
    record = np.ones((TIMES, len(PROGNOSTIC) + len(BOUNDARY), *SHAPE), np.float32)
    buffer = np.ones_like(record[: (STEPS + 1) * WIDTH])

    def run() -> int:
        for first in np.random.default_rng(0).permutation(SAMPLES):
            for at, slot in enumerate(buffer):
                # The last label's times need no forcing, so no loader reads it.
                count = len(slot) if at < STEPS * WIDTH else len(PROGNOSTIC)
                np.copyto(slot[:count], record[first + at, :count])
        return SAMPLES

    return run


def plain_xarray(folder: Path) -> harness.Contender:
    """`isel` for each step, then normalising and masking. It is slow, so a run is one sample."""
    data = xr.open_zarr(folder / "OM4.zarr", chunks=None)
    means, stds = (xr.load_dataset(folder / f"OM4_{kind}.nc") for kind in ("means", "stds"))
    masks = [data[f"mask_{k}"].values for k in range(19)]

    def load(names: list[str], first: int) -> torch.Tensor:
        fields = data[names].isel(time=slice(first, first + WIDTH)).to_dataarray()
        fields = (fields - means[names].to_dataarray()) / stds[names].to_dataarray()
        water = np.stack([masks[level_of(name)] for name in names])
        values = fields.fillna(0).transpose("time", "variable", ...).values
        return torch.from_numpy(np.where(water, values, 0)).flatten(0, 1)

    def run() -> int:
        for first in range(0, STEPS * WIDTH, WIDTH):
            load(PROGNOSTIC, first), load(BOUNDARY, first), load(PROGNOSTIC, first + WIDTH)
        return 1

    return run


def epoch_of(loader: Loader) -> harness.Contender:
    return lambda: sum(len(batch["key"]) for batch in loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--prepare", action="store_true", help="only write the data")
    args = parser.parse_args()
    folder = args.folder.absolute()
    prepare(folder)
    if args.prepare:
        return
    options = {"hist": HIST, "steps": STEPS, "limit": SAMPLES}
    datasets: dict[str, Callable[[], Windows]] = {
        "release": lambda: Windows("ocean", store=folder / "store", **options),
        "in place": lambda: Windows(folder / "OM4.zarr", **CHANNELS, **options),
    }
    harness.print_machine("numpy", "torch", "xarray", "zarr")
    first_epochs = {}
    for name, dataset in datasets.items():
        for cache in ("cold", "warm"):
            opened = dataset()
            if cache == "cold":
                harness.evict(folder)
            with Loader(opened, batch_size=1, workers=1) as loader:
                first_epochs[name, cache] = harness.measure(epoch_of(loader))
            del loader, opened
            gc.collect()  # pages that are still mapped could not be evicted

    with ExitStack() as stack:
        contenders = {}
        for name, backend in (
            ("in place", "processes"),
            ("in place", "threads"),
            ("release", "processes"),
            ("release", "threads"),
        ):
            opened = datasets[name]()
            loader = stack.enter_context(Loader(opened, 1, workers=1, backend=backend))
            contenders[
                name if backend == reader_of(opened).info.backend else f"{name}, {backend}"
            ] = epoch_of(loader)
        for name, data, more in (
            ("release, crop", "ocean", {"crop": QUARTER}),
            ("release, float16", "half", {}),
            ("in place, crop", folder / "OM4.zarr", {"crop": QUARTER} | CHANNELS),
        ):
            opened = Windows(data, store=folder / "store", **options, **more)
            contenders[name] = epoch_of(stack.enter_context(Loader(opened, 1, workers=1)))
        contenders |= {"memory copy": memory_copy(), "xarray": plain_xarray(folder)}
        runs = harness.alternate(contenders, args.rounds)

    rows = [
        [
            name,
            f"{statistics.median(run.per_cpu_second for run in each):.1f}",
            f"{statistics.median(run.per_second for run in each):.1f}",
            *(
                f"{first_epochs[name, cache].per_second:.1f}" if name in datasets else ""
                for cache in ("warm", "cold")
            ),
        ]
        for name, each in runs.items()
    ]
    heads = ["samples", "per CPU-second", "per second", "first epoch", "first epoch, cold cache"]
    harness.print_table(heads, rows)
    harness.print_targets(
        harness.Target.of_rates(f"`Windows`, {work}", against, runs[ours], runs[theirs], bound)
        for work, against, ours, theirs, bound in (
            ("release", "memory copy", "release", "memory copy", 0.85),
            ("a crop of a quarter", "the whole grid", "release, crop", "release", 3),
            ("in place", "memory copy", "in place", "memory copy", 0.15),
        )
    )


if __name__ == "__main__":
    main()
