"""Finding the house's bounding box, and choosing which candidate points to keep."""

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

_MIN_HOUSE_POINTS = 32
_MIN_SCALE_M = 0.001
_MAX_DISTANCE = 3
"""Points farther than this from the box's centre, in units of its scale, are dropped."""
_TIER_WEIGHTS = np.array([8, 4, 2, 1, 0.1])


@dataclass(frozen=True)
class BoundingBox:
    centre: Floats
    scale: float
    """Half the length of the box's diagonal."""

    @classmethod
    def around(cls, xyz: Floats, tiers: Tiers) -> "BoundingBox":
        """The box around the house's points, ignoring outliers."""
        if not len(xyz):
            raise SampleError("it has no points, from COLMAP or from depth")
        if (on_house := tiers < BACKGROUND).sum() >= _MIN_HOUSE_POINTS:
            xyz = xyz[on_house]
        distance = np.linalg.norm(xyz - np.median(xyz, axis=0), axis=1)
        median = np.median(distance)
        inliers = xyz[distance <= median + 4 * np.median(abs(distance - median))]
        low, high = np.percentile(inliers, [2.5, 97.5], axis=0)
        # Round to float32, as they are stored, so that the stored values invert `normalise`.
        centre, scale = (
            np.float32(each) for each in ((low + high) / 2, np.linalg.norm(high - low) / 2)
        )
        if scale < _MIN_SCALE_M:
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
    """Choose `n_pts` rows: the cameras, then the rest shuffled, and repeated if too few."""
    is_camera = candidates.kinds == CAMERA_POINT
    near = np.linalg.norm(candidates.xyz - box.centre, axis=1) <= _MAX_DISTANCE * box.scale
    rows = np.flatnonzero(near & ~is_camera)
    if not len(rows):
        raise SampleError("it has no points near its centre")
    if voxel_size:
        confidence = candidates.confidence[rows]
        rows = rows[one_per_voxel(candidates.xyz[rows], tiers[rows], confidence, voxel_size)]
    cameras = np.flatnonzero(is_camera)[:n_pts]
    colmap, depth = (rows[candidates.kinds[rows] == kind] for kind in (COLMAP_POINT, DEPTH_POINT))
    remaining = n_pts - len(cameras)
    for_depth = min(len(depth), remaining, max(n_pts // 2, remaining - len(colmap)))
    drawn = [_draw(colmap, tiers, remaining - for_depth, rng), _draw(depth, tiers, for_depth, rng)]
    return np.concatenate([cameras, np.resize(rng.permutation(np.concatenate(drawn)), remaining)])


def one_per_voxel(xyz: Floats, tiers: Tiers, confidence: Floats, size: float) -> Rows:
    """Keep one point per voxel: by lowest tier, then highest confidence, then lowest row."""
    cells = np.floor(xyz / size)
    order = np.lexsort(np.vstack([-confidence, tiers, cells.T]))
    cells = cells[order]
    return np.sort(order[np.append(True, (cells[1:] != cells[:-1]).any(axis=1))])


def _draw(rows: Rows, tiers: Tiers, count: int, rng: np.random.Generator) -> Rows:
    """Draw `count` rows without replacement, weighted by tier.

    Each row gets an exponential variate divided by its weight, and the smallest are taken.
    """
    sort_keys = rng.standard_exponential(len(rows)) / _TIER_WEIGHTS[tiers[rows]]
    if count >= len(rows):
        return rows
    # Sorted, because the order that argpartition leaves depends on the CPU.
    return rows[np.sort(np.argpartition(sort_keys, count)[:count])]
