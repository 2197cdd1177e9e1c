"""`shardyard show` and Dagster's metadata, on synthetic data whose look is known beforehand."""

import ast
import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PIL import Image, ImageColor

from shardyard import hoho
from shardyard_assets.orchestration.release_metadata import release_metadata
from shardyard_assets.previews import changes, style, tar_samples
from shardyard_assets.previews import grid as maps
from shardyard_assets.previews.assembly import make_preview
from shardyard_store.releases.release import open_release
from tests import grids, posteriors, scenes
from tests.helpers import REPOSITORY, Project, write_image
from tests.tar_samples import write_samples

PARSER = MarkdownIt("commonmark").enable("table")
PAINTS = {"blue": (0, 0, 250), "green": (0, 250, 0), "red": (250, 0, 0)}


def png(colour, size=(8, 8)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def paint(project, counts, split="train"):
    """Each class has one colour, but for the last pixel's, so that no two files are equal."""
    for name, count in counts.items():
        (project.data / split / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.new("RGB", (8, 8), PAINTS[name])
            image.putpixel((7, 7), (number, len(split), 9))
            image.save(project.data / split / name / f"{number}.png")


def built(project, **entry):
    project.write_catalog(it={"source": "data"} | entry)
    project.build()
    return look(project)


def look(project, ref="it"):
    preview = make_preview(project.release(ref))
    assert not preview.problems
    return preview


def fact(preview, title):
    [section] = [each for each in preview.facts if each.title == title]
    return section


def where(picture, colour):
    """The rows and columns of the pixels of just that colour."""
    colour = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
    return np.nonzero((np.asarray(picture) == colour).all(axis=-1))


def first_batch(preview):
    exec(preview.code, names := {})
    with names["loader"] as loader:
        return next(iter(loader))


@pytest.mark.parametrize("image_format", ["keep", "raw"])
def test_a_contact_sheet_shows_each_image_and_the_classes_are_counted(project, image_format):
    paint(project, {"blue": 1, "green": 2, "red": 3})
    paint(project, {"red": 2}, "test")
    params = {"image_format": image_format, "max_count": 3}
    preview = built(
        project, recipe="images", source="data/{split}", splits=["test", "train"], params=params
    )
    blue, green, red = (where(preview.drawing.picture, each)[1] for each in PAINTS.values())
    assert [len(green) / len(blue), len(red) / len(blue)] == pytest.approx([2, 3], rel=0.03)
    assert blue.max() < green.min() < green.max() < red.min()
    assert [row[1] for row in preview.drawing.table.rows] == ["blue", *["green"] * 2, *["red"] * 3]
    classes = fact(preview, "classes")
    assert classes.rows == [
        ["blue", "0", "1", "12.5%"],
        ["green", "0", "2", "25.0%"],
        ["red", "2", "3", "62.5%"],
    ]
    assert "no sample in test: 2, such as blue" in classes.notes[-1]
    assert first_batch(preview)["image"].shape == (1, 3, 8, 8)


def test_of_many_classes_the_largest_and_the_smallest_are_listed(project):
    project.data.mkdir()
    rows = [{"image": f"{n}.png", "labels": [f"c{k:02}" for k in range(n + 1)]} for n in range(25)]
    for row in rows:
        write_image(project.data / row["image"])
    (project.data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    preview = built(project, recipe="images", source="data/train.jsonl")
    expected = [[f"c{k:02}", str(25 - k)] for k in [*range(10), *range(15, 25)]]
    assert [row[:2] for row in fact(preview, "classes").rows] == expected
    assert ["1", "c00, c01", "24x16"] in preview.drawing.table.rows


def test_changes_are_against_the_release_before_even_later_on(project):
    paint(project, {"blue": 2, "red": 2})
    first = built(project, recipe="images", source="data/train")
    assert not fact(first, "changes").rows
    old = project.release("it").ref
    (project.data / "train/blue/0.png").unlink()
    write_image(project.data / "train/red/1.png")
    for name in "ab":
        write_image(project.data / f"train/red/{name}.png")
    project.build()
    middle = project.release("it").ref
    paint(project, {"green": 1})
    project.build()
    found = fact(look(project, middle), "changes")
    assert found.rows == [["train", "2", "1", "1", "2", "1 of 1"]]
    assert {f"Since {old}.", "Removed in train: blue/0", "Changed in train: red/1"} < {*found.notes}
    with mock.patch.object(changes, "_MAX_BYTES", 100):
        assert fact(look(project), "changes").rows == [["train", "5", "6"]]
    (project.store / f"datasets/it/releases/{old[3:]}.json").unlink()
    assert "removed" in fact(look(project, middle), "changes").notes[0]


HOSTILE = "![x](http://127.0.0.1:9/x) <b>|`[red]\x1b[2J\u202e猫"
SPELLED = r"![x](http://127.0.0.1:9/x) <b>|`[red]\x1b[2J\u202e猫"


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("hostile") / 'a "```')
    noise = (write_image(project.root / f"{n}.png", (160, 160)).read_bytes() for n in range(15))
    samples = {
        f"{n}|": {"png": data, "cls": b"0", "txt": f"{HOSTILE}\n# {n}".encode()}
        for n, data in enumerate(noise)
    }
    write_samples(project.data / "0.tar", samples | {"<i>\n|": {"png": b"no"}})
    built(project, recipe="tars", params={"classes": [HOSTILE]}, checks={"max_rejected": 0.5})
    return project


def test_dagster_gets_one_small_picture_and_otherwise_only_text(hostile):
    metadata = release_metadata(hostile.release("it"), None)
    pages = {k: PARSER.parse(v.md_str) for k, v in metadata.items() if hasattr(v, "md_str")}
    inlines = {k: [t.children for t in tokens if t.type == "inline"] for k, tokens in pages.items()}
    [[image], *_] = inlines["preview"]
    others = [t for page in inlines.values() for inline in page for t in inline if t is not image]
    assert {token.type for token in others} <= {"text", "code_inline", "hardbreak"}
    texts = {k: ["".join(t.content for t in each) for each in v] for k, v in inlines.items()}
    assert f"{SPELLED}: {SPELLED} # 14" in texts["preview"]
    assert texts["classes"][3:6] == [SPELLED, "15", "100.0%"]
    assert texts["rejects"][-1].startswith(r"key '<i>\n|': its 'cls' is missing")
    assert len(metadata["preview"].md_str) < 90_000  # of noise, the worst to compress
    data = base64.b64decode(image.attrs["src"].partition(",")[2])
    assert Image.open(io.BytesIO(data)).width >= 400
    [fence] = pages["load it"]
    assert first_batch(mock.Mock(code=fence.content))["label"].tolist() == [0]


def test_the_command_writes_the_same_file_each_time_and_imports_no_torch(hostile, tmp_path):
    result = hostile.run("show", "it", "--output", tmp_path / "a.png")
    assert (result.status, result.err) == (0, "")
    assert SPELLED in result.out
    assert not re.search("[\x1b\u202e]", result.out)
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from shardyard.cli import main; main()"
    command = [sys.executable, "-c", script, "show", "it"]
    done = subprocess.run(command, cwd=hostile.root, capture_output=True, text=True, check=True)
    assert not {"torch", "dagster", "pandera"} & set(done.stderr.split())
    written = hostile.root / f"{hostile.release('it').ref}.png"
    assert written.read_bytes() == (tmp_path / "a.png").read_bytes()


@pytest.mark.parametrize(
    ("ref", "output", "words"),
    [("it", "a.pdf", ".png"), ("it", "no/a.jpg", "Cannot write"), ("it@zz", "a.png", "'zz'")],
)
def test_a_wrong_call_gets_one_message(hostile, tmp_path, ref, output, words):
    result = hostile.run("show", ref, "--output", tmp_path / output)
    assert (result.status, result.out, list(tmp_path.iterdir())) == (2, "", [])
    assert words in result.err


def test_a_changed_tar_is_told_of_and_the_rest_is_still_shown(project, tmp_path):
    tar = write_samples(project.data / "0.tar", {"a": {"png": png("red")}})
    built(project, recipe="tars")
    tar.write_bytes(tar.read_bytes().replace(b"IDAT", b"idat"))
    result = project.run("show", "it", "--output", tmp_path / "a.png")
    assert (result.status, (tmp_path / "a.png").exists()) == (1, False)
    assert "0.tar has changed" in result.err
    assert "Splits" in result.out


@pytest.mark.parametrize("broken", ["previews.generic.draw", "previews.encoding.encode"])
def test_a_fault_in_a_preview_does_not_fail_a_published_release(hostile, broken):
    with mock.patch(f"shardyard_assets.{broken}", side_effect=ZeroDivisionError):
        metadata = release_metadata(hostile.release("it"), None)
    assert "ZeroDivisionError" in metadata["not shown"].md_str
    assert metadata["dagster/row_count"] == 15


def test_large_images_are_thinned_to_the_budget(hostile):
    with mock.patch.object(tar_samples, "MAX_SAMPLE_BYTES", 250_000):  # each has about 77,000 bytes
        assert [row[0] for row in look(hostile).drawing.table.rows] == ["2|", "7|", "12|"]


def test_tars_without_images_show_their_members(project):
    samples = {
        str(n): {"txt": b"word " * n, "npy": npy(np.full(3, n)), "bin": bytes(9000 + n)}
        for n in range(1, 6)
    }
    write_samples(project.data / "0.tar", samples)
    preview = built(project, recipe="tars")
    assert preview.drawing.table.rows == [
        ["txt", "text", "such as word "],
        ["npy", "int64 (3)", "1 to 5, mean 3"],
        ["bin", "bytes", "9,001 to 9,005 bytes"],
    ]
    assert len(first_batch(preview)["bin"]) == 1


FUNCTION = """
import numpy as np

def make(sample, rng):
    n = int(sample["key"])
    if n % 2:
        raise ValueError("odd")
    return {
        "n": n, "flat": 1e300, "none": np.zeros((0, 2)), "words": ["a"] * (n % 3),
        "holes": np.array([np.nan, n, np.inf], "f2"), "picture": np.full((4, 4, 3), 77, "u1"),
        "wide": np.full((2, 50, 50), n, "f8"),
    }
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("records"))
    write_samples(project.data / "0.tar", {str(n): {"txt": b"%d" % n} for n in range(3000)})
    (project.root / "previewed.py").write_text(FUNCTION)
    params = {"function": "previewed:make"}
    built(project, recipe="records", params=params, checks={"max_rejected": 0.6})
    return project


def test_records_of_awkward_values_are_drawn(records):
    preview = look(records)
    rows = {name: rest for name, *rest in preview.drawing.table.rows}
    count = int(preview.drawing.table.notes[0].split()[1])
    low, high, mean = map(int, re.findall(r"\d+", rows["n"][1].replace(",", "")))
    assert (low, high > 2700, abs(mean - 1500) < 150) == (0, True, True)
    assert rows["holes"][1].endswith(f", {2 * count} not finite")
    assert rows["flat"][1].startswith("1e+300 to 1e+300")
    assert rows["wide"][0] == "float64 (2, 50, 50)"
    assert len(where(preview.drawing.picture, (77, 77, 77))[0]) > 50_000
    assert len(fact(preview, "rejects").rows) == 10
    assert "1,490 more" in fact(preview, "rejects").notes[0]
    assert first_batch(preview)["wide"].shape == (8, 2, 50, 50)


def test_a_remote_release_looks_the_same_and_is_not_fetched_whole(records, bucket):
    release = open_release("it", bucket.upload(records.store))
    preview = make_preview(release)
    assert not preview.problems
    assert preview.drawing.picture.tobytes() == look(records).drawing.picture.tobytes()
    assert release.manifest.splits["train"].size > 60e6
    assert sum(each.sent for each in bucket.proxy.requests) < 22e6
    assert bucket.url in ast.unparse(ast.parse(preview.code))  # a long text is wrapped


def test_a_map_has_north_up_land_masked_and_values_in_their_units(project):
    data = grids.ocean(times=3)
    # The source runs from north to south, and is warmer in the north.
    data = data.assign_coords(y=data.y.values[::-1])
    data["zos"] = (0 * data.zos + 100 + data.y).astype("f4").assign_attrs(units="cm")
    grids.write(data, project.data / "ocean.zarr")
    preview = built(project, **grids.grid_entry(prognostic=["zos"], boundary=[]))
    assert preview.drawing.table.rows[0][:4] + preview.drawing.table.rows[0][-1:] == [
        *("zos", "cm", "40", "160", "96%")
    ]
    picture = preview.drawing.picture
    picture = picture.crop((0, 0, picture.width, picture.height - 130))  # less the colour bar
    land, warm, cold = (where(picture, c) for c in (style.MISSING, "#fde724", "#440154"))
    assert warm[0].max() < cold[0].min()
    assert len(land[0]) / len(warm[0]) == pytest.approx(1 / 5, rel=0.02)
    assert np.median(land[0]) == pytest.approx(np.median(warm[0]), abs=2)
    assert np.median(land[1]) < warm[1].min()
    assert first_batch(preview)["label"].shape[-2:] == (4, 6)
    with mock.patch.object(maps, "MAX_SAMPLE_BYTES", 2 * 5 * 6):  # the second and the last row
        assert look(project).drawing.table.rows[0][2:4] == ["40", "120"]


@pytest.mark.parametrize("x", [1e4 * np.arange(6), [330, 340, 350, 0, 10, 20]])
def test_east_is_to_the_right_in_metres_and_across_the_meridian(project, x):
    grids.write(grids.ocean(times=3).assign_coords(x=x), project.data / "ocean.zarr")
    picture = built(project, **grids.grid_entry(prognostic=["zos"], boundary=[])).drawing.picture
    _, land = where(picture, style.MISSING)  # only the first column has any
    assert land.max() < picture.width / 4


def test_latent_figures_follow_from_the_moments(project):
    import torch

    mean = torch.tensor([0.0, 2.0]).repeat(6, 1)
    for n in range(4):
        padded = torch.cat([mean, torch.full((n, 2), 9.0)])  # steps beyond the length
        values = {"mean": padded, "logvar": 0 * padded, "sample": padded + n, "m_len": 6}
        posteriors.save_sample(project.data / f"{n}.pt", **values)
    preview = built(project, recipe="posteriors")
    assert dict(preview.drawing.table.rows) == {
        "channels": "2",
        "their means": "1.5 to 3.5",
        "their stds": "1.12 to 1.12",
        "their KL in nats": "0 to 2",
        "log-variance": "0 to 0",
        "steps": "6 to 6",
    }
    assert first_batch(preview)["lengths"].tolist() == [6]


def test_a_wireframe_lies_on_its_roof(project):
    scenes.write_house_tars(project.data, [2])
    preview = built(project, recipe="scenes", params={"n_pts": 1024})
    truth = [hoho.decode_wds_sample(scenes.raw(scenes.small_scene(seed))) for seed in range(2)]
    assert [row[1:] for row in preview.drawing.table.rows] == [
        ["1,024", str(len(each["wf_vertices"])), str(len(each["wf_edges"]))] for each in truth
    ]
    from_above = preview.drawing.picture.crop((520, 150, 826, 562))
    roof, edges = (np.array(where(from_above, c)) for c in ("#e3b23c", style.TEXT))
    assert roof.min(axis=1) == pytest.approx(edges.min(axis=1), abs=30)
    assert roof.max(axis=1) == pytest.approx(edges.max(axis=1), abs=30)
    assert first_batch(preview)["scene_xyz"].shape == (1, 1024, 3)


def test_a_users_recipe_of_records_is_shown_without_its_code(tmp_path):
    project = Project(shutil.copytree(REPOSITORY / "examples/own_recipe", tmp_path / "own"))
    for split in ("train", "test"):
        (project.data / split).mkdir(parents=True, exist_ok=True)
        values = np.arange(96).reshape(32, 3) * len(split)
        np.savetxt(project.data / split / "log.csv", values, delimiter=",")
    project.build()
    (project.root / "sensor_logs.py").unlink()
    preview = look(project, "readings")
    assert preview.drawing.table.rows[0] == ["readings", "float32 (16, 3)", "0 to 475, mean 238"]
    assert first_batch(preview)["readings"].shape == (1, 16, 3)


OWN_RECIPES = """
import hashlib, json
import pyarrow as pa
from shardyard_assets.recipes import Recipe
from shardyard_store.io.arrow import table_to_bytes
from shardyard_store.formats.tar.writer import TarWriter

class Lines(Recipe):
    def list_inputs(self, source, access):
        return access.files(source, [".json"])

    def build(self, job):
        [item] = job.inputs()
        rows = json.loads(job.read(item))
        (job.folder / "keys.txt").write_text(" ".join(row["key"] for row in rows))
        self.write(job, rows)
        digests = (hashlib.sha256(row["key"].encode()).hexdigest() for row in rows)
        return pa.Table.from_pylist(
            [row | {"source": item.source, "content_hash": d} for row, d in zip(rows, digests)]
        )

    def write(self, job, rows):
        pass

    def schema(self, summary):
        from pandera.pyarrow import DataFrameSchema
        return DataFrameSchema({})

    def read_back(self, job):
        return (job.folder / "keys.txt").read_text().split()

class Walks(Lines):
    def write(self, job, rows):
        with open(job.folder / "data.tar", "wb") as file:
            tar = TarWriter(file)
            for row in rows:
                tar.add(row["key"], {"png": (self.base / f"{row['frame_idx']}.png").read_bytes()})
            tar.finish()
        job.details["suffixes"] = ["png"]
        (job.folder / "index.arrow").write_bytes(table_to_bytes(tar.index.table()))

    def finish(self, summary, tables):
        return {"action_stats": {"min": [-9, -9], "max": [9, 9], "metric_waypoint_spacing": 1}}
"""


def write_walks(project):
    """Two straight walks of five frames, stored last frame first."""
    (project.root / "own_walks.py").write_text(OWN_RECIPES)
    rows = []
    for name, frame in ((name, frame) for name in "ab" for frame in range(4, -1, -1)):
        (project.root / f"{frame}.png").write_bytes(png((50 * frame, 0, 200)))
        pose = {"position_x": 3.0 * frame, "position_y": 4.0 * frame, "yaw": 0.0}
        rows.append({"key": f"{name}{frame}", "traj_id": name, "frame_idx": frame, **pose})
    project.data.mkdir()
    (project.data / "walks.json").write_text(json.dumps(rows))


def test_trajectories_are_filmstrips_in_the_order_of_time(project):
    write_walks(project)
    preview = built(project, recipe="own_walks:Walks")
    assert preview.drawing.table.rows == [["a", "5", "20"], ["b", "5", "20"]]
    middles = [where(preview.drawing.picture, (50 * n, 0, 200))[1].mean() for n in range(5)]
    assert (np.diff(middles) > 100).all()
    assert first_batch(preview)["context_frames"].shape == (1, 4, 3, 8, 8)


def test_a_format_of_the_users_own_is_shown_by_its_sample_table(project):
    write_walks(project)
    preview = built(project, recipe="own_walks:Lines")
    assert ["position_y", "double", "0 to 16, mean 8"] in preview.drawing.table.rows
    assert preview.drawing.picture
    assert preview.code is None


USERS_SETTINGS = """
backend: TkAgg
text.usetex: True
font.family: No Such Font
figure.facecolor: black
image.origin: lower
image.lut: 3
toolbar: toolmanager
lines.linewidth: thick
no.such.key: 1
"""


def test_a_matplotlibrc_changes_nothing_and_causes_no_warning(records, tmp_path):
    (tmp_path / "rc").write_text(USERS_SETTINGS)
    # matplotlib also warns if it cannot make its folder.
    names = {"MATPLOTLIBRC": str(tmp_path / "rc"), "MPLCONFIGDIR": str(tmp_path / "rc/folder")}
    process = records.spawn("show", "it", "--output", tmp_path / "a.png", env=os.environ | names)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert Image.open(tmp_path / "a.png").tobytes() == look(records).drawing.picture.tobytes()


def test_a_matplotlibrc_that_stops_matplotlib_is_named_as_the_cause(hostile, tmp_path):
    (tmp_path / "rc").write_bytes("# réglages".encode("cp1252"))
    process = hostile.spawn("show", "it", env=os.environ | {"MATPLOTLIBRC": str(tmp_path / "rc")})
    out, err = process.communicate()
    assert (process.returncode, "Splits" in out, "Check your matplotlibrc" in err) == (
        1,
        True,
        True,
    )


def test_threads_draw_the_same_picture_and_leave_the_users_settings_alone(hostile):
    import matplotlib

    expected = look(hostile).drawing.picture.tobytes()
    with matplotlib.rc_context({"figure.facecolor": "black"}), ThreadPoolExecutor(3) as pool:
        before = dict(matplotlib.rcParams.copy())
        previews = list(pool.map(look, [hostile] * 3))
        assert dict(matplotlib.rcParams.copy()) == before
    assert all(each.drawing.picture.tobytes() == expected for each in previews)


def test_matplotlib_is_not_imported_until_a_picture_is_drawn():
    script = "import sys, shardyard.cli, shardyard_assets.orchestration.release_metadata\n"
    script += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"matplotlib", "dagster"} & set(modules) == {"dagster"}


def test_only_a_complete_preview_of_an_unchanged_release_is_used_again(hostile, records):
    import dagster as dg

    release = hostile.release("it")
    version = release.manifest.version
    last = dg.AssetMaterialization("it", metadata=release_metadata(release, None)).metadata
    with mock.patch("shardyard_assets.previews.generic.draw", side_effect=ZeroDivisionError):
        assert release_metadata(release, version, last) == last
        failed = release_metadata(release, None, last)
        assert "not shown" in failed
        other = records.release("it")
        assert "not shown" in release_metadata(other, other.manifest.version, last)
    assert "preview" in release_metadata(release, version, failed)
