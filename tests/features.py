"""Catalogs with a `features` dataset, a model that logs what it sees, and pretrained models."""

import json

import pytest

from tests.helpers import write_image

PETS = {"recipe": "images", "source": "data", "params": {"max_count": 4}}
MODEL = """\
import json
import numpy as np
import torch

def load(scale=1):
    def model(batch):
        with open(__file__ + ".log", "a") as log:
            print(json.dumps(batch["key"]), file=log)
        return {body}

    return model
"""


def write_model(project, body):
    """Write `my_model:load`, whose model returns the expression `body` of `batch`."""
    (project.root / "my_model.py").write_text(MODEL.format(body=body))


def seen(project, batches=False):
    """The keys that the model has seen since the last call."""
    log = project.root / "my_model.py.log"
    found = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    log.unlink(missing_ok=True)
    return found if batches else sorted(key for batch in found for key in batch)


def write_catalog(project, parent=PETS, keys=None, more=None, **params):
    entry = {"recipe": "features", "from": "pets", "params": {"model": "my_model:load"} | params}
    project.write_catalog(pets=parent, features=entry | (keys or {}), **more or {})


def build(project, *arguments, **params):
    write_catalog(project, *arguments, **params)
    return project.try_build("--offline")


def write_captioned(folder, captions):
    for key, caption in captions.items():
        write_image(folder / f"{key}.png")
        (folder / f"{key}.txt").write_text(caption)


def pretrained(name):
    """The folder of a model in Hugging Face's cache. Skip the test if it is not there."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{name} is not downloaded: run `make models`")
    return weights.removesuffix("/model.safetensors")
