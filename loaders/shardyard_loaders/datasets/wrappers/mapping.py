"""A dataset with a user's function applied to each item."""

from collections.abc import Mapping
from typing import Any

from shardyard_loaders.datasets.reader import (
    Batch,
    BatchReader,
    Request,
    Wrapper,
    with_sample_location,
)
from shardyard_loaders.datasets.transforms import (
    ItemTransform,
    call_isolated,
    function_seed,
    isolated_generators,
    seed_generators,
)
from shardyard_loaders.workers.buffers import Buffers
from shardyard_store.errors import SampleError, UsageError
from shardyard_store.errors.messages import one_line


class Mapped(Wrapper):
    """Applies a function to each item. The identity and the version stay those of `inner`."""

    def __init__(
        self, inner: BatchReader, function: ItemTransform, title: str = "The function of `map`"
    ) -> None:
        functions = inner.info.functions + 1
        super().__init__(inner, functions=functions, max_inline_batch=0, torch_collated=False)
        self._function = function
        self._title = title

    def read(self, request: Request, buffers: Buffers) -> Batch:
        return self.collate(self.items(request), buffers)

    def items(self, request: Request) -> list[Any]:
        def build(row: int, index: int, seed: int) -> Batch:
            [item] = call_isolated(self.inner.items, request.alone(index, seed))
            return self._apply(item, index, seed)

        with isolated_generators(self._function):
            return request.map_rows(int, build)

    def _apply(self, item: Any, index: int, seed: int) -> Batch:
        # The function may change its argument, and a subclass's items may have no key.
        has_key = isinstance(item, Mapping) and "key" in item
        key = item["key"] if has_key else self.origin(index).key
        seed_generators(function_seed(seed, self.inner.info.functions))
        try:
            result = self._function(item)
        except SampleError as error:
            raise with_sample_location(error, self.origin(index)) from error
        except Exception as error:
            note = (
                f"{self._title} raised this on the key '{key}' of "
                f"{self.origin(index).shard}. To leave such a sample out, raise SkipSample."
            )
            error.add_note(one_line(note))
            raise
        if not isinstance(result, Mapping):
            raise UsageError(
                f"{self._title} gave a {type(result).__name__} for '{key}', not a dict. "
                "To leave a sample out, raise SkipSample."
            )
        return {**result, "key": key}
