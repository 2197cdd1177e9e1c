"""From monocular depth, whose scale is unknown, to points in metres."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.palettes import BACKGROUND, IS_HOUSE, TIERS
from shardyard_assets.recipes.scenes.pngs import Pixels
from shardyard_assets.recipes.scenes.views import Spots, View
from shardyard_store.formats.hoho.colmap import Floats, Points

_FARTHEST_M = 50
_FEWEST_FOR_FIT = 10
_UNFITTED_CONFIDENCE = 0.25
_POINTS_PER_VIEW = 4096
_FIRST_DRAWS = 8 * _POINTS_PER_VIEW


@dataclass(frozen=True)
class DepthFit:
    factor: float
    confidence: float

    def metres(self, view: View, spots: Spots) -> Floats:
        """The scaled depth at these spots. Where there is none, it is not positive."""
        return np.asarray(spots.read(view.depth) * (self.factor / 1000))


def tracked_rows(view: View, points: Points) -> Pixels:
    """The COLMAP points whose track has this view."""
    return points.track_rows.compress(points.track_images == view.image_id)


def fit_depths(views: Sequence[View], points: Points) -> list[DepthFit]:
    """Each view's factor from its own COLMAP points, or else the median of the others'."""
    fits = [_fit(view, points.xyz[tracked_rows(view, points)]) for view in views]
    factors = [fit.factor for fit in fits if fit] or [1.0]
    borrowed = DepthFit(float(np.median(factors)), _UNFITTED_CONFIDENCE)
    return [fit or borrowed for fit in fits]


def sample_house(view: View, fit: DepthFit, rng: np.random.Generator) -> tuple[Spots, Floats]:
    """Random pixels of the house that have depth, and their points in the world."""
    spots = Spots(np.zeros(0), np.zeros(0))
    if view.depth is not None and view.gestalt is not None and view.ade is not None:
        # Hits among random pixels are as random as all hits, so most need never be looked up.
        for pixels in _growing_subsets(view.depth.size, rng):
            hits = _on_house(view, fit, pixels, view.depth.shape)
            if len(hits) >= _POINTS_PER_VIEW:
                break
        spots = Spots.centres(np.sort(rng.permutation(hits)[:_POINTS_PER_VIEW]), view.depth.shape)
    return spots, view.unproject(spots, fit.metres(view, spots))


def _growing_subsets(size: int, rng: np.random.Generator) -> Iterator[Pixels]:
    """Ever more pixels, drawn at random, and at last all of them."""
    drawn, count = np.zeros(size, bool), _FIRST_DRAWS
    while count < size // 2:
        drawn[rng.integers(size, size=count)] = True
        yield np.flatnonzero(drawn)
        count *= 2
    yield np.arange(size)


def _on_house(view: View, fit: DepthFit, pixels: Pixels, shape: tuple[int, ...]) -> Pixels:
    spots = Spots.centres(pixels, shape)
    [house] = np.nonzero(IS_HOUSE[spots.read(view.ade)])
    spots = spots[house]
    usable = (TIERS[spots.read(view.gestalt)] < BACKGROUND) & _in_range(fit.metres(view, spots))
    hits: Pixels = pixels[house[usable]]
    return hits


def _fit(view: View, tracked: Floats) -> DepthFit | None:
    _, spots, true = view.project(tracked)
    estimated = spots.read(view.depth) / 1000
    usable = IS_HOUSE[spots.read(view.ade)] & _in_range(true) & _in_range(estimated)
    if usable.sum() < _FEWEST_FOR_FIT:
        return None
    true, estimated = true[usable], estimated[usable]
    factor = float(np.median(true / estimated))
    residual = np.median(abs(factor * estimated - true) / true)
    return DepthFit(factor, math.exp(-5 * residual))


def _in_range(metres: Floats) -> npt.NDArray[np.bool_]:
    return (metres > 0) & (metres < _FARTHEST_M)
