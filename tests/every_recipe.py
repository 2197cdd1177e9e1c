"""One small catalog of synthetic data, with a dataset for each recipe."""

from tests import grids
from tests.assets import counting
from tests.helpers import write_classes
from tests.loaders.data import write_tars
from tests.posteriors import write_dump
from tests.scenes import write_house_tars

ENCODER = (
    "def load():\n    return lambda pixels: (pixels[:, :, ::4, ::4], pixels[:, :, ::4, ::4] * 0)\n"
)
DATASETS = {
    "pets": {"recipe": "images", "source": "data/pets", "params": {"max_count": 4}},
    "web": {"recipe": "tars", "source": "data/web"},
    "words": {"recipe": "records", "source": "data/words", "params": {"function": "counter:count"}},
    "houses": {"recipe": "scenes", "source": "data/houses", "params": {"n_pts": 64}},
    "moves": {"recipe": "posteriors", "source": "data/moves", "params": {"max_count": 6}},
    "latents": {"recipe": "posteriors", "from": "pets", "params": {"encoder": "pixels:load"}},
    "hashes": {"recipe": "features", "from": "pets", "params": {"model": "phash"}},
    "kept": {
        "recipe": "view",
        "from": "pets",
        "params": {
            "join": {"names": "data/names.csv"},
            "where": "key <> 'cat/000'",
            "columns": {"text": "coalesce(names.name, key)"},
            "dedupe": {"by": "content_hash"},
        },
        "splits": {"train": {}, "val": {"from": "train", "where": "key like '%4'"}},
    },
    "ocean": grids.grid_entry(max_count=7),
}


def with_every_recipe(project):
    write_classes(project.data / "pets", each=5)
    (project.data / "names.csv").write_text("key,name\ncat/001,Tom\ndog/002,Rex\n")
    write_tars(project.data / "web", [4, 5])
    counting.write_tars(project.data / "words", 3)
    write_house_tars(project.data / "houses", [2, 2])
    write_dump(project.data / "moves")
    grids.write_with_statistics(grids.ocean(), project.data / "ocean.zarr")
    (project.root / "counter.py").write_text(counting.FUNCTION)
    (project.root / "pixels.py").write_text(ENCODER)
    project.write_catalog(**DATASETS)
    return project
