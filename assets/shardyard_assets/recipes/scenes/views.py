"""A scene's views: each has a camera, and optionally depth and segmentation images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.matching import match_views
from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, GESTALT_COLOURS
from shardyard_assets.recipes.scenes.pngs import ClassImage, PixelIndices, read_classes, read_depth
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import Floats, Intrinsics, PosedImage, Reconstruction


@dataclass(frozen=True)
class ViewPoints:
    """2D points in a view, as fractions of its width and height, since its images vary in size."""

    u: Floats
    v: Floats

    @classmethod
    def centres(cls, pixels: PixelIndices, shape: tuple[int, ...]) -> "ViewPoints":
        rows, columns = np.divmod(pixels, shape[1])
        return cls((columns + 0.5) / shape[1], (rows + 0.5) / shape[0])

    def __getitem__(self, chosen: Any) -> "ViewPoints":
        return ViewPoints(self.u[chosen], self.v[chosen])

    def read(self, image: ClassImage | npt.NDArray[Any] | None) -> npt.NDArray[Any]:
        """The image's values at these points; all -1 if the image is missing."""
        if image is None:
            return np.full(len(self.u), -1, np.int16)
        height, width = image.shape
        rows, columns = (self.v * height).astype(np.intp), (self.u * width).astype(np.intp)
        return image.take(rows * width + columns)


@dataclass(frozen=True)
class CameraView:
    camera: PosedImage
    image_id: int | None
    """The image's id in the COLMAP model, or None if the model lacks it."""
    depth: npt.NDArray[np.uint16] | None
    gestalt: ClassImage | None
    ade: ClassImage | None

    @property
    def centre(self) -> Floats:
        return -self.camera.translation @ self.camera.rotation

    def project(self, xyz: Floats) -> tuple[PixelIndices, ViewPoints, Floats]:
        """Project world points. Returns the indices, positions and depths of those in the frame."""
        width, height, fx, fy, cx, cy = self.camera.intrinsics
        x, y, z = _rotated(xyz.T, self.camera.rotation) + self.camera.translation[:, None]
        with np.errstate(all="ignore"):
            u, v = (fx * x / z + cx) / width, (fy * y / z + cy) / height
        [seen] = np.nonzero((z > 0) & (u >= 0) & (u < 1) & (v >= 0) & (v < 1))
        return seen, ViewPoints(u[seen], v[seen]), z[seen]

    def unproject(self, positions: ViewPoints, z: Floats) -> Floats:
        width, height, fx, fy, cx, cy = self.camera.intrinsics
        x, y = (positions.u * width - cx) / fx * z, (positions.v * height - cy) / fy * z
        return _rotated(np.stack([x, y, z]), self.camera.rotation.T).T + self.centre


def read_views(
    scene: Mapping[str, Any], model: Reconstruction, *, use_depth: bool
) -> list[CameraView]:
    """The views that have a camera, in order of their ids."""
    views = []
    for row, name, image_id, camera in posed_views(scene, model):
        depth, gestalt, ade = (scene[kind][row] for kind in ("depth", "gestalt", "ade"))
        views.append(
            CameraView(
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
    """For each view with a camera: its row in the scene's lists, name, COLMAP id and camera."""
    numbers = match_views(scene["image_ids"], scene["order_id"], model.images)
    found = []
    for name, row in sorted((name, row) for row, name in enumerate(scene["image_ids"])):
        if (number := numbers.get(name)) is not None:
            camera: PosedImage | None = model.images[number]
        else:
            camera = _camera_from_members(name, *(scene[part][row] for part in "KRt"))
        if camera:
            found.append((row, name, number, camera))
    return found


def _camera_from_members(
    name: str, matrix: Any, rotation: Any, translation: Any
) -> PosedImage | None:
    """The camera that a view's own K, R and t describe, or None if any of them is missing."""
    if not all(map(np.any, (matrix, rotation, translation))):  # zeros stand for a missing member
        return None
    matrix, rotation, translation = (
        np.asarray(each, np.float64) for each in (matrix, rotation, translation)
    )
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    finite = all(np.isfinite(each).all() for each in (matrix, rotation, translation))
    if (
        not finite
        or min(fx, fy, cx, cy) <= 0
        or abs(rotation @ rotation.T - np.eye(3)).max() > 0.01
    ):
        raise SampleError(f"K, R and t of the view '{name}' describe no camera")
    return PosedImage(
        name, Intrinsics(2 * cx, 2 * cy, fx, fy, cx, cy), rotation, translation.reshape(3)
    )


def _rotated(columns: Floats, rotation: Floats) -> Floats:
    # `@` is avoided: BLAS would start threads in every worker, and round differently by CPU.
    x, y, z = columns
    return np.asarray(rotation[:, :1] * x + rotation[:, 1:2] * y + rotation[:, 2:] * z)
