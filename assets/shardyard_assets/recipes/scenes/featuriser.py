"""The featuriser, which turns one raw scene into its record. It is seeded by the `order_id`.

1. Views. A view's camera is that of the COLMAP image whose name matches its id most closely; the
   challenge's own package takes the first match. An unmatched view uses its own K, R and t, and is
   left out if they are missing or zero. Distortion is ignored.
2. Depth. A view's depth is scaled by its median ratio to COLMAP's, at tracked house points within
   50 m. With under 10 of those, it takes the other views' median, else 1. Each view gives up to
   4,096 pixels that are house in both gestalt and ADE.
3. Votes. The views in a COLMAP point's track vote on its class. For a depth point, those vote whose
   depth agrees within 5%. Colours must match exactly. Ties go to the earlier tier: corner, roof
   line, roof, rest of the house, background.
4. The box spans percentiles 2.5 to 97.5 of the house's points, except those that lie more than four
   median absolute deviations beyond the median distance. Points beyond three scales are dropped. A
   voxel keeps the point of its earliest tier, then of its highest confidence.
5. The draw takes half of the points from cameras and COLMAP, and half from depth, where there are
   enough. The tiers weigh 8, 4, 2, 1 and 0.1. Cameras come first, and the rest is shuffled.
6. Chimneys are connected parts of the wireframe with at most four vertices and a hull under 2 m².

`scene_geom_conf` is min(views / 4, 1) / (1 + pixel error) for a COLMAP point, and 1 for a camera.
For depth it is exp(-5 * the fit's median relative residual), or 0.25 if there was no fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardyard_assets.recipes.scenes.candidates import (
    ADE_PRIORITY,
    GESTALT_PRIORITY,
    gather_candidates,
    tally,
)
from shardyard_assets.recipes.scenes.colmap_zip import read_colmap_zip
from shardyard_assets.recipes.scenes.palettes import TIERS
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.recipes.scenes.selection import BoundingBox, choose_points
from shardyard_assets.recipes.scenes.views import CameraView, read_views
from shardyard_assets.recipes.scenes.wireframe import check_wireframe, without_chimneys
from shardyard_assets.recipes.tar_inputs import seeded_generator
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import MODEL_FILES, Points, read_colmap
from shardyard_store.formats.hoho.names import CHIMNEYS_REMOVED
from shardyard_store.formats.hoho.scenes import CAMERA_POINT, stored_scene

_EMPTY_MODEL = {f"{stem}.txt": b"" for stem in MODEL_FILES}


@dataclass(frozen=True)
class Featurised:
    record: dict[str, Any]
    """The record, in its stored types."""
    skipped_views: int
    """The number of views that were skipped because they have no camera."""
    unmatched: str
    """If the scene has views and COLMAP images but none match, an example of each; else ''."""


def featurise(scene: Mapping[str, Any], params: ScenesParams) -> Featurised:
    """Featurise a result of `decode_wds_sample`. Raises SampleError if it must be rejected."""
    zipped = scene["colmap"]
    model = read_colmap(_EMPTY_MODEL) if zipped is None else read_colmap_zip(zipped)
    views = read_views(scene, model, use_depth=params.use_depth)
    record = make_record(scene, views, model.points, params)
    ids, unmatched = scene["image_ids"], ""
    if ids and model.images and all(view.image_id is None for view in views):
        image = min(each.name for each in model.images.values())
        unmatched = f"the view '{min(ids)}' and the image '{image}'"
    return Featurised(record, len(ids) - len(views), unmatched)


def make_record(
    scene: Mapping[str, Any], views: Sequence[CameraView], points: Points, params: ScenesParams
) -> dict[str, Any]:
    """Build the record from a scene whose images and COLMAP model are already decoded."""
    check_wireframe(scene["wf_vertices"], scene["wf_edges"])
    rng = seeded_generator(scene["order_id"])
    candidates = gather_candidates(views, points, rng)
    gestalt = tally(candidates.gestalt_votes, GESTALT_PRIORITY)
    tiers = TIERS[gestalt.winner]
    on_surfaces = candidates.kinds != CAMERA_POINT
    box = BoundingBox.around(candidates.xyz[on_surfaces], tiers[on_surfaces])
    rows = choose_points(candidates, tiers, box, params.n_pts, params.voxel_size_m, rng)
    record = {
        "order_id": scene["order_id"],
        "scene_xyz": box.normalise(candidates.xyz[rows]),
        "scene_type_ids": candidates.kinds[rows],
        "scene_gestalt_ids": gestalt.winner[rows],
        "scene_gestalt_id2": gestalt.runner_up[rows],
        "scene_gestalt_w1": gestalt.share_of_two[rows],
        "scene_ade_ids": tally(candidates.ade_votes[:, rows], ADE_PRIORITY).winner,
        "scene_sem_conf": gestalt.share_of_all[rows],
        "scene_geom_conf": candidates.confidence[rows],
        "scene_rgb": candidates.rgb[rows],
        "bbox_center": box.centre,
        "bbox_scale": box.scale,
        "bbox_R": np.eye(3),
    }
    try:
        return stored_scene(record | _targets(scene, box, params))
    except ValueError as error:  # coordinates beyond float32
        raise SampleError(str(error)) from error


def _targets(scene: Mapping[str, Any], box: BoundingBox, params: ScenesParams) -> dict[str, Any]:
    """The ground-truth fields: the raw wireframe, and its normalised and padded vertices."""
    vertices, edges = scene["wf_vertices"], scene["wf_edges"]
    targets = {
        "wf_vertices_raw": vertices,
        "wf_edges_raw": edges,
        "wf_classifications": scene["wf_classifications"],
    }
    if params.cache_version == CHIMNEYS_REMOVED:
        kept = without_chimneys(vertices, edges, params.footprint_plane)
        targets |= {"wf_vertex_kept_mask": kept, "wf_edge_kept_mask": kept[edges].all(axis=1)}
        vertices = vertices[kept]
    first = vertices[: params.k_verts]
    padded = np.zeros((params.k_verts, 4))
    padded[: len(first)] = np.column_stack([box.normalise(first), np.ones(len(first))])
    return targets | {"verts_gt": padded, "n_gt_verts": len(vertices)}
