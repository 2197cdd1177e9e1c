"""A text or image encoder of the `transformers` library, as a model of the `features` recipe."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from shardyard_assets.recipes.features.params import FeaturesParams
from shardyard_assets.recipes.model_step.batches import ModelError
from shardyard_assets.recipes.model_step.samples import Values
from shardyard_store.errors import SampleError, needs_extra
from shardyard_store.formats.records.input_hashes import IMAGE


class Transformer:
    """Returns `embedding`, and if they are wanted the unpadded token states as `hidden`."""

    def __init__(self, params: FeaturesParams, folder: Path, device: torch.device) -> None:
        with needs_extra("transformers", f"The model {params.model}"):
            import transformers

        [self._input] = params.input_names
        self._is_text = self._input != IMAGE
        self._hidden = self._is_text if params.hidden is None else params.hidden
        self._device = device
        model = _encoder(transformers, folder, self._is_text).to(device).eval()
        # CLIP and its kin have two encoders, each with a projection into their common space.
        project = getattr(model, f"get_{'text' if self._is_text else 'image'}_features", None)
        self._model, self._project = model, project
        takes = "input_ids" if self._is_text else "pixel_values"
        if project is None and model.main_input_name != takes:
            raise ModelError(
                f"The model {params.model} encodes no {'text' if self._is_text else 'images'}. "
                f"Set `inputs: [{'image' if self._is_text else 'text'}]`, or use `module:callable`."
            )
        self._options: dict[str, Any]
        if self._is_text:
            self._process = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
            # SigLIP was trained on padding, and reads the last position.
            fixed = model.config.model_type.startswith("siglip")
            self._options = {"padding": "max_length" if fixed else True, "truncation": True}
        else:
            self._process = transformers.AutoImageProcessor.from_pretrained(folder)
            self._options = {"do_resize": False, "do_center_crop": False} if params.size else {}
        self._options |= params.args

    def prepare(self, inputs: Values) -> Values:
        value = inputs[self._input]
        if self._is_text:
            if not isinstance(value, str):
                raise ModelError(
                    f"`{self._input}` is no text. Correct `inputs`, or use `module:callable`."
                )
            return inputs
        try:
            processed = self._process(Image.fromarray(value), return_tensors="pt", **self._options)
        except ValueError as error:
            raise SampleError(f"the model's image processor refuses it: {error}") from None
        return {IMAGE: np.asarray(processed["pixel_values"][0])}

    def group(self, inputs: Values) -> object:
        return None if self._is_text else inputs[IMAGE].shape

    def __call__(self, batch: Values) -> Values:
        if self._is_text:
            tokens = self._process(batch[self._input], return_tensors="pt", **self._options)
            arguments = dict(tokens.to(self._device))
        else:
            arguments = {"pixel_values": batch[IMAGE]}
        output = (self._project or self._model)(**arguments)
        if isinstance(output, torch.Tensor):  # a projection, before transformers 5
            tower = self._model.text_model if self._is_text else self._model.vision_model
            pooled, states = output, tower(**arguments).last_hidden_state
        else:
            pooled, states = output.get("pooler_output"), output.last_hidden_state
        if "attention_mask" in arguments:
            masks = arguments["attention_mask"].bool()
            states = [each[mask] for each, mask in zip(states, masks, strict=True)]
        # The pooler of a text encoder such as BERT was trained for another task.
        if pooled is None or (self._is_text and self._project is None):
            pooled = torch.stack([each.sum(0) / max(1, len(each)) for each in states])
        return {"embedding": pooled.flatten(1)} | ({"hidden": states} if self._hidden else {})


def _encoder(transformers: Any, folder: Path, is_text: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    # For T5, this class leaves the decoder out.
    for_text = is_text and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    kind = transformers.AutoModelForTextEncoding if for_text else transformers.AutoModel
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the weights of the unused head
    try:
        model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    # transformers only warns of missing weights, and leaves them random.
    missing = sorted(report["missing_keys"])
    if lacking := [name for name in missing if not name.startswith(("pooler.", "decoder."))]:
        raise ModelError(f"The weights in {folder} lack {lacking[0]}. Save the whole model.")
    if any(name.startswith("pooler.") for name in missing):
        model.pooler = None
    return model.get_encoder() if model.config.is_encoder_decoder else model
