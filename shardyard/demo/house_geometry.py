"""A synthetic house whose geometry is known exactly: four walls, a gable roof and a chimney.

Lengths are in metres and Y is up. A house's local frame has the ridge along X, and the middle of
the floor at its origin.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from shardyard_assets.recipes.scenes.palettes import GESTALT
from shardyard_store.formats.hoho.colmap import Floats

GESTALT_IDS = {each.name: number for number, each in enumerate(GESTALT)}

_LINE_WIDTH, _CORNER_RADIUS = 0.15, 0.35
_CHIMNEY_HALF_WIDTH = 0.4
_EDGE_CLASSES = {"eave": 2, "flashing": 3, "rake": 5, "ridge": 6}
_VERTEX_NAMES = ["apex"] * 2 + ["eave_end_point"] * 4 + ["flashing_end_point"] * 4
_EDGES = [
    (0, 1, "ridge"),
    *[(2, 3, "eave"), (4, 5, "eave")],
    *[(0, 2, "rake"), (0, 4, "rake"), (1, 3, "rake"), (1, 5, "rake")],
    *[(6, 7, "flashing"), (7, 9, "flashing"), (9, 8, "flashing"), (8, 6, "flashing")],
]


class Solid(NamedTuple):
    """A convex solid: the points p with normals · p <= offsets. The normals have unit length."""

    normals: Floats
    offsets: Floats

    @classmethod
    def box(cls, low: Floats, high: Floats) -> Self:
        return cls(np.concatenate([np.eye(3), -np.eye(3)]), np.concatenate([high, -low]))

    def signed_distance(self, points: Floats) -> Floats:
        """Each point's largest signed distance to a face's plane, which is negative inside."""
        beyond: Floats = (self.normals @ points.T - self.offsets[:, None]).max(axis=0)
        return beyond

    def hit(self, eye: Floats, rays: Floats) -> Floats:
        """For each ray, the t at which `eye + t * ray` enters the solid, or infinity for a miss."""
        towards = self.normals @ rays.T
        with np.errstate(all="ignore"):
            crossing = (self.offsets - self.normals @ eye)[:, None] / towards
        enters = np.where(towards < 0, crossing, 0).max(axis=0)
        leaves = np.where(towards >= 0, crossing, np.inf).min(axis=0)
        return np.where((enters > 0) & (enters <= leaves), enters, np.inf)


@dataclass(frozen=True)
class House:
    half_length: float
    half_width: float
    eave_height: float
    ridge_height: float
    heading: float
    position: Floats

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        length, width, eave, rise = rng.uniform([4.5, 3, 2.6, 1.5], [7, 4.5, 5, 3]).tolist()
        return cls(length, width, eave, eave + rise, rng.uniform(0, np.pi), rng.uniform(-5, 5, 3))

    @property
    def vertices(self) -> Floats:
        """Two apexes, four eave ends, and the four corners of the chimney's flashing."""
        return self.to_world(self._local_vertices)

    @property
    def edges(self) -> npt.NDArray[np.int64]:
        return np.array([edge[:2] for edge in _EDGES], np.int64)

    @property
    def edge_classes(self) -> npt.NDArray[np.int64]:
        return np.array([_EDGE_CLASSES[edge[2]] for edge in _EDGES], np.int64)

    def to_world(self, points: Floats) -> Floats:
        return np.asarray(points @ self._axes + self.position)

    def height(self, points: Floats) -> Floats:
        """The height of each point above the ground."""
        return np.asarray(points[..., 1] - self.position[1])

    def distance(self, points: Floats) -> Floats:
        """The distance of each point from the house's surface. It is accurate only near it."""
        local = self._to_local(points)
        return np.abs(
            np.minimum(self._body.signed_distance(local), self._chimney.signed_distance(local))
        )

    def hit(self, eye: Floats, rays: Floats) -> Floats:
        eye, rays = self._to_local(eye), rays @ self._axes.T
        return np.minimum(self._body.hit(eye, rays), self._chimney.hit(eye, rays))

    def gestalt(self, points: Floats) -> npt.NDArray[np.int64]:
        """The gestalt class id at each of these points of the house's surface."""
        local = self._to_local(points)
        on_roof = (self._body.normals[-2:] @ local.T).max(axis=0) > self._body.offsets[-1] - 0.01
        ids = np.where(on_roof, GESTALT_IDS["roof"], GESTALT_IDS["horizontal_siding"])
        ids[self._body.signed_distance(local) > 0.01] = GESTALT_IDS["brick"]
        corners = self._local_vertices
        for first, second, name in _EDGES:
            along, offset = corners[second] - corners[first], local - corners[first]
            foot = np.clip(offset @ along / (along @ along), 0, 1)[:, None] * along
            ids[_within(offset - foot, _LINE_WIDTH)] = GESTALT_IDS[name]
        for corner, name in zip(corners, _VERTEX_NAMES, strict=True):
            ids[_within(local - corner, _CORNER_RADIUS)] = GESTALT_IDS[name]
        return ids

    def _to_local(self, points: Floats) -> Floats:
        return (points - self.position) @ self._axes.T

    @cached_property
    def _axes(self) -> Floats:
        cos, sin = np.cos(self.heading), np.sin(self.heading)
        return np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])

    @cached_property
    def _slope(self) -> float:
        return (self.ridge_height - self.eave_height) / self.half_width

    @cached_property
    def _local_vertices(self) -> Floats:
        ends, sides = (-self.half_length, self.half_length), (-self.half_width, self.half_width)
        around = (-_CHIMNEY_HALF_WIDTH, _CHIMNEY_HALF_WIDTH)
        plan = [(x, z) for z in (0, *sides) for x in ends]
        plan += [(ends[1] / 2 + x, sides[1] / 2 + z) for z in around for x in around]
        return np.array([(x, self.ridge_height - self._slope * abs(z), z) for x, z in plan])

    @cached_property
    def _body(self) -> Solid:
        high = np.array([self.half_length, self.ridge_height, self.half_width])
        walls, norm = Solid.box(high * [-1, 0, -1], high), np.hypot(1, self._slope)
        roof = np.array([[0, 1, self._slope], [0, 1, -self._slope]]) / norm
        offsets = np.append(walls.offsets, [self.ridge_height / norm] * 2)
        return Solid(np.concatenate([walls.normals, roof]), offsets)

    @cached_property
    def _chimney(self) -> Solid:
        low, high = self._local_vertices[6].copy(), self._local_vertices[9].copy()
        low[1], high[1] = self.eave_height, self.ridge_height + 0.3
        return Solid.box(low, high)


def _within(offsets: Floats, radius: float) -> npt.NDArray[np.bool_]:
    near: npt.NDArray[np.bool_] = np.einsum("ij,ij->i", offsets, offsets) < radius**2
    return near
