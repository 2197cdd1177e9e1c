"""All the points that a scene offers, with the classes that its views vote for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.depth import DepthFit, fit_depths, sample_house, tracked_rows
from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, TIERS
from shardyard_assets.recipes.scenes.pngs import Ids, Pixels
from shardyard_assets.recipes.scenes.views import Spots, View
from shardyard_store.formats.hoho.colmap import Floats, Points
from shardyard_store.formats.hoho.scenes import CAMERA_POINT, COLMAP_POINT, DEPTH_POINT

_DEPTH_TOLERANCE = 0.05
_VIEWS_FOR_FULL_CONFIDENCE = 4

# Classes in the order in which they win ties.
GESTALT_PRIORITY = np.argsort(TIERS[:-1], kind="stable")
ADE_PRIORITY = np.arange(len(ADE_COLOURS))


@dataclass(frozen=True)
class Tally:
    """For each point. With no votes, ids are -1 and shares are 0."""

    winner: Ids
    runner_up: Ids
    share_of_two: Floats
    share_of_all: Floats


@dataclass(frozen=True)
class Candidates:
    """COLMAP's points, then each view's depth points, then the cameras."""

    xyz: Floats
    kinds: npt.NDArray[np.int64]
    confidence: Floats
    rgb: npt.NDArray[np.uint8]
    gestalt_votes: Ids
    ade_votes: Ids
    """Both have a row for each view and a column for each point. -1 abstains."""


def gather_candidates(
    views: Sequence[View], points: Points, rng: np.random.Generator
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
        seen, landed, _ = view.project(points.xyz[tracked])
        agreeing, there = _agreeing(view, fit, from_depth)
        for rows, spots in (
            (tracked[seen], landed),
            (starts[0] + agreeing, there),
            (np.arange(starts[number], starts[number + 1]), sampled[number][0]),
        ):
            gestalt[number, rows] = spots.read(view.gestalt)
            ade[number, rows] = spots.read(view.ade)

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
    """Count each column of votes."""
    counter = np.min_scalar_type(len(votes))  # narrow numbers are summed several times as fast
    winner, runner_up = np.full((2, votes.shape[1]), -1, np.int16)
    first, second, total = np.zeros((3, votes.shape[1]), counter)
    cast = np.bincount(votes.reshape(-1) + 1, minlength=len(priority) + 1)[1:]
    for each in priority[cast[priority] > 0].tolist():
        count = (votes == each).view(np.uint8).sum(axis=0, dtype=counter)
        wins, places = count > first, count > second
        # Products, since `where` pays for a branch at each point.
        runner_up += places * (each - runner_up) + wins * (winner - each)
        winner += wins * (each - winner)
        second, first = np.maximum(second, np.minimum(first, count)), np.maximum(first, count)
        total += count
    return Tally(
        winner, runner_up, first / np.maximum(first + second, 1), first / np.maximum(total, 1)
    )


def _agreeing(view: View, fit: DepthFit, xyz: Floats) -> tuple[Pixels, Spots]:
    """The points that are not hidden from a view, by its own depth."""
    seen, spots, depth = view.project(xyz)
    agrees = abs(fit.metres(view, spots) - depth) <= _DEPTH_TOLERANCE * depth
    return seen[agrees], spots[agrees]
