"""Giving a torch model its batch, and dividing its output among the samples."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardyard_assets.recipes.features.params import FeaturesParams
from shardyard_assets.recipes.features.transformer import Transformer
from shardyard_assets.recipes.model_step.batches import ModelError
from shardyard_assets.recipes.model_step.loading import load_model
from shardyard_assets.recipes.model_step.samples import Values
from shardyard_store.formats.records.input_hashes import IMAGE

_CONTRACT = "It must map a batch to a dict of tensors, arrays or lists, with a row for each sample"


class TorchModel:
    """A `module:callable` or a `transformers:` model."""

    def __init__(self, params: FeaturesParams, base: Path, summary: Mapping[str, Any]) -> None:
        self._params = params
        self._ragged = summary["ragged"]
        """These inputs are lists even in a batch where their shapes agree."""
        self._decodes_images = any(kind == IMAGE for kind, _ in summary["places"].values())
        if params.kind == "transformers" and IMAGE in params.inputs and not self._decodes_images:
            raise ModelError(
                f"The model {params.model} needs images, and the parent's `image` is a field of "
                "records. Use `module:callable`."
            )
        self._model = load_model(params, base, summary["weights"], partial(Transformer, params))
        self._transformer = self._model.function if params.kind == "transformers" else None

    def prepare(self, inputs: Values) -> Values:
        if self._transformer:
            return dict(self._transformer.prepare(inputs))
        if self._decodes_images:
            return inputs | {IMAGE: np.ascontiguousarray(inputs[IMAGE].transpose(2, 0, 1))}
        return inputs

    def group(self, inputs: Values) -> object:
        return self._transformer and self._transformer.group(inputs)

    def run(self, keys: Sequence[str], samples: Sequence[Values]) -> list[Values]:
        def batch() -> Values:
            names = samples[0]
            collated = {n: self._collate(n, [each[n] for each in samples]) for n in names}
            return {"key": list(keys), **collated}

        contract = "Check that it encodes `inputs`" if self._transformer else _CONTRACT
        output = self._model(batch, contract)
        if not isinstance(output, Mapping) or not output:
            is_empty = isinstance(output, Mapping)
            raise self._error("an empty dict" if is_empty else f"a {type(output).__name__}")
        columns = {name: self._rows(name, rows, len(keys)) for name, rows in output.items()}
        return [{name: rows[n] for name, rows in columns.items()} for n in range(len(keys))]

    def _collate(self, name: str, values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray | np.generic | int | float):
            return values
        if name in self._ragged and not self._transformer:
            return [self._to_device(np.array(each, order="C")) for each in values]
        return self._to_device(np.array(values, order="C"))

    def _to_device(self, values: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.device)

    def _rows(self, name: str, rows: object, count: int) -> Sequence[Any]:
        values = _on_cpu(rows)
        if not isinstance(values, np.ndarray | list) or getattr(values, "ndim", 1) == 0:
            raise self._error(f"a single {type(rows).__name__} as '{name}'")
        if len(values) != count:
            raise self._error(
                f"{'more' if len(values) > count else 'fewer'} rows of '{name}' than its batch "
                "has samples"
            )
        return list(values)

    def _error(self, what: str) -> ModelError:
        return ModelError(f"The model {self._params.model} returned {what}. {_CONTRACT}.")


def _on_cpu(value: object) -> object:
    """Copy tensors and arrays, since the model may reuse their memory."""
    if isinstance(value, torch.Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype  # NumPy lacks it
        return value.detach().to("cpu", dtype, copy=True).numpy()
    if isinstance(value, list | tuple):
        return list(map(_on_cpu, value))
    return value.copy() if isinstance(value, np.ndarray) else value
