import textwrap

import numpy as np
import pytest

from tests.assets.recipes.images.sources.building import (
    build,
    captions,
    describe,
    failure,
    labels,
    picture,
    pixels,
    tables,
)
from tests.helpers import write_image

SOURCE = "python:my_pets:load"


def write_code(project, code):
    imports = "import numpy, torch\nfrom PIL import Image\n"
    imports += "from tests.assets.recipes.images.sources.building import encoded, picture\n"
    (project.root / "my_pets.py").write_text(imports + textwrap.dedent(code))


def test_a_dataset_with_its_own_classes_and_templates(project):
    write_code(
        project,
        """
        class load(torch.utils.data.Dataset):
            classes, templates = ["zebra", "ant", "ant"], ["an {c}"]
            def __init__(self, split): print("loading"); self.count = len(split)
            def __len__(self): return self.count
            def __getitem__(self, n): return picture(n), torch.tensor(n % 3)
        """,
    )
    assert build(project, SOURCE, ["train", "val"])["samples"] == 8
    assert tables(project)["classes"] == ["zebra", "ant", "ant"]
    assert tables(project)["templates"] == ["an {c}"]
    assert [each["cls"] for each in project.samples(split="val").values()] == [b"0", b"1", b"2"]


def test_every_kind_of_image_gives_its_pixels(project):
    file = write_image(project.root / "a.jpg")
    write_code(
        project,
        f"""
        def load():
            array = numpy.array(picture())
            tensor = torch.from_numpy(array).permute(2, 0, 1)
            yield from (picture(), array, tensor, tensor / 255, encoded())
            yield from ("a.jpg", Image.open("{file}"))
        """,
    )
    build(project, SOURCE)
    *made, by_path, opened = project.samples().values()
    assert [np.array_equal(pixels(each), picture()) for each in made] == [True] * 5
    assert by_path["jpg"] == opened["jpg"] == file.read_bytes()


def test_dicts_and_each_task(project):
    write_code(project, 'load = [{"id": "x", "image": picture(), "caption": "one caption"}]')
    build(project, SOURCE)
    assert captions(project) == {"x": ["one caption"]}
    write_code(project, "load = [(picture(), numpy.array([1.0, 0, 1])), (picture(), [0, 0, 0])]")
    build(project, SOURCE, classes=["a", "b", "c"])
    assert list(labels(project).values()) == [["a", "c"], []]
    write_code(project, 'load = [(picture(), "a red bus"), (picture(), "a blue car")]')
    assert "captions or class names" in failure(project, SOURCE)
    build(project, SOURCE, task="retrieval")
    assert list(captions(project).values()) == [["a red bus"], ["a blue car"]]


def test_each_build_runs_it_and_rebuilds_only_on_a_change(project):
    seed = project.root / "seed"
    seed.write_text("1")
    write_code(project, f"def load(): yield picture(int(open('{seed}').read())), 0")
    describe(project, SOURCE)
    assert f"must read {SOURCE}" in project.run("plan").out
    assert [project.build()["built"] for _ in range(2)] == [1, 0]
    seed.write_text("2")
    assert project.build()["built"] == 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def load():\n yield picture(), 0\n 1 / 0", "at row 1: ZeroDivisionError"),
        ("def load(): open('/no/such/file')", "my_pets.py, line 4"),
        ("load = [(torch.randn(3, 8, 8), 0)]", "leave out any normalisation"),
        ("load = [(picture(), 0.5)]", "neither a name nor a whole number (row 0"),
        ("load = [('gone.jpg', 0)]", "gone.jpg"),
        ("load = [(picture(), 0, 0)]", "3 values a sample"),
        ("load = []", "holds nothing"),
    ],
)
def test_faults_are_named(project, code, words):
    write_code(project, code)
    assert words in failure(project, SOURCE)
