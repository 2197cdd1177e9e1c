"""Running the encoder in batches. Padding would change the latents, so a batch has one shape."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from shardyard_assets.recipes.posteriors.models import EncoderError, Model, is_out_of_memory
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.posteriors.samples import EncoderInput
from shardyard_assets.user_code.references import describe_error
from shardyard_store.formats.posteriors.record import Moments

_CONTRACTS = {
    3: "map (B, frames, features) to (mean, logvar), each (B, steps, channels)",
    4: "map (B, 3, H, W) to (mean, logvar), each (B, channels, h, w)",
}


@dataclass(frozen=True)
class Encoder:
    """Runs a model over samples.

    Its errors name no sample or length, so that all shards fail with the same message.
    """

    model: Model
    params: PosteriorsParams
    base: Path

    def encode(self, samples: Iterable[EncoderInput]) -> Iterator[tuple[EncoderInput, Moments]]:
        """Encode samples, and yield them in their original order.

        A sample is held back until the batch of its shape is full, or the samples run out.
        """
        order: deque[EncoderInput] = deque()
        waiting: defaultdict[tuple[int, ...], list[EncoderInput]] = defaultdict(list)
        done: dict[int, Moments] = {}

        def run(shape: tuple[int, ...]) -> Iterator[tuple[EncoderInput, Moments]]:
            batch = waiting.pop(shape)
            done.update(zip(map(id, batch), self._moments(batch), strict=True))
            while order and id(order[0]) in done:
                first = order.popleft()
                yield first, done.pop(id(first))

        for sample in samples:
            order.append(sample)
            waiting[shape := sample.values.shape].append(sample)
            if len(waiting[shape]) == self.params.batch_size:
                yield from run(shape)
        for shape in list(waiting):
            yield from run(shape)

    def _moments(self, samples: Sequence[EncoderInput]) -> list[Moments]:
        batch = torch.from_numpy(np.stack([each.values for each in samples]))
        contract = f"It must {_CONTRACTS[batch.ndim]}, for any B"
        try:
            # TF32 and auto-tuned kernels would make a latent depend on its batch and its GPU.
            exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
            with torch.no_grad(), exact:
                result = self.model.encode(batch.to(self.model.device, self.model.dtype))
        except Exception as error:
            if is_out_of_memory(error):
                raise EncoderError(
                    f"The encoder {self.params.encoder} ran out of memory. Lower `batch_size` "
                    f"(now {self.params.batch_size}) in `params`, or the engine's `workers`. "
                    "Shards that are built are kept."
                ) from None
            if self.params.encoder_kind == "pt2":
                contract += ", so export it with dynamic_shapes for the batch and for time"
            raise EncoderError(
                f"The encoder {self.params.encoder} raised {describe_error(error, self.base)}. "
                f"{contract}."
            ) from error
        if problem := _output_problem(result, batch):
            raise EncoderError(f"The encoder {self.params.encoder} returned {problem}. {contract}.")
        assert isinstance(result, tuple | list)
        # Copy the output, since the model may reuse its memory.
        mean, logvar = (each.to("cpu", torch.float32, copy=True).numpy() for each in result)
        return list(map(Moments, mean, logvar))


def _output_problem(result: object, batch: torch.Tensor) -> str:
    """Describe what is wrong with an encoder's output; "" if it is a valid (mean, logvar)."""
    if not isinstance(result, tuple | list):
        return f"a {type(result).__name__}"
    if len(result) != 2:
        return f"{len(result)} values"
    mean, logvar = result
    if not isinstance(mean, torch.Tensor) or not isinstance(logvar, torch.Tensor):
        return f"a {type(mean).__name__} and a {type(logvar).__name__}"
    if mean.shape != logvar.shape:
        return "a mean and a logvar of different shapes"
    if mean.ndim != batch.ndim:
        return f"shapes of {mean.ndim} dimensions"
    if len(mean) != len(batch):
        return "shapes that do not start with the batch size"
    return "" if mean.numel() else "empty tensors"
