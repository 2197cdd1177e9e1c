"""Finding the house among the candidates, and choosing the points that are kept."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.candidates import Candidates
from shardyard_assets.recipes.scenes.palettes import BACKGROUND
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import Floats
from shardyard_store.formats.hoho.scenes import CAMERA_POINT, COLMAP_POINT, DEPTH_POINT

Rows = npt.NDArray[np.intp]
Tiers = npt.NDArray[np.int8]

_FEWEST_ON_HOUSE = 32
_SMALLEST_SCALE_M = 0.001
_REACH = 3
"""In units of the box's scale."""
_TIER_WEIGHTS = np.array([8, 4, 2, 1, 0.1])


@dataclass(frozen=True)
class BoundingBox:
    centre: Floats
    scale: float
    """Half the diagonal."""

    @classmethod
    def around(cls, xyz: Floats, tiers: Tiers) -> "BoundingBox":
        """The box of the house's points, less their outliers."""
        if not len(xyz):
            raise SampleError("it has no points, from COLMAP or from depth")
        if (on_house := tiers < BACKGROUND).sum() >= _FEWEST_ON_HOUSE:
            xyz = xyz[on_house]
        distance = np.linalg.norm(xyz - np.median(xyz, axis=0), axis=1)
        usual = np.median(distance)
        inliers = xyz[distance <= usual + 4 * np.median(abs(distance - usual))]
        low, high = np.percentile(inliers, [2.5, 97.5], axis=0)
        # Rounded as they are stored, so that the stored values undo `normalise`.
        centre, scale = (
            np.float32(each) for each in ((low + high) / 2, np.linalg.norm(high - low) / 2)
        )
        if scale < _SMALLEST_SCALE_M:
            raise SampleError(f"its points span a scale of only {scale * 1000:.2g} mm")
        return cls(np.asarray(centre, np.float64), float(scale))

    def normalise(self, xyz: Floats) -> Floats:
        return (xyz - self.centre) / self.scale


def choose_points(
    candidates: Candidates,
    tiers: Tiers,
    box: BoundingBox,
    n_pts: int,
    voxel_size: float,
    rng: np.random.Generator,
) -> Rows:
    """`n_pts` rows: the cameras, then the others shuffled, and repeated if they are too few."""
    is_camera = candidates.kinds == CAMERA_POINT
    near = np.linalg.norm(candidates.xyz - box.centre, axis=1) <= _REACH * box.scale
    rows = np.flatnonzero(near & ~is_camera)
    if not len(rows):
        raise SampleError("it has no points near its centre")
    if voxel_size:
        confidence = candidates.confidence[rows]
        rows = rows[one_per_voxel(candidates.xyz[rows], tiers[rows], confidence, voxel_size)]
    cameras = np.flatnonzero(is_camera)[:n_pts]
    colmap, depth = (rows[candidates.kinds[rows] == kind] for kind in (COLMAP_POINT, DEPTH_POINT))
    places = n_pts - len(cameras)
    for_depth = min(len(depth), places, max(n_pts // 2, places - len(colmap)))
    drawn = [_draw(colmap, tiers, places - for_depth, rng), _draw(depth, tiers, for_depth, rng)]
    return np.concatenate([cameras, np.resize(rng.permutation(np.concatenate(drawn)), places)])


def one_per_voxel(xyz: Floats, tiers: Tiers, confidence: Floats, size: float) -> Rows:
    """In each cell, the point of the lowest tier, then the most confident, then the earliest."""
    cells = np.floor(xyz / size)
    order = np.lexsort(np.vstack([-confidence, tiers, cells.T]))
    cells = cells[order]
    return np.sort(order[np.append(True, (cells[1:] != cells[:-1]).any(axis=1))])


def _draw(rows: Rows, tiers: Tiers, count: int, rng: np.random.Generator) -> Rows:
    """A weighted draw without replacement: a race of exponential clocks."""
    times = rng.standard_exponential(len(rows)) / _TIER_WEIGHTS[tiers[rows]]
    if count >= len(rows):
        return rows
    # Sorted, because the order that argpartition leaves depends on the CPU.
    return rows[np.sort(np.argpartition(times, count)[:count])]
