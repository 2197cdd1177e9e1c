"""Running a user's transform so that its result depends on the sample's seed alone."""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from shardyard_loaders.datasets.reader import Request, with_sample_location
from shardyard_loaders.sampling.order import Seeds, draw, draw_many
from shardyard_loaders.storage.base import Named
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.errors.messages import one_line

T = TypeVar("T")
ItemTransform = Callable[[dict[str, Any]], Mapping[str, Any]]

# Counters in a sample's random sequence, far above those that datasets use themselves.
# Each generator has its own: all three are Mersenne Twisters, which would give the same numbers.
_PYTHON, _NUMPY, _TORCH, _FUNCTIONS = range(1 << 62, (1 << 62) + 4)


class _Thread(threading.local):
    disposable = False
    """Whether nobody needs the present state of the global generators."""


_thread = _Thread()


@contextmanager
def isolated_generators(transform: object) -> Iterator[None]:
    """Restore the global random generators on exit, and keep torch to one thread meanwhile.

    It does nothing if `transform` is None. Enter it once for a batch: it is too slow for each
    sample.
    """
    if transform is None:
        yield
        return
    if _thread.disposable:
        _thread.disposable = False  # the user's code may index another dataset between two draws
        try:
            yield
        finally:
            _thread.disposable = True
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


def call_isolated(read: Callable[[Request], T], request: Request) -> T:
    """Call a reader inside `isolated_generators`, and spare it from isolating them again."""
    _thread.disposable = True
    try:
        return read(request)
    finally:
        _thread.disposable = False


def seed_generators(seed: int) -> None:
    """Seed all the global generators. Use this inside `isolated_generators`."""
    set_generator_seeds(draw(seed, _PYTHON), draw(seed, _NUMPY), draw(seed, _TORCH))


def generator_seeds(seeds: Seeds) -> dict[int, list[int]]:
    """Map each sample's seed to the values that `seed_generators` would set. This is faster."""
    values = draw_many(seeds[:, None], np.array([_PYTHON, _NUMPY, _TORCH]))
    return dict(zip(seeds.tolist(), values.tolist(), strict=True))


def set_generator_seeds(python: int, numpy: int, cpu: int) -> None:
    random.seed(python)
    np.random.seed(numpy >> 32)
    torch.default_generator.manual_seed(cpu)  # torch.manual_seed seeds GPUs too


def generator_states() -> object:
    """Return a value that changes with every draw from a global generator."""
    _, words, *position = np.random.get_state()
    cpu = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(words).tobytes(), position, cpu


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
        note = f"The transform raised this on the key '{sample.key}' of {sample.shard}."
        error.add_note(one_line(note))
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
