"""`python:module:callable`: the user's own dataset, or a function or class that makes one."""

import inspect
import re
from typing import Any

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.recipes.images.sources.python.datasets import list_dataset
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_assets.user_code.references import load_object
from shardyard_store.errors import UsageError


def list_samples(request: SourceRequest) -> Listing:
    reference = request.source.source.removeprefix("python:")
    if not re.fullmatch(r"[\w.]+:[\w.]+", reference):
        raise UsageError(
            f"'{request.source.source}' should be python:MODULE:NAME, such as python:my_data:load."
        )

    def make() -> Any:
        found = load_object(reference, request.source.base)
        if not callable(found):
            return found
        takes_split = "split" in inspect.signature(found).parameters
        return found(split=request.split) if takes_split else found()

    return list_dataset(request, make)
