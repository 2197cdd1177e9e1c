"""Running a user's transform so that its result depends on the sample's seed alone."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardyard_loaders.sampling.order import draw
from shardyard_loaders.storage.base import Named, located
from shardyard_store.errors import SampleError, UsageError

# Numbers in a sample's random sequence, clear of the first ones, which datasets draw themselves.
_PYTHON, _NUMPY, _TORCH = range(1 << 62, (1 << 62) + 3)


@contextmanager
def borrowed_generators(transform: object) -> Iterator[None]:
    """Leave the caller's global generators as they were. Too slow to enter for each sample."""
    if transform is None:
        yield
        return
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # As in a worker: the rounding of a sum depends on the number of threads that share it.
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
    """Call it inside `borrowed_generators`."""
    # Three seeds: the generators are all Mersenne Twisters, and would give the same numbers.
    random.seed(draw(seed, _PYTHON))
    np.random.seed(draw(seed, _NUMPY) >> 32)
    torch.default_generator.manual_seed(draw(seed, _TORCH))  # torch.manual_seed seeds GPUs too
    try:
        return transform(value)
    except Exception as error:
        error.add_note(f"The transform raised this on the key '{sample.key}' of {sample.shard}.")
        raise


def transformed_item(
    transform: Callable[[Any], Any], item: dict[str, Any], seed: int, sample: Named
) -> dict[str, Any]:
    """For transforms from a dict to a dict. The key stays the sample's, whatever they give."""
    try:
        result = call_seeded(transform, item, seed, sample)
    except SampleError as error:
        raise located(error, sample) from error
    if not isinstance(result, Mapping):
        raise UsageError(
            f"The transform gave a {type(result).__name__} for '{sample.key}', not a dict."
        )
    return {**result, "key": sample.key}
