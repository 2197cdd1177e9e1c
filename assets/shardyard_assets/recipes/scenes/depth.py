"""Scaling monocular depth to metres, and sampling 3D points from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.palettes import BACKGROUND, IS_HOUSE, TIERS
from shardyard_assets.recipes.scenes.pngs import PixelIndices
from shardyard_assets.recipes.scenes.views import CameraView, ViewPoints
from shardyard_store.formats.hoho.colmap import Floats, Points

_MAX_DEPTH_M = 50
_MIN_FIT_POINTS = 10
_UNFITTED_CONFIDENCE = 0.25
_POINTS_PER_VIEW = 4096
_FIRST_DRAWS = 8 * _POINTS_PER_VIEW


@dataclass(frozen=True)
class DepthFit:
    """The factor that scales a view's depth image to COLMAP's depths, and a confidence in it."""

    factor: float
    confidence: float

    def metres(self, view: CameraView, positions: ViewPoints) -> Floats:
        """The scaled depth at these positions; zero or negative where the view has no depth."""
        return np.asarray(positions.read(view.depth) * (self.factor / 1000))


def tracked_rows(view: CameraView, points: Points) -> PixelIndices:
    """The rows of the COLMAP points whose track includes this view."""
    return points.track_rows.compress(points.track_images == view.image_id)


def fit_depths(views: Sequence[CameraView], points: Points) -> list[DepthFit]:
    """Fit each view to its COLMAP points. One with too few gets the median factor of the rest."""
    fits = [_fit(view, points.xyz[tracked_rows(view, points)]) for view in views]
    factors = [fit.factor for fit in fits if fit] or [1.0]
    fallback = DepthFit(float(np.median(factors)), _UNFITTED_CONFIDENCE)
    return [fit or fallback for fit in fits]


def sample_house(
    view: CameraView, fit: DepthFit, rng: np.random.Generator
) -> tuple[ViewPoints, Floats]:
    """Draw random house pixels that have depth. Returns their positions and world coordinates."""
    positions = ViewPoints(np.zeros(0), np.zeros(0))
    if view.depth is not None and view.gestalt is not None and view.ade is not None:
        # House pixels found in a random subset are a uniform sample of all house pixels, so most
        # pixels never need to be looked up.
        for pixels in _growing_subsets(view.depth.size, rng):
            hits = _on_house(view, fit, pixels, view.depth.shape)
            if len(hits) >= _POINTS_PER_VIEW:
                break
        positions = ViewPoints.centres(
            np.sort(rng.permutation(hits)[:_POINTS_PER_VIEW]), view.depth.shape
        )
    return positions, view.unproject(positions, fit.metres(view, positions))


def _growing_subsets(size: int, rng: np.random.Generator) -> Iterator[PixelIndices]:
    """Yield growing random subsets of the pixels, and finally all of them."""
    drawn, count = np.zeros(size, bool), _FIRST_DRAWS
    while count < size // 2:
        drawn[rng.integers(size, size=count)] = True
        yield np.flatnonzero(drawn)
        count *= 2
    yield np.arange(size)


def _on_house(
    view: CameraView, fit: DepthFit, pixels: PixelIndices, shape: tuple[int, ...]
) -> PixelIndices:
    """The `pixels` that both segmentations call house, and whose depth is in range."""
    positions = ViewPoints.centres(pixels, shape)
    [house] = np.nonzero(IS_HOUSE[positions.read(view.ade)])
    positions = positions[house]
    usable = (TIERS[positions.read(view.gestalt)] < BACKGROUND) & _in_range(
        fit.metres(view, positions)
    )
    hits: PixelIndices = pixels[house[usable]]
    return hits


def _fit(view: CameraView, tracked: Floats) -> DepthFit | None:
    _, positions, actual = view.project(tracked)
    estimated = positions.read(view.depth) / 1000
    usable = IS_HOUSE[positions.read(view.ade)] & _in_range(actual) & _in_range(estimated)
    if usable.sum() < _MIN_FIT_POINTS:
        return None
    actual, estimated = actual[usable], estimated[usable]
    factor = float(np.median(actual / estimated))
    residual = np.median(abs(factor * estimated - actual) / actual)
    return DepthFit(factor, math.exp(-5 * residual))


def _in_range(metres: Floats) -> npt.NDArray[np.bool_]:
    return (metres > 0) & (metres < _MAX_DEPTH_M)
