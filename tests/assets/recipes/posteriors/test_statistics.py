"""The latents' statistics enter the version, so reducing them by shards must change no bit."""

import numpy as np
import pyarrow as pa
import pytest

from shardyard_assets.recipes.posteriors.checks import COLUMNS, latent_statistics
from shardyard_assets.recipes.split_tables import by_shard


@pytest.mark.parametrize("channels", [1, 2, 3, 32])
def test_they_are_numpys_of_the_whole_table(channels):
    random = np.random.default_rng(channels)
    means, variances = random.lognormal(0, 4, (2, 20_000, channels)).astype(np.float32)
    lengths = random.integers(1, 200, len(means))
    columns = {"latent_mean": list(means), "latent_variance": list(variances), "length": lengths}
    table = pa.table({name: pa.array(values, COLUMNS[name]) for name, values in columns.items()})
    table = table.append_column("logvar_min", pa.nulls(len(table), pa.float32()))
    shards = pa.Table.from_batches(table[:9000].to_batches(777) + table[9000:].to_batches())

    mean = np.average(means, 0, lengths.astype(float))
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, lengths.astype(float)))
    assert latent_statistics(by_shard({"train": shards})) == {
        "channels": channels,
        "mean": mean.tolist(),
        "std": std.tolist(),
        "without_moments": len(table),
    }
