"""The featuriser against synthetic houses, whose geometry, classes and depth factors are known."""

import hashlib
import io
import zipfile
from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image
from scipy.spatial import ConvexHull, QhullError

from shardyard.demo.houses import make_scene
from shardyard_assets.recipes.scenes import palettes
from shardyard_assets.recipes.scenes.candidates import GESTALT_PRIORITY, Candidates, tally
from shardyard_assets.recipes.scenes.colmap_zip import read_colmap_zip
from shardyard_assets.recipes.scenes.depth import fit_depths
from shardyard_assets.recipes.scenes.featuriser import featurise
from shardyard_assets.recipes.scenes.params import ScenesParams
from shardyard_assets.recipes.scenes.pngs import read_classes
from shardyard_assets.recipes.scenes.selection import BoundingBox, choose_points, one_per_voxel
from shardyard_assets.recipes.scenes.views import read_views
from shardyard_assets.recipes.scenes.wireframe import without_chimneys
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.samples import decode_wds_sample
from tests.scenes import (
    assert_same_record,
    edited_model,
    in_world,
    raw,
    renamed_images,
    small_scene,
)

COLMAP, DEPTH, CAMERA = 0, 1, 2
BUILDING, TREE, GRASS = 1, 4, 9


@cache
def house(seed=0):
    return make_scene(seed, views=6, size=(256, 192), points=4000)


def record_of(sample, **params):
    return featurise(decode_wds_sample(sample), ScenesParams(**params)).record


def of_kind(record, kind):
    rows = record["scene_type_ids"] == kind
    points = {name: values[rows] for name, values in record.items() if name[:6] == "scene_"}
    return in_world(points["scene_xyz"], record), points


def fits_of(scene, **changes):
    decoded = decode_wds_sample(raw(scene, **changes))
    model = read_colmap_zip(decoded["colmap"])
    fits = fit_depths(read_views(decoded, model, use_depth=True), model.points)
    return dict(zip(decoded["image_ids"], fits, strict=True))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def png(image):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("seed", [0, 1])
def test_points_fall_on_the_true_surfaces(seed):
    scene = house(seed)
    record = record_of(raw(scene))
    depth, _ = of_kind(record, DEPTH)
    assert len(depth) >= 4096
    assert scene.house.distance(depth).max() < 0.01
    sparse, labels = of_kind(record, COLMAP)
    on_house, ade = scene.house.distance(sparse) < 1e-4, labels["scene_ade_ids"]
    assert np.mean(on_house == (ade == BUILDING)) > 0.97
    assert np.mean(abs(scene.house.height(sparse[ade == GRASS])) < 1e-4) > 0.97
    assert TREE in ade
    eyes = [camera.eye for camera in sorted(scene.cameras, key=lambda camera: camera.name)]
    np.testing.assert_allclose(in_world(record["scene_xyz"][:6], record), eyes, atol=1e-4)
    np.testing.assert_allclose(
        in_world(record["verts_gt"][:10], record), scene.house.vertices, atol=1e-4
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_votes_equal_the_painted_classes(seed):
    """A pixel is 8 cm wide there, so only points near a border between classes may differ."""
    scene = house(seed)
    record = record_of(raw(scene))
    xyz = in_world(record["scene_xyz"], record)
    on_house = (scene.house.distance(xyz) < 0.01) & (record["scene_type_ids"] != CAMERA)
    painted, voted = scene.house.gestalt(xyz[on_house]), record["scene_gestalt_ids"][on_house]
    assert np.mean(painted == voted) > 0.93
    assert len(set(voted) & set(painted)) >= 9
    unanimous = record["scene_sem_conf"][on_house] == 1
    assert np.mean((painted == voted)[unanimous]) > 0.99
    assert np.mean(of_kind(record, DEPTH)[1]["scene_ade_ids"] == BUILDING) > 0.99


@pytest.mark.parametrize("seed", [0, 1])
def test_the_fitted_depth_factor_is_the_planted_one(seed):
    fits = fits_of(house(seed))
    for camera in house(seed).cameras:
        assert fits[camera.name].factor == pytest.approx(camera.depth_factor, rel=0.001)
        assert fits[camera.name].confidence > 0.95


def test_depth_confidence_falls_with_the_residual():
    """Uniform noise of up to 20% has a median residual of 10%."""
    camera = house().cameras[0]
    depth = np.array(opened(house().members[name := f"depth_{camera.name}.png"]))
    noisy = depth * np.random.default_rng(0).uniform(0.8, 1.2, depth.shape)
    fit = fits_of(house(), **{name: png(noisy.astype(np.uint16))})[camera.name]
    assert fit.confidence == pytest.approx(np.exp(-5 * 0.1), abs=0.03)


def test_an_unfitted_view_borrows_the_median_factor():
    first, *others = house().cameras
    fit = fits_of(house(), **{f"ade_{first.name}.png": None})[first.name]
    median = np.median([camera.depth_factor for camera in others])
    assert (fit.factor, fit.confidence) == (pytest.approx(median, rel=0.001), 0.25)
    none = fits_of(house(), **edited_model(house(), points3D=lambda text: ""))
    assert {fit.factor for fit in none.values()} == {1}


def test_a_view_votes_on_a_depth_point_only_if_it_sees_it():
    """Each view is painted with a class of its own. Two of them stand on opposite sides."""
    scene = house()
    changes = {f"gestalt_{camera.name}.png": None for camera in scene.cameras}
    for camera, name in ((scene.cameras[0], (171, 252, 7)), (scene.cameras[3], (32, 47, 246))):
        changes[f"gestalt_{camera.name}.png"] = png(Image.new("RGB", camera.size, name))
    xyz, labels = of_kind(record_of(raw(scene, **changes)), DEPTH)
    by_brick = labels["scene_gestalt_ids"] == 22
    eye = scene.cameras[0].eye
    assert np.mean(scene.house.hit(eye, xyz[by_brick] - eye) > 0.94) > 0.99
    by_both = labels["scene_gestalt_id2"] == 23
    assert 0 < by_both.mean() < 0.3
    assert set(labels["scene_gestalt_w1"][by_both]) == {0.5}


def test_colmap_points_keep_their_colours_and_get_their_confidence():
    text = zipfile.ZipFile(io.BytesIO(small_scene(0).members["colmap.zip"])).read("points3D.txt")
    rows = [[*map(float, line.split())] for line in text.splitlines()[1:]]
    xyz, labels = of_kind(record_of(raw(small_scene(0)), n_pts=200), COLMAP)
    for point, rgb, found in zip(xyz, labels["scene_rgb"], labels["scene_geom_conf"], strict=True):
        [row] = [row for row in rows if np.allclose(row[1:4], point, atol=1e-4)]
        assert rgb.tolist() == row[4:7]
        assert found == pytest.approx(min(len(row[8::2]) / 4, 1) / (1 + row[7]))


def test_images_of_other_sizes_than_the_camera():
    scene, changes = house(), {}
    for name, data in scene.members.items():
        if name.endswith(".png"):
            size = {"d": (768, 192), "g": (512, 384), "a": (256, 576)}[name[0]]
            changes[name] = png(opened(data).resize(size, Image.Resampling.NEAREST))
    xyz, _ = of_kind(record_of(raw(scene, **changes)), DEPTH)
    assert scene.house.distance(xyz).max() < 0.05


@pytest.mark.parametrize(
    "spelling",
    [
        *("{id}", "image_{id}_order_{order}.jpg", "{ID}.JPG"),
        *("{id}.png", "images/{id}.jpeg", "{order}/rgb_{ID}_small.png", "view{id}x.jpg"),
    ],
)
def test_views_with_no_k_file_are_found_in_the_model_by_any_name(spelling):
    scene = small_scene(0)
    changes = dict.fromkeys(name for name in scene.members if name[:2] in ("K_", "R_", "t_"))
    sample = raw(scene, **changes, **renamed_images(scene, spelling))
    assert_same_record(record_of(sample), record_of(raw(scene)))


def test_without_a_model_k_r_and_t_serve_and_pose_only_views_are_skipped():
    scene, changes = small_scene(0), {"colmap.zip": None}
    for camera in scene.cameras:
        depth = np.array(opened(scene.members[name := f"depth_{camera.name}.png"]))
        changes[name] = png(np.rint(depth * camera.depth_factor).astype(np.uint16))
    made = featurise(decode_wds_sample(raw(scene, **changes)), ScenesParams())
    xyz, labels = of_kind(made.record, DEPTH)
    assert (made.skipped_views, len(xyz), set(labels["scene_geom_conf"])) == (1, 8190, {0.25})
    assert scene.house.distance(xyz).max() < 0.005


def test_the_seed_is_the_order_id():
    sample = raw(small_scene(0))
    first, other = record_of(sample), record_of(sample | {"__key__": "order_1"})
    assert_same_record(record_of(dict(reversed(sample.items()))), first)
    assert not np.array_equal(first["scene_xyz"], other["scene_xyz"])


def test_without_depth_colmap_fills_the_budget():
    record = record_of(raw(house()), use_depth=False, n_pts=1000)
    assert Counter(record["scene_type_ids"].tolist()) == {CAMERA: 6, COLMAP: 994}


def test_voxels_are_metric_and_shared_by_both_sources():
    record = record_of(raw(house()), voxel_size_m=0.5, n_pts=600)
    cells = np.floor(in_world(record["scene_xyz"][6:], record) / 0.5)
    assert len(np.unique(cells, axis=0)) == 594


def test_which_point_a_voxel_keeps():
    xyz = np.array([[0.1, 0, 0]] * 4 + [[-0.1, 0, 0]])
    tiers, confidence = np.array([2, 1, 1, 1, 4]), np.array([1, 0.2, 0.5, 0.5, 0])
    assert one_per_voxel(xyz, tiers, confidence, 1.0).tolist() == [2, 4]


def chosen(kinds, tiers, n_pts, seed=0, xyz=None):
    xyz = np.zeros((len(kinds), 3)) if xyz is None else xyz
    candidates = Candidates(xyz, kinds, np.ones(len(kinds)), None, None, None)
    return choose_points(
        candidates, tiers, BoundingBox(np.zeros(3), 1), n_pts, 0, np.random.default_rng(seed)
    )


@given(st.integers(0, 30), st.integers(1, 30), st.integers(0, 8), st.integers(1, 60))
def test_the_budget(sparse, dense, cameras, n_pts):
    kinds = np.repeat([COLMAP, DEPTH, CAMERA], [sparse, dense, cameras])
    rows = chosen(kinds, np.zeros(len(kinds), int), n_pts)
    distinct = min(n_pts, len(kinds))
    assert (len(rows), len(set(rows[:distinct]))) == (n_pts, distinct)
    assert (kinds[rows] == CAMERA).tolist() == [n < cameras for n in range(n_pts)]
    assert all(rows[n] == rows[n - sparse - dense] for n in range(distinct, n_pts))
    if cameras <= n_pts / 2 <= min(dense, sparse + cameras):
        assert (kinds[rows] == DEPTH).sum() == n_pts // 2


def test_tiers_are_weighted_and_far_points_dropped():
    tiers, kinds = np.repeat(range(5), 40_000), np.zeros(200_000, int)
    xyz = np.zeros((len(kinds), 3))
    xyz[::2, 0], xyz[1::2, 0] = 2.99, 3.01
    rows = chosen(kinds, tiers, 2000, xyz=xyz)
    assert not (rows % 2).any()
    np.testing.assert_allclose(
        np.bincount(tiers[rows]), 2000 / 15.1 * np.array([8, 4, 2, 1, 0.1]), rtol=0.1, atol=15
    )
    assert abs(np.corrcoef(rows, np.arange(2000))[0, 1]) < 0.1, "a prefix is representative"


def test_the_box_ignores_background_and_outliers():
    line = np.linspace(-1, 1, 201)[:, None] * [3, 0, 4] + [10, 20, 30]
    xyz = np.concatenate([line, np.full((300, 3), 50), [[1e3] * 3, [-1e3] * 3] * 10])
    box = BoundingBox.around(xyz, np.repeat([3, 4, 0], [201, 300, 20]))
    assert (box.centre.tolist(), box.scale) == ([10, 20, 30], pytest.approx(4.75))
    assert BoundingBox.around(line, np.repeat([0, 4], [31, 170])).scale == box.scale


@given(
    hnp.arrays(
        np.int16,
        st.tuples(st.integers(0, 7), st.just(5)),
        elements=st.sampled_from([-1, 0, 1, 3, 7, 9, 13]),
    )
)
def test_the_tally(votes):
    found = tally(votes, GESTALT_PRIORITY)
    tier = {0: 4, 1: 0, 3: 0, 7: 3, 9: 1, 13: 2}
    for point, column in enumerate(votes.T.tolist()):
        counts = Counter(vote for vote in column if vote >= 0)
        first, second, *_ = [*sorted(counts, key=lambda n: (-counts[n], tier[n], n)), -1, -1]
        assert (found.winner[point], found.runner_up[point]) == (first, second)
        assert found.share_of_two[point] == counts[first] / (counts[first] + counts[second] or 1)
        assert found.share_of_all[point] == counts[first] / (counts.total() or 1)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_match_exactly(mode):
    colours = np.array(
        [[(120, 120, 120), (140, 140, 140), (255, 0, 255), (180, 120, 121)]], np.uint8
    )
    image = Image.fromarray(colours).convert(mode, palette=Image.Palette.ADAPTIVE)
    classes = read_classes(png(image), "x", palettes.ADE_COLOURS)
    assert classes.take(np.arange(4)).tolist() == [0, 6, 79, -1]
    grey = read_classes(png(Image.new("L", (1, 1), 127)), "x", palettes.GESTALT_COLOURS)
    assert grey.take(np.arange(1)).tolist() == [26]


def test_the_palettes_are_the_published_ones():
    """The hash is of the published tables' red, green and blue values, then the tiers."""
    colours = b"".join(c.to_bytes(3) for c in (*palettes.GESTALT_COLOURS, *palettes.ADE_COLOURS))
    tiers = bytes(each.tier for each in palettes.GESTALT)
    assert hashlib.sha256(colours + tiers).hexdigest()[:16] == "6e59580921c912f5"


def test_sem_v11_removes_the_chimney():
    scene = small_scene(0)
    old, new = (record_of(raw(scene), cache_version=version) for version in (10, 11))
    assert_same_record(record_of(raw(scene), cache_version=7), old)
    assert (old["n_gt_verts"], new["n_gt_verts"], len(new["wf_vertices_raw"])) == (10, 6, 10)
    assert new["wf_vertex_kept_mask"].tolist() == [True] * 6 + [False] * 4
    assert new["wf_edge_kept_mask"].tolist() == [True] * 7 + [False] * 4
    assert new["verts_gt"][:, 3].tolist() == [1] * 6 + [0] * 58


@given(
    hnp.arrays(
        np.int8,
        st.tuples(st.integers(1, 5), st.just(3)),
        elements=st.integers(0, 6),
        fill=st.nothing(),
    ),
    st.sampled_from(["xz", "xy"]),
)
def test_a_part_is_a_chimney_by_its_convex_hull(corners, plane):
    corners = corners.astype(np.float32) / 2
    try:
        area = ConvexHull(corners[:, [0, "xyz".index(plane[1])]]).volume
    except QhullError:
        area = 0
    vertices = np.concatenate([np.zeros((5, 3), np.float32), corners])
    edges = np.array([(n + 1, n) for n in range(len(vertices) - 1) if n != 4])
    stays = len(corners) == 5 or area > 1.999
    assert without_chimneys(vertices, edges, plane).tolist() == [True] * 5 + [stays] * len(corners)


def test_if_nothing_would_survive_everything_does():
    assert without_chimneys(np.eye(3, dtype=np.float32), np.array([[0, 1]]), "xz").all()


def test_odd_but_valid_arrays():
    scene = small_scene(0)
    changes = {"wf_vertices.npy": npy(np.zeros(0)), "wf_edges.npy": npy(np.zeros(0))}
    changes["wf_classifications.npy"] = npy(np.array(3))
    changes[f"t_{scene.cameras[0].name}.npy"] = npy(np.ones((3, 1)))
    record = record_of(raw(scene, **changes), cache_version=11)
    assert (record["wf_vertices_raw"].shape, record["wf_edges_raw"].shape) == ((0, 3), (0, 2))
    assert (record["n_gt_verts"], record["wf_classifications"].tolist()) == (0, [3])


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("wf_vertices.npy", lambda _: npy(np.full((10, 3), np.nan)), "not finite"),
        ("wf_vertices.npy", lambda _: npy(np.ones((3, 10))), "its shape is"),
        ("wf_vertices.npy", lambda _: npy(np.array([print])), "wf_vertices.npy"),
        ("wf_edges.npy", lambda _: npy([[0, 10]]), "the vertex 10, of 10"),
        ("wf_edges.npy", lambda _: npy([[0, -1]]), "the vertex -1"),
        ("wf_edges.npy", lambda _: npy([[0, 0.5]]), "do not fit int64"),
        ("K_{}.npy", lambda data: data[:-1], r"k_\w+.npy"),
        ("depth_{}.png", lambda data: data[:200], r"depth_\w+.png cannot be decoded"),
        ("depth_{}.png", lambda _: png(np.ones((4, 4), np.uint8)), "not 16-bit grey"),
        ("ade_{}.png", lambda _: b"", "no PNG"),
        ("ade_{}.png", lambda data: data[:16] + b"\x7f" * 8 + data[24:], "it claims"),
        ("gestalt_{}.png", lambda _: png(np.ones((4, 4), np.uint16)), "16 bits"),
        ("colmap.zip", lambda data: data[:999] + b"damage" + data[1005:], "colmap.zip"),
    ],
)
def test_a_scene_with_a_bad_member_is_rejected(name, change, words):
    scene = small_scene(0)
    name = name.format(scene.cameras[0].name)
    with pytest.raises(SampleError, match=words):
        record_of(raw(scene, **{name: change(scene.members[name])}))


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"cameras": lambda text: text.replace("SIMPLE_PINHOLE", "FOV")}, "FOV is not supported"),
        ({"points3D": lambda _: ""}, "no points"),
        ({"points3D": lambda _: "1 0 0 0 1 1 1 0\n2 0 0 0.001 1 1 1 0"}, "scale of only"),
    ],
)
def test_a_scene_with_a_useless_model_is_rejected(edits, words):
    with pytest.raises(SampleError, match=words):
        record_of(raw(small_scene(0), **edited_model(small_scene(0), **edits)), use_depth=False)


def test_a_view_with_no_t_and_no_pose_in_the_model_is_skipped():
    scene = small_scene(0)
    decoded = decode_wds_sample(raw(scene))
    stated = decoded["image_ids"][decoded["pose_only_in_colmap"].index(False)]
    before, after = (
        featurise(decode_wds_sample(raw(scene, **{"colmap.zip": None} | gone)), ScenesParams())
        for gone in ({}, {f"t_{stated}.npy": None})
    )
    assert after.skipped_views == before.skipped_views + 1
