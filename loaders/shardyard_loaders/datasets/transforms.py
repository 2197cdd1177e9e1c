"""Running a user's transform so that its result depends on the sample's seed alone."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardyard_loaders.sampling.order import draw
from shardyard_loaders.storage.base import Named, with_sample_location
from shardyard_store.errors import SampleError, UsageError

ItemTransform = Callable[[dict[str, Any]], Mapping[str, Any]]

# Counters in a sample's random sequence, far above those that datasets use themselves.
_PYTHON, _NUMPY, _TORCH = range(1 << 62, (1 << 62) + 3)


@contextmanager
def isolated_generators(transform: object) -> Iterator[None]:
    """Restore the global random generators on exit, and keep torch to one thread meanwhile.

    It does nothing if `transform` is None. Enter it once for a batch: it is too slow for each
    sample.
    """
    if transform is None:
        yield
        return
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Workers use one thread too. The rounding of a sum depends on the number of threads.
    if (threads := torch.get_num_threads()) != 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads != 1:
            torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def call_seeded(transform: Callable[[Any], Any], value: Any, seed: int, sample: Named) -> Any:
    """Seed the global generators and call `transform`. Use this inside `isolated_generators`."""
    # Each gets its own seed: all three are Mersenne Twisters, which would give the same numbers.
    random.seed(draw(seed, _PYTHON))
    np.random.seed(draw(seed, _NUMPY) >> 32)
    torch.default_generator.manual_seed(draw(seed, _TORCH))  # torch.manual_seed seeds GPUs too
    try:
        return transform(value)
    except Exception as error:
        error.add_note(f"The transform raised this on the key '{sample.key}' of {sample.shard}.")
        raise


def transform_item(
    transform: Callable[[Any], Any], item: dict[str, Any], seed: int, sample: Named
) -> dict[str, Any]:
    """Call a dict-to-dict transform. The item keeps its key, whatever the transform returns."""
    try:
        result = call_seeded(transform, item, seed, sample)
    except SampleError as error:
        raise with_sample_location(error, sample) from error
    if not isinstance(result, Mapping):
        raise UsageError(
            f"The transform gave a {type(result).__name__} for '{sample.key}', not a dict."
        )
    return {**result, "key": sample.key}
