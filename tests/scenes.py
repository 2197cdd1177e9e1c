"""Synthetic scenes, as raw tars and as the shards of the original loader."""

import io
import pickle
import zipfile
from functools import cache

import numpy as np
import torch

from shardyard.demo.houses import make_scene, write_tar
from tests.helpers import Project


@cache
def small_scene(seed):
    return make_scene(seed, views=3, size=(64, 48), points=300)


def raw(scene, **changes):
    """A scene as WebDataset yields it. A member that is set to None is left out."""
    members = scene.members | changes
    kept = {name.lower(): data for name, data in members.items() if data is not None}
    return {"__key__": f"order_{scene.order_id}", **kept}


def edited_model(scene, **edits):
    """The changed member for a scene whose COLMAP files are passed through `edits`."""
    old, file = zipfile.ZipFile(io.BytesIO(scene.members["colmap.zip"])), io.BytesIO()
    with zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, edits.get(name[:-4], str)(old.read(name).decode()))
    return {"colmap.zip": file.getvalue()}


def renamed_images(scene, spelling):
    """The changed member for a scene whose COLMAP images are named by the template `spelling`."""

    def rename(text):
        for number, name in enumerate(camera.name for camera in scene.cameras):
            new = spelling.format(id=name, ID=name.upper(), order=scene.order_id, number=number)
            text = text.replace(f"{name}.jpg", new)
        return text

    return edited_model(scene, images=rename)


def write_house_tars(folder, counts, first_seed=0):
    seeds = iter(range(first_seed, first_seed + sum(counts)))
    for number, count in enumerate(counts):
        scenes = [small_scene(next(seeds)) for _ in range(count)]
        write_tar(folder / f"dataset-{number:04d}.tar", scenes)


def set_houses(project, params=None, **keys):
    entry = {"recipe": "scenes", "source": "data", "params": params or {}}
    project.write_catalog(houses=entry | keys)


def build_houses(folder, **params):
    """Nine scenes of 1,024 points, in two shards."""
    project = Project(folder)
    write_house_tars(project.data, [5, 4])
    set_houses(project, {"n_pts": 1024} | params)
    project.build()
    return project


def in_world(points, record):
    rotation, scale, centre = (np.asarray(record[f"bbox_{n}"]) for n in ("R", "scale", "center"))
    return scale * np.asarray(points, np.float64)[:, :3] @ rotation + centre


def legacy_record(number, n_pts=16):
    generator = torch.Generator().manual_seed(number)

    def ids(low, high):
        return torch.randint(low, high, (n_pts,), generator=generator)

    def floats(*shape):
        return torch.rand(shape, generator=generator)

    return {
        "scene_xyz": floats(n_pts, 3),
        "scene_type_ids": ids(0, 3),
        "scene_gestalt_ids": ids(-1, 28),
        "scene_gestalt_id2": ids(-1, 28),
        "scene_gestalt_w1": floats(n_pts),
        "scene_ade_ids": ids(-1, 150),
        "scene_sem_conf": floats(n_pts),
        "scene_geom_conf": floats(n_pts),
        "scene_rgb": (floats(n_pts, 3) * 255).byte(),
        "verts_gt": floats(64, 4),
        "bbox_center": floats(3),
        "bbox_scale": floats(),
        "bbox_R": torch.eye(3),
        "order_id": f"{number:011d}",
        "n_gt_verts": number % 5,
        "wf_vertices_raw": floats(number % 5, 3).numpy(),
        "wf_edges_raw": np.zeros((number % 5, 2), np.int64),
    }


def write_shard(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(records))
    path.with_name(f"{path.name}.count").write_text(str(len(records)))


def write_legacy(folder, counts, prefix="train.sem_v10", make=legacy_record):
    numbers = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        name = f"{prefix}.shard{shard:03d}-of-{len(counts):03d}.pkl"
        write_shard(folder / name, [make(next(numbers)) for _ in range(count)])
    return folder


def assert_same_record(found, expected):
    """Compare the expected fields. `found` may have more."""
    for name, value in expected.items():
        assert type(found[name]) is type(value), name
        if hasattr(value, "dtype"):
            assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        np.testing.assert_array_equal(found[name], value, name)


class Touches:
    """A pickle payload that creates a file if it is ever loaded."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
