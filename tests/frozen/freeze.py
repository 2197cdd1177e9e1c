"""Freeze a sample store of a new format, from synthetic data: `python -m tests.frozen.freeze`.

A released format's samples are never regenerated. If their test fails, users' stores break too.
"""

import json
import shutil
import tempfile
from pathlib import Path

from shardyard_store.releases.documents import FORMAT
from tests.every_recipe import DATASETS, with_every_recipe
from tests.frozen.loaders import FOLLOWING, endless, open_loader, take
from tests.helpers import Project, write_classes, write_image
from tests.loaders import data

_PETS = ["Images", "pets@first", {"size": 16, "crop": "random", "flip": True}]
_LATENTS = ["Posteriors", "latents", {"resample": True}]
_SHUFFLED = {"batch_size": 2, "seed": 7}
CASES = {
    "images": {"dataset": _PETS, "loader": _SHUFFLED},
    "tars": {"dataset": ["Samples", "web", {}], "loader": {"batch_size": 2, "shuffle": False}},
    "in-place": {"dataset": ["Images", "data/web", {"flip": True}], "loader": _SHUFFLED},
    "blocks": {
        "dataset": ["Samples", "data/many", {}],
        "loader": _SHUFFLED | {"shuffle": "blocks"},
    },
    "records": {"dataset": ["Records", "words", {}], "loader": _SHUFFLED | {"steps_per_epoch": 2}},
    "scenes": {"dataset": ["Scenes", "houses", {"n_pts": 8, "augment": True}], "loader": _SHUFFLED},
    "stored": {"dataset": ["Posteriors", "moves", {}], "loader": _SHUFFLED},
    "resampled": {"dataset": ["Posteriors", "moves", {"resample": True}], "loader": _SHUFFLED},
    "windows": {"dataset": ["Windows", "ocean", {"hist": 0, "steps": 1}], "loader": _SHUFFLED},
    "mix": {"mix": {"pets": [_PETS, 1], "latents": [_LATENTS, 2]}, "loader": _SHUFFLED},
}


def run(project, *arguments):
    result = project.run(*arguments)
    assert result.status == 0, result.err
    return result


def build_store(project):
    """Build a store that has a tag, a reject, a rollback and a copied release."""
    with_every_recipe(project)
    shutil.rmtree(project.data / "pets")
    write_classes(project.data / "pets", each=5, suffix="png")  # decoders agree on PNGs
    (project.data / "pets/cat/broken.png").write_bytes(b"no picture")
    (project.data / "many").mkdir()
    data.write_tar(project.data / "many/0.tar", [(f"{n:03d}.txt", b"%d" % n) for n in range(130)])
    checks = {"max_rejected": "10%", "leakage": "error", "duplicates": "warn", "max_shrink": 0.5}
    pets = DATASETS["pets"] | {"checks": checks, "schedule": "0 3 * * *", "verify": "@weekly"}
    project.write_catalog(**DATASETS | {"pets": pets})
    build = ("build", "--no-dagster", "--engine", "inline")
    run(project, *build)
    run(project, "tag", "pets", "first")
    extra = write_image(project.data / "pets/dog/extra.png")
    run(project, *build, "pets")
    run(project, "tag", "pets", "second")
    run(project, "rollback", "pets")
    extra.unlink()
    run(project, "copy", "web", project.store)  # so that it needs no source at a fixed path


def freeze_states(root):
    (root / "states").mkdir()
    for name, case in CASES.items():
        with open_loader(case, root) as loader:
            take(batches := endless(loader), 3)
            frozen = case | {"state": loader.state_dict(), "batches": take(batches, FOLLOWING)}
        (root / f"states/{name}.json").write_text(json.dumps(frozen) + "\n")


def main():
    target = Path(__file__).with_name(f"format-{FORMAT}")
    if target.exists():
        raise SystemExit(f"{target} exists.")
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        build_store(project)
        freeze_states(project.root)
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__"))


if __name__ == "__main__":
    main()
