import io
import zipfile
from contextlib import suppress

import numpy as np
import pycolmap
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.scenes.colmap_zip import read_colmap_zip
from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import read_colmap
from tests.scenes import small_scene

TINY = {
    "cameras.txt": b"# a comment\n7 PINHOLE 8 6 10 11 4 3\n",
    "images.txt": b"2 1 0 0 0 1 2 3 7 my photo.jpg\n\n\n5 0 2 0 0 0 0 0 7 b\n1 1 9\n",
    "points3D.txt": b"9 1 2 3 4 5 6 -1 5 0 2 0 5 1\n\n4\t0 0 1e-3 0 0 255 0.5",
}


def files_in(folder, suffix):
    return {path.name: path.read_bytes() for path in folder.glob(f"*.{suffix}")}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def assert_agrees_with_pycolmap(text_folder, scratch):
    theirs = pycolmap.Reconstruction(text_folder)
    theirs.write_binary(scratch)
    for files in (files_in(text_folder, "txt"), files_in(scratch, "bin")):
        ours = read_colmap_zip(zipped(files))
        assert set(ours.images) == set(theirs.images)
        for number, image in theirs.images.items():
            found, camera, pose = ours.images[number], image.camera, image.cam_from_world()
            lens = camera.calibration_matrix()[[0, 1, 0, 1], [0, 1, 2, 2]]
            assert (found.name, found.intrinsics) == (
                image.name,
                (camera.width, camera.height, *lens),
            )
            np.testing.assert_allclose(found.rotation, pose.rotation.matrix(), atol=1e-5)
            np.testing.assert_array_equal(found.translation, pose.translation)
        ids, points = zip(*sorted(theirs.points3D.items()), strict=True)
        assert ours.points.ids.tolist() == list(ids)
        np.testing.assert_array_equal(ours.points.xyz, [point.xyz for point in points])
        np.testing.assert_array_equal(ours.points.rgb, [point.color for point in points])
        np.testing.assert_array_equal(ours.points.errors, [point.error for point in points])
        pairs = {(n, e.image_id) for n, point in enumerate(points) for e in point.track.elements}
        assert [*zip(ours.points.track_rows, ours.points.track_images, strict=True)] == sorted(
            pairs
        )
    return theirs


def test_a_real_model_as_text_and_as_binary(real_data, tmp_path):
    model = assert_agrees_with_pycolmap(real_data / "colmap/crane_mast", tmp_path)
    assert model.num_points3D() == 2122


def test_a_synthetic_house_is_a_sound_model(tmp_path):
    zipfile.ZipFile(io.BytesIO(small_scene(0).members["colmap.zip"])).extractall(tmp_path)
    model = assert_agrees_with_pycolmap(tmp_path, tmp_path)
    model.update_point_3d_errors()
    assert model.num_points3D() == 300
    assert max(point.error for point in model.points3D.values()) < 1e-6


@pytest.mark.parametrize(
    "camera",
    [
        "SIMPLE_PINHOLE 8 6 10 4 3",
        "PINHOLE 8 6 10 11 4 3",
        "SIMPLE_RADIAL 8 6 10 4 3 .1",
        "RADIAL 8 6 10 4 3 .1 .2",
        "OPENCV 8 6 10 11 4 3 .1 .2 .3 .4",
    ],
)
def test_camera_models(tmp_path, camera):
    (tmp_path / "cameras.txt").write_text(f"1 {camera}\n")
    (tmp_path / "images.txt").write_text("1 0.5 0.5 -0.5 0.5 1 2 3 1 a.jpg\n1 1 1\n")
    (tmp_path / "points3D.txt").write_text("1 0 0 1 1 2 3 0.5 1 0\n")
    assert_agrees_with_pycolmap(tmp_path, tmp_path)


@pytest.mark.parametrize("line_end", [b"\n", b" \r\n"])
def test_odd_but_valid_text(line_end):
    model = read_colmap({name: data.replace(b"\n", line_end) for name, data in TINY.items()})
    assert [image.name for image in model.images.values()] == ["my photo.jpg", "b"]
    np.testing.assert_array_equal(model.images[5].rotation, np.diag([1, -1, -1]))
    assert model.points.xyz.tolist() == [[0, 0, 0.001], [1, 2, 3]]
    assert (model.points.track_rows.tolist(), model.points.track_images.tolist()) == (
        [1, 1],
        [2, 5],
    )


@given(
    st.dictionaries(
        st.integers(0, 2**63 - 1),
        st.tuples(
            st.floats(allow_nan=False, allow_infinity=False), st.lists(st.sampled_from([2, 5]))
        ),
    )
)
def test_any_points(points):
    lines = [
        f"{n} {x!r} 0 0 0 0 0 0 " + " ".join(f"{i} 0" for i in t) for n, (x, t) in points.items()
    ]
    found = read_colmap(TINY | {"points3D.txt": "\n".join(lines).encode()}).points
    ids = sorted(points)
    assert (found.ids.tolist(), found.xyz[:, 0].tolist()) == (ids, [points[n][0] for n in ids])
    pairs = [(row, image) for row, n in enumerate(ids) for image in sorted(set(points[n][1]))]
    assert [*zip(found.track_rows, found.track_images, strict=True)] == pairs


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("cameras.txt", b"7 PINHOLE 8 6 10 4 3"),
        ("cameras.txt", b"7 PINHOLE 0 6 10 10 4 3"),
        ("images.txt", b"2 1 0 0 0 1 2 3 7 a\n5 1 0 0 0 1 2 3 7 b\n"),
        ("images.txt", b"2 1 0 0 0 1 2 3 8 a\n"),
        ("images.txt", b"2 0 0 0 0 1 2 3 7 a\n"),
        ("images.txt", b"2 1 0 0 0 1 2 7 a\n"),
        ("points3D.txt", b"9 1 2 3 4 5 6 0 5"),
        ("points3D.txt", b"9 1 2 3 4 5"),
        ("points3D.txt", b"9 1 2 nan 4 5 6 0"),
        ("points3D.txt", b"9 1 2 3 4 5 256 0"),
        ("points3D.txt", b"9 1 2 3 4 5 6 0 3 0"),
        ("points3D.txt", b"9 1 2 \xff 4 5 6 0"),
    ],
)
def test_bad_text_names_its_file(name, data):
    with pytest.raises(SampleError, match=name):
        read_colmap(TINY | {name: data})


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    zipfile.ZipFile(io.BytesIO(small_scene(0).members["colmap.zip"])).extractall(folder)
    pycolmap.Reconstruction(folder).write_binary(folder)
    return files_in(folder, "bin")


@given(st.sampled_from(["cameras.bin", "images.bin", "points3D.bin"]), st.data())
def test_a_binary_file_that_is_cut_anywhere_is_refused(binary, name, data):
    cut = binary[name][: data.draw(st.integers(0, len(binary[name]) - 1))]
    with pytest.raises(SampleError, match=name):
        read_colmap(binary | {name: cut})


def test_where_a_zip_may_hold_its_model():
    nested = {f"sparse/0/{name}": data for name, data in TINY.items()}
    assert len(read_colmap_zip(zipped(nested | {"notes.txt": b""})).images) == 2
    with pytest.raises(SampleError, match="its root lacks"):
        read_colmap_zip(zipped(nested | {f"sparse/1/{n}": data for n, data in TINY.items()}))


@given(st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA]), st.data())
def test_a_damaged_zip_is_refused_or_read_right(method, data):
    packed = bytearray(zipped(TINY, method))
    packed[data.draw(st.integers(0, len(packed) - 1))] ^= 1 << data.draw(st.integers(0, 2))
    with suppress(SampleError):
        assert repr(read_colmap_zip(bytes(packed))) == repr(read_colmap(TINY))
