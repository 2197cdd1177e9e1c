"""Synthetic scenes in HoHo's layout: a house and a tree, rendered by casting rays.

As in the real data, depth has an unknown factor for each view, the tree hides the house in depth
and in ADE but not in gestalt, and some views have their pose only in the COLMAP model.
"""

import io
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from shardyard.demo.house_geometry import GESTALT_IDS, House, Solid
from shardyard_assets.recipes.scenes.palettes import ADE_COLOURS, GESTALT_COLOURS
from shardyard_store.formats.hoho.colmap import Floats
from shardyard_store.formats.hoho.scenes import scene_key
from shardyard_store.formats.tar.writer import TarWriter

_BUILDING, _SKY, _TREE, _GRASS = 1, 2, 4, 9
_MAX_DEPTH_M = 60


@dataclass(frozen=True)
class Camera:
    name: str
    size: tuple[int, int]
    focal: float
    eye: Floats
    rotation: Floats
    depth_factor: float
    """The ratio of true depth to the depth stored in this view's PNG."""

    @property
    def matrix(self) -> Floats:
        width, height = self.size
        return np.array([[self.focal, 0, width / 2], [0, self.focal, height / 2], [0, 0, 1]])

    @property
    def translation(self) -> Floats:
        return -self.rotation @ self.eye

    def rays(self, pixels: Floats) -> Floats:
        """The rays through `pixels`, scaled so that `eye + t * ray` is at depth t."""
        offsets = (pixels - np.divide(self.size, 2)) / self.focal
        return np.asarray(np.column_stack([offsets, np.ones(len(offsets))]) @ self.rotation)

    def pixels(self, points: Floats) -> Floats:
        """Project points to pixels. Points behind the camera give NaN."""
        seen = (points - self.eye) @ self.rotation.T @ self.matrix.T
        return seen[:, :2] / np.where(seen[:, 2:] > 0, seen[:, 2:], np.nan)


@dataclass(frozen=True)
class Site:
    house: House
    tree: Solid

    def cast(self, eye: Floats, rays: Floats) -> tuple[Floats, npt.NDArray[np.int64]]:
        """For each ray, the t at which `eye + t * ray` first hits, and the ADE class hit there."""
        with np.errstate(divide="ignore"):
            ground = np.where(rays[:, 1] < 0, -self.house.height(eye) / rays[:, 1], np.inf)
        sky = np.full(len(rays), _MAX_DEPTH_M)
        depths = np.stack([self.house.hit(eye, rays), self.tree.hit(eye, rays), ground, sky])
        return depths.min(axis=0), np.array([_BUILDING, _TREE, _GRASS, _SKY])[depths.argmin(axis=0)]


@dataclass(frozen=True)
class SyntheticScene:
    order_id: str
    house: House
    cameras: list[Camera]
    members: dict[str, bytes]
    """The scene's tar members, by suffix."""


def make_scene(
    seed: int, *, views: int = 6, size: tuple[int, int] = (128, 96), points: int = 1500
) -> SyntheticScene:
    rng = np.random.default_rng(seed)
    order_id, house = f"{rng.integers(16**11):011x}", House.random(rng)
    trunk = house.to_world(np.array([house.half_length + 2.5, 0, 1]))
    site = Site(house, Solid.box(trunk - (0.6, 0, 0.6), trunk + np.array([0.6, 4, 0.6])))
    cameras = [_camera(number, views, house, size, rng) for number in range(views)]
    members = {
        "wf_vertices.npy": _npy(house.vertices.astype(np.float32)),
        "wf_edges.npy": _npy(house.edges),
        "wf_classifications.npy": _npy(house.edge_classes),
        "colmap.zip": _colmap_zip(site, cameras, points, rng),
    }
    for number, camera in enumerate(cameras):
        members |= {
            f"{kind}_{camera.name}.png": _png(i) for kind, i in _render(site, camera).items()
        }
        pose_only = number % 3 == 2
        members[f"pose_only_in_colmap_{camera.name}.npy"] = _npy(np.array(pose_only))
        for name, value in {
            "K": camera.matrix,
            "R": camera.rotation,
            "t": camera.translation,
        }.items():
            stored = np.zeros_like(value) if pose_only else value
            members[f"{name}_{camera.name}.npy"] = _npy(stored.astype(np.float32))
    return SyntheticScene(order_id, house, cameras, members)


def write_tar(path: Path, scenes: Iterable[SyntheticScene]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    with open(draft, "wb") as file:
        tar = TarWriter(file)
        for scene in scenes:
            tar.add(scene_key(scene.order_id), scene.members)
        tar.finish()
    draft.replace(path)


def write_houses(folder: Path) -> None:
    """Write the demo's twelve houses, four to a tar. Existing tars are kept."""
    tars = ("train/dataset-0000.tar", "train/dataset-0001.tar", "validation/dataset-0000.tar")
    for number, name in enumerate(tars):
        if not (folder / name).exists():
            write_tar(folder / name, map(make_scene, range(4 * number, 4 * number + 4)))


def _camera(
    number: int, views: int, house: House, size: tuple[int, int], rng: np.random.Generator
) -> Camera:
    angle = 2 * np.pi * (number + rng.uniform(0.2, 0.8)) / views
    radius, height, zoom, factor = rng.uniform([14, 2, 0.8, 1.1], [18, 10, 0.85, 1.3]).tolist()
    eye = house.to_world(np.array([radius * np.cos(angle), height, radius * np.sin(angle)]))
    forward = house.to_world(np.array([0, house.eave_height * 0.8, 0])) - eye
    right = np.cross(forward, [0, 1, 0])
    axes = np.stack([right, np.cross(forward, right), forward])
    rotation = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return Camera(f"{rng.integers(16**8):08x}", size, zoom * size[0], eye, rotation, factor)


def _render(site: Site, camera: Camera) -> dict[str, npt.NDArray[Any]]:
    width, height = camera.size
    rays = camera.rays(np.indices((height, width), np.float64)[::-1].reshape(2, -1).T + 0.5)
    depth, ade = site.cast(camera.eye, rays)
    millimetres = np.where(ade == _SKY, 0, np.rint(depth * 1000 / camera.depth_factor))
    to_house = site.house.hit(camera.eye, rays)
    hits = np.isfinite(to_house)
    gestalt = np.full(len(rays), GESTALT_IDS["unclassified"])
    gestalt[hits] = site.house.gestalt(camera.eye + rays[hits] * to_house[hits, None])
    return {
        "depth": millimetres.astype(np.uint16).reshape(height, width),
        "ade": _colourise(ade, ADE_COLOURS).reshape(height, width, 3),
        "gestalt": _colourise(gestalt, GESTALT_COLOURS).reshape(height, width, 3),
    }


def _colourise(ids: npt.NDArray[np.int64], palette: Iterable[int]) -> npt.NDArray[np.uint8]:
    colours: npt.NDArray[np.uint8] = np.array([[*each.to_bytes(3)] for each in palette], np.uint8)
    return colours[ids]


def _colmap_zip(site: Site, cameras: list[Camera], count: int, rng: np.random.Generator) -> bytes:
    """A COLMAP text model of `count` visible points, each tracked by all cameras that see it."""
    found = []
    for camera in cameras:
        rays = camera.rays(rng.uniform(0, camera.size, (4 * count // len(cameras) + 16, 2)))
        depth, ade = site.cast(camera.eye, rays)
        kept = (ade != _SKY) & ((ade != _GRASS) | (rng.random(len(ade)) < 0.4))
        found.append((camera.eye + rays * depth[:, None])[kept])
    xyz = rng.permutation(np.concatenate(found))[:count]
    colours, errors = rng.integers(1, 256, xyz.shape).tolist(), rng.uniform(0, 2, len(xyz)).tolist()
    points = [[2 * n + 1, *at, *colours[n], errors[n]] for n, at in enumerate(xyz.tolist())]
    lines: dict[str, list[list[Any]]] = {"cameras": [], "images": [], "points3D": points}
    for number, camera in enumerate(cameras):
        image_id, (width, height) = 3 * number + 2, camera.size
        pixels = camera.pixels(xyz)
        hidden = site.cast(camera.eye, xyz - camera.eye)[0] < 1 - 1e-6
        rows = np.flatnonzero(((pixels >= 0) & (pixels < camera.size)).all(axis=1) & ~hidden)
        observations = []
        for index, row in enumerate(rows.tolist()):
            points[row] += [image_id, index]
            observations += [*pixels[row].tolist(), points[row][0]]
        lens = [camera.focal, width / 2, height / 2]
        pose = [*_quaternion(camera.rotation), *camera.translation.tolist()]
        lines["cameras"].append([number + 1, "SIMPLE_PINHOLE", width, height, *lens])
        lines["images"] += [[image_id, *pose, number + 1, f"{camera.name}.jpg"], observations]
    return _zipped({f"{name}.txt": _text(rows) for name, rows in lines.items()})


def _quaternion(rotation: Floats) -> list[float]:
    """Convert a rotation to (w, x, y, z). The eigenvector method is stable at any angle."""
    spin, trace = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]], np.trace(rotation)
    inner = rotation + rotation.T - trace * np.eye(3)
    matrix = np.block([[np.array([[trace]]), spin[None]], [spin[:, None], inner]])
    quaternion: list[float] = np.linalg.eigh(matrix)[1][:, -1].tolist()
    return quaternion


def _text(rows: Iterable[list[Any]]) -> str:
    return "# synthetic\n" + "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _zipped(files: Mapping[str, str]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)  # fixed date
    return file.getvalue()


def _npy(array: npt.NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _png(image: npt.NDArray[Any]) -> bytes:
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
