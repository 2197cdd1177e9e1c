"""Small synthetic oceans and atmospheres, and a reference implementation of their windows."""

import warnings

import cftime
import numpy as np
import xarray as xr

DEPTHS = [2.5, 10.0, 22.5]
PROGNOSTIC = ["zos", "thetao_2", "thetao_0", "sea_ice"]
BOUNDARY = ["hfds"]
CHANNELS = {"prognostic": PROGNOSTIC, "boundary": BOUNDARY}


def ocean(times=20, shape=(4, 6), calendar="julian", step=5, seed=0):
    """An ocean in the compact layout.

    Land holds NaN and grows with depth. A longer record starts with the values of a shorter one.
    """
    water = np.ones((3, *shape), bool)
    for level in range(3):
        water[level, 0, : level + 1] = False

    def field(number, mean, mask):
        values = np.random.default_rng([seed, number]).normal(mean, 3, (times, *mask.shape))
        return np.where(mask, values, np.nan).astype("f4")

    dates = cftime.num2date(step * np.arange(times), "days since 1975-01-03 12:00", calendar)
    surface = ("time", "y", "x")
    return xr.Dataset(
        {
            "thetao": (("time", "lev", "y", "x"), field(0, 10, water)),
            "zos": (surface, field(1, 0, water[0])),
            "sea_ice": (surface, field(2, 1, water[0])),
            "hfds": (surface, field(3, 50, water[0])),
            "wetmask": (("lev", "y", "x"), water),
        },
        coords={
            "time": dates,
            "lev": DEPTHS,
            "y": np.linspace(-60, 60, shape[0]),
            "x": np.linspace(0, 300, shape[1]),
        },
    )


def weather(times=12, shape=(4, 6), seed=0):
    """A synthetic record in ERA5's layout, every six hours. A longer one starts as a shorter."""

    def field(number, mean, *levels):
        size = (times, *levels, *shape)
        return np.random.default_rng([seed, number]).normal(mean, 5, size).astype("f4")

    grid = ("latitude", "longitude")
    z = field(0, 0, 3) + np.float32([14_000, 54_000, 100_000])[:, None, None]
    return xr.Dataset(
        {
            "z": (("time", "level", *grid), z, {"units": "m**2 s**-2"}),
            "t2m": (("time", *grid), field(1, 280), {"units": "K"}),
            "orography": (grid, field(2, 500)[0], {"units": "m"}),
        },
        coords={
            "time": np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * np.arange(times),
            "level": ("level", [850, 500, 250], {"units": "hPa"}),
            "latitude": np.linspace(75, -75, shape[0]),
            "longitude": np.arange(shape[1]) * 360 / shape[1],
        },
    )


def flat(data, by_depth=False):
    """Convert an ocean to the layout with one variable for each level."""
    variables = {name: each for name, each in data.items() if "lev" not in each.dims}
    for name, each in data.items():
        for level, depth in enumerate(DEPTHS if "lev" in each.dims else ()):
            suffix = f"lev_{depth}".replace(".", "_") if by_depth and name != "wetmask" else level
            variables[f"{name.removeprefix('wet')}_{suffix}"] = each.isel(lev=level, drop=True)
    return xr.Dataset(variables)


def statistics(data):
    fields = data.drop_vars([name for name in data if "mask" in name]).astype("f8")
    over = [name for name in fields.dims if name != "lev"]
    return fields.mean(over), fields.std(over)


def write(data, path, zarr_format=2, compressed=False, chunks=None):
    """Write NetCDF or Zarr, by the suffix. A Zarr chunk holds one time unless `chunks` is set."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".nc":
        data.to_netcdf(path, unlimited_dims=["time"] if "time" in data.dims else [])
        return path
    sizes = dict(data.sizes) | {"time": 1} | (chunks or {})
    encoding = {
        name: {"chunks": [sizes[d] for d in each.dims]}
        | ({} if compressed else {"compressors": None})
        for name, each in data.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data.to_zarr(path, mode="w", zarr_format=zarr_format, encoding=encoding)
    return path


def write_with_statistics(data, path, **options):
    for kind, values in zip(("means", "stds"), statistics(data), strict=True):
        write(values, path.with_name(f"{path.stem}_{kind}{path.suffix}"))
    return write(data, path, **options)


def normalised(data, names, over=None, first=True, fill=0.0):
    """A compact ocean as (time, channel, y, x), normalised with the statistics of `over`."""
    means, stds = map(flat, statistics(data if over is None else over))
    fields = []
    for name in names:
        level = int(name[-1]) if name.startswith("thetao") else 0
        values, water = flat(data)[name].values.astype("f8"), data.wetmask.values[level]
        values = values if first else np.where(water, values, fill)
        values = np.nan_to_num((values - means[name].item()) / stds[name].item())
        fields.append(np.where(water, values, fill) if first else values)
    return np.stack(fields, axis=1)


def assert_window(item, state, forcing, i, hist, steps, stride=1):
    n = hist + 1

    def folded(values, shift):
        times = [[i + stride * ((k + shift) * n + j) for j in range(n)] for k in range(steps)]
        return np.stack([np.concatenate([values[t] for t in step]) for step in times])

    expected = {"prognostic": (state, 0), "boundary": (forcing, 0), "label": (state, 1)}
    for name, (values, shift) in expected.items():
        np.testing.assert_allclose(item[name], folded(values, shift), atol=1e-5, err_msg=name)


def grid_entry(source="data/ocean.zarr", splits=None, **params):
    entry = {"recipe": "grid", "source": str(source), "params": CHANNELS | params}
    return entry | ({"splits": splits} if splits else {})
