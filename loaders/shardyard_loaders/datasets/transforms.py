"""Running a user's transform so that its result depends on the sample's seed alone."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from shardyard_loaders.datasets.reader import with_sample_location
from shardyard_loaders.sampling.order import draw
from shardyard_loaders.storage.base import Named
from shardyard_store.errors import SampleError, UsageError

ItemTransform = Callable[[dict[str, Any]], Mapping[str, Any]]

# Counters in a sample's random sequence, far above those that datasets use themselves.
# Each generator has its own: all three are Mersenne Twisters, which would give the same numbers.
_PYTHON, _NUMPY, _TORCH, _FUNCTIONS = range(1 << 62, (1 << 62) + 4)


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    """Seeds it from a sample's seed."""
    state: Callable[[], object]
    """Returns a value that changes with every draw."""


def _seed_python(seed: int) -> None:
    random.seed(draw(seed, _PYTHON))


def _seed_numpy(seed: int) -> None:
    np.random.seed(draw(seed, _NUMPY) >> 32)


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(draw(seed, _TORCH))  # torch.manual_seed seeds GPUs too


def _numpy_state() -> object:
    _, words, *position = np.random.get_state()
    return np.asarray(words).tobytes(), position


def _torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


GENERATORS = PYTHON, NUMPY, TORCH = (
    GlobalGenerator(_seed_python, random.getstate),
    GlobalGenerator(_seed_numpy, _numpy_state),
    GlobalGenerator(_seed_torch, _torch_state),
)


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


def seed_generators(seed: int) -> None:
    """Seed all the global generators. Use this inside `isolated_generators`."""
    for generator in GENERATORS:
        generator.seed(seed)


def draw_item_seed(seed: int | None = None) -> int:
    """Draw the seed of an indexed item from torch's global generator.

    With `seed`, predict the first such draw after `seed_generators(seed)`.
    """
    generator = None if seed is None else torch.Generator().manual_seed(draw(seed, _TORCH))
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def function_seed(seed: int, earlier_functions: int) -> int:
    """Give each function that sees a sample another seed. With the same, two flips would cancel."""
    return draw(seed, _FUNCTIONS + earlier_functions) if earlier_functions else seed


def call_seeded(transform: Callable[[Any], Any], value: Any, seed: int, sample: Named) -> Any:
    """Seed the global generators and call `transform`. Use this inside `isolated_generators`."""
    seed_generators(seed)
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
