"""A scene's views: each one's camera, and the images that it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, GESTALT_COLOURS
from shardyard_assets.recipes.scenes.pngs import ClassImage, Pixels, read_classes, read_depth
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import Floats, Intrinsics, PosedImage, Reconstruction


@dataclass(frozen=True)
class Spots:
    """Places in a view, as fractions of its width and height: its images may differ in size."""

    across: Floats
    down: Floats

    @classmethod
    def centres(cls, pixels: Pixels, shape: tuple[int, ...]) -> "Spots":
        rows, columns = np.divmod(pixels, shape[1])
        return cls((columns + 0.5) / shape[1], (rows + 0.5) / shape[0])

    def __getitem__(self, chosen: Any) -> "Spots":
        return Spots(self.across[chosen], self.down[chosen])

    def read(self, image: ClassImage | npt.NDArray[Any] | None) -> npt.NDArray[Any]:
        """The image's values here. One that is missing gives -1."""
        if image is None:
            return np.full(len(self.across), -1, np.int16)
        height, width = image.shape
        rows, columns = (self.down * height).astype(np.intp), (self.across * width).astype(np.intp)
        return image.take(rows * width + columns)


@dataclass(frozen=True)
class View:
    camera: PosedImage
    image_id: int | None
    """Its number in the COLMAP model, if it is there."""
    depth: npt.NDArray[np.uint16] | None
    gestalt: ClassImage | None
    ade: ClassImage | None

    @property
    def centre(self) -> Floats:
        return -self.camera.translation @ self.camera.rotation

    def project(self, xyz: Floats) -> tuple[Pixels, Spots, Floats]:
        """Which of the points are in sight, where they land, and their depths."""
        width, height, fx, fy, cx, cy = self.camera.intrinsics
        x, y, z = _rotated(xyz.T, self.camera.rotation) + self.camera.translation[:, None]
        with np.errstate(all="ignore"):
            across, down = (fx * x / z + cx) / width, (fy * y / z + cy) / height
        [seen] = np.nonzero((z > 0) & (across >= 0) & (across < 1) & (down >= 0) & (down < 1))
        return seen, Spots(across[seen], down[seen]), z[seen]

    def unproject(self, spots: Spots, z: Floats) -> Floats:
        width, height, fx, fy, cx, cy = self.camera.intrinsics
        x, y = (spots.across * width - cx) / fx * z, (spots.down * height - cy) / fy * z
        return _rotated(np.stack([x, y, z]), self.camera.rotation.T).T + self.centre


def read_views(scene: Mapping[str, Any], model: Reconstruction, *, use_depth: bool) -> list[View]:
    """The views that have a camera, in order of their ids."""
    views = []
    for row, name, image_id, camera in posed_views(scene, model):
        depth, gestalt, ade = (scene[kind][row] for kind in ("depth", "gestalt", "ade"))
        views.append(
            View(
                camera,
                image_id,
                read_depth(depth["bytes"], f"depth_{name}.png") if depth and use_depth else None,
                gestalt and read_classes(gestalt["bytes"], f"gestalt_{name}.png", GESTALT_COLOURS),
                ade and read_classes(ade["bytes"], f"ade_{name}.png", ADE_COLOURS),
            )
        )
    return views


def posed_views(
    scene: Mapping[str, Any], model: Reconstruction
) -> list[tuple[int, str, int | None, PosedImage]]:
    """Each view's place in the scene's lists, its id, its number in the model, and its camera."""
    numbers = {image.name.lower(): number for number, image in model.images.items()}
    found = []
    for name, row in sorted((name, row) for row, name in enumerate(scene["image_ids"])):
        spellings = (f"{name}.jpg", name, f"image_{name}_order_{scene['order_id']}.jpg")
        number = next((numbers[s] for s in map(str.lower, spellings) if s in numbers), None)
        if number is not None:
            camera: PosedImage | None = model.images[number]
        else:
            camera = _stated_camera(name, *(scene[part][row] for part in "KRt"))
        if camera:
            found.append((row, name, number, camera))
    return found


def _stated_camera(name: str, matrix: Any, rotation: Any, shift: Any) -> PosedImage | None:
    if not all(map(np.any, (matrix, rotation, shift))):  # zeros stand for a missing member
        return None
    matrix, rotation, shift = (np.asarray(each, np.float64) for each in (matrix, rotation, shift))
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    finite = all(np.isfinite(each).all() for each in (matrix, rotation, shift))
    if (
        not finite
        or min(fx, fy, cx, cy) <= 0
        or abs(rotation @ rotation.T - np.eye(3)).max() > 0.01
    ):
        raise SampleError(f"K, R and t of the view '{name}' describe no camera")
    return PosedImage(name, Intrinsics(2 * cx, 2 * cy, fx, fy, cx, cy), rotation, shift.reshape(3))


def _rotated(columns: Floats, rotation: Floats) -> Floats:
    # Not `@`: BLAS would start threads in every worker, and round differently from CPU to CPU.
    x, y, z = columns
    return np.asarray(rotation[:, :1] * x + rotation[:, 1:2] * y + rotation[:, 2:] * z)
