"""Featurising a synthetic scene of 10 views and 40,000 points, beside the plain way.

The plain way decodes with Pillow, finds classes with a mask for each, and reads the model with
pycolmap from a temporary folder. Both then share our geometry, and must give the same record.
"""

import argparse
import io
import statistics
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pycolmap
from PIL import Image

from benchmarks import harness
from shardyard.demo.houses import make_scene
from shardyard_assets.recipes.scenes.featuriser import featurise, make_record
from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, GESTALT_COLOURS
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.recipes.scenes.views import CameraView, posed_views
from shardyard_store.formats.hoho.colmap import Intrinsics, Points, PosedImage, Reconstruction
from shardyard_store.formats.hoho.samples import decode_wds_sample

OURS, PLAIN = "Shardyard", "Pillow, a mask per class, pycolmap"


def ours(sample: Mapping[str, Any]) -> dict[str, Any]:
    return featurise(decode_wds_sample(sample), ScenesParams()).record


def plain(sample: Mapping[str, Any]) -> dict[str, Any]:
    scene = decode_wds_sample(sample)
    model = _with_pycolmap(scene["colmap"])
    views = [
        CameraView(
            camera,
            image_id,
            np.asarray(Image.open(io.BytesIO(scene["depth"][row]["bytes"]))),
            _by_masks(scene["gestalt"][row]["bytes"], GESTALT_COLOURS),
            _by_masks(scene["ade"][row]["bytes"], ADE_COLOURS),
        )
        for row, _, image_id, camera in posed_views(scene, model)
    ]
    return make_record(scene, views, model.points, ScenesParams())


def _by_masks(data: bytes, palette: Sequence[int]) -> Any:
    """Colours are packed first. Comparing three channels for each class would be far slower."""
    rgb = np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(np.int32)
    packed = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
    ids = np.full(packed.shape, -1, np.int16)
    for number, colour in reversed([*enumerate(palette)]):
        ids[packed == colour] = number
    return ids


def _with_pycolmap(data: bytes) -> Reconstruction:
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
        model = pycolmap.Reconstruction(folder)
    images = {}
    for number, image in model.images.items():
        camera, pose = image.camera, image.cam_from_world()
        lens = camera.calibration_matrix()[[0, 1, 0, 1], [0, 1, 2, 2]]
        intrinsics = Intrinsics(camera.width, camera.height, *lens)
        images[number] = PosedImage(
            image.name, intrinsics, pose.rotation.matrix(), np.array(pose.translation)
        )
    ids, points = zip(*sorted(model.points3D.items()), strict=True)
    seen = [(n, i) for n, p in enumerate(points) for i in {e.image_id for e in p.track.elements}]
    columns = (np.array([getattr(p, name) for p in points]) for name in ("xyz", "color", "error"))
    return Reconstruction(images, Points(np.array(ids), *columns, *np.array(seen).T))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    harness.print_machine("numpy", "pyarrow", "imagecodecs", "pillow", "pycolmap")
    scene = make_scene(0, views=10, size=(768, 576), points=40_000)
    sample = {"__key__": scene.order_id, **scene.members}
    first, second = ours(sample), plain(sample)
    for name in (name for name in first if name.startswith("scene_")):
        np.testing.assert_allclose(first[name], second[name], atol=1e-6, err_msg=name)

    def once(way: Any) -> harness.Contender:
        return lambda: len([way(sample)])

    runs = harness.alternate({OURS: once(ours), PLAIN: once(plain)}, rounds)
    rows = [
        [name]
        + [
            f"{1000 * statistics.median(getattr(run, clock) for run in each):,.0f}"
            for clock in ("cpu_seconds", "wall_seconds")
        ]
        for name, each in runs.items()
    ]
    harness.print_table(["one scene", "CPU ms", "wall ms"], rows)
    harness.print_targets(
        [harness.Target.of_rates("featurising a scene", PLAIN, runs[OURS], runs[PLAIN], 4)]
    )


if __name__ == "__main__":
    main()
