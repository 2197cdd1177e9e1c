"""Collecting a scene's candidate points, and counting its views' votes on their classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.depth import DepthFit, fit_depths, sample_house, tracked_rows
from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, TIERS
from shardyard_assets.recipes.scenes.pngs import Ids, PixelIndices
from shardyard_assets.recipes.scenes.views import CameraView, ViewPoints
from shardyard_store.formats.hoho.colmap import Floats, Points
from shardyard_store.formats.hoho.scenes import CAMERA_POINT, COLMAP_POINT, DEPTH_POINT

_DEPTH_TOLERANCE = 0.05
_VIEWS_FOR_FULL_CONFIDENCE = 4

# Classes in the order in which they win ties.
GESTALT_PRIORITY = np.argsort(TIERS[:-1], kind="stable")
ADE_PRIORITY = np.arange(len(ADE_COLOURS))


@dataclass(frozen=True)
class Tally:
    """The result of the vote on each point. With no votes, ids are -1 and shares are 0."""

    winner: Ids
    runner_up: Ids
    share_of_two: Floats
    """The winner's share of the votes for the winner and the runner-up."""
    share_of_all: Floats
    """The winner's share of all votes."""


@dataclass(frozen=True)
class Candidates:
    """The points to choose from: COLMAP's, then each view's depth points, then the cameras."""

    xyz: Floats
    kinds: npt.NDArray[np.int64]
    confidence: Floats
    rgb: npt.NDArray[np.uint8]
    gestalt_votes: Ids
    ade_votes: Ids
    """Both arrays of votes have a row for each view and a column for each point. -1 is no vote."""


def gather_candidates(
    views: Sequence[CameraView], points: Points, rng: np.random.Generator
) -> Candidates:
    fits = fit_depths(views, points)
    sampled = [sample_house(view, fit, rng) for view, fit in zip(views, fits, strict=True)]
    counts = [len(xyz) for _, xyz in sampled]
    starts = np.cumsum([len(points.xyz), *counts])
    xyz = np.concatenate([points.xyz, *(xyz for _, xyz in sampled), *([v.centre] for v in views)])
    from_depth = np.asfortranarray(xyz[starts[0] : starts[-1]])

    gestalt, ade = np.full((2, len(views), len(xyz)), -1, np.int16)
    for number, (view, fit) in enumerate(zip(views, fits, strict=True)):
        tracked = tracked_rows(view, points)
        seen, tracked_at, _ = view.project(points.xyz[tracked])
        visible, visible_at = _unoccluded(view, fit, from_depth)
        for rows, positions in (
            (tracked[seen], tracked_at),
            (starts[0] + visible, visible_at),
            (np.arange(starts[number], starts[number + 1]), sampled[number][0]),
        ):
            gestalt[number, rows] = positions.read(view.gestalt)
            ade[number, rows] = positions.read(view.ade)

    seen_by = np.bincount(points.track_rows, minlength=len(points.xyz))
    support = np.minimum(seen_by / _VIEWS_FOR_FULL_CONFIDENCE, 1)
    confidence = [
        support / (1 + np.maximum(points.errors, 0)),
        np.repeat([fit.confidence for fit in fits], counts),
        np.ones(len(views)),
    ]
    kinds = np.repeat([COLMAP_POINT, DEPTH_POINT, CAMERA_POINT], [*map(len, confidence)])
    rgb = np.zeros((len(xyz), 3), np.uint8)
    rgb[: len(points.rgb)] = points.rgb
    return Candidates(xyz, kinds, np.concatenate(confidence), rgb, gestalt, ade)


def tally(votes: Ids, priority: npt.NDArray[np.intp]) -> Tally:
    """Count the votes on each point. A tie goes to the class that comes first in `priority`."""
    count_type = np.min_scalar_type(len(votes))  # a narrow integer type sums several times as fast
    winner, runner_up = np.full((2, votes.shape[1]), -1, np.int16)
    first, second, total = np.zeros((3, votes.shape[1]), count_type)
    totals = np.bincount(votes.reshape(-1) + 1, minlength=len(priority) + 1)[1:]
    for each in priority[totals[priority] > 0].tolist():
        count = (votes == each).view(np.uint8).sum(axis=0, dtype=count_type)
        wins, beats_second = count > first, count > second
        # Arithmetic is faster than `np.where`, which branches on every point.
        runner_up += beats_second * (each - runner_up) + wins * (winner - each)
        winner += wins * (each - winner)
        second, first = np.maximum(second, np.minimum(first, count)), np.maximum(first, count)
        total += count
    return Tally(
        winner, runner_up, first / np.maximum(first + second, 1), first / np.maximum(total, 1)
    )


def _unoccluded(view: CameraView, fit: DepthFit, xyz: Floats) -> tuple[PixelIndices, ViewPoints]:
    """The points that a view sees unoccluded, judged by its depth image, and their positions."""
    seen, positions, depth = view.project(xyz)
    agrees = abs(fit.metres(view, positions) - depth) <= _DEPTH_TOLERANCE * depth
    return seen[agrees], positions[agrees]
