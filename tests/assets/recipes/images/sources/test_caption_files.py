import json

import pytest

from tests.assets.recipes.images.sources.building import build, captions, failure
from tests.helpers import write_image


def write_coco(root, split="val2017"):
    images = [{"id": n, "file_name": f"{n:04d}.jpg"} for n in (7, 3)]
    texts = [(7, "first "), (3, "ends in a newline\n"), (7, "second")]
    annotations = [{"image_id": n, "caption": text} for n, text in texts]
    for image in images:
        write_image(root / split / image["file_name"])
    path = root / "annotations" / f"captions_{split}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def write_karpathy(root):
    images = [
        {
            "filepath": "val2014",
            "filename": f"{n}.jpg",
            "split": split,
            "sentences": [{"raw": split}],
        }
        for n, split in enumerate(["train", "test", "restval", "train"])
    ]
    for image in images:
        write_image(root / "val2014" / image["filename"])
    (root / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))
    return root / "dataset_coco.json"


@pytest.mark.parametrize(
    "source", ["data", "data/val2017", "data/annotations/captions_val2017.json"]
)
def test_coco_by_its_root_its_images_or_its_file(project, source):
    write_coco(project.data), write_coco(project.data, "train2017")
    build(project, source, ["val"])
    assert captions(project, "val") == {"0003": ["ends in a newline"], "0007": ["first ", "second"]}


def test_captions_for_an_image_that_is_not_there(project):
    path = write_coco(project.data)
    version = build(project, path)["version"]
    (project.data / "val2017/0003.jpg").unlink()
    path.write_text(path.read_text().replace('7, "caption": "second"', '9, "caption": "second"'))
    message = failure(project, path)
    assert "0003.jpg: the file does not exist (image 3 of captions_val2017.json)" in message
    assert "captions for the image 9" in message
    assert project.release().manifest.version == version


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("]}", "]", "line 1: this is not JSON"),
        ('"caption"', '"bbox"', "annotations[0] has no valid `caption`"),
        ('"id": 3', '"id": 7', "two images the id 7"),
        ('"id": 3', '"id": 3, "id": 4', "gives 'id' twice"),
    ],
)
def test_a_faulty_caption_file(project, old, new, words):
    path = write_coco(project.data)
    path.write_text(path.read_text().replace(old, new))
    assert words in failure(project, path)


def test_karpathy_splits(project):
    path = write_karpathy(project.data)
    build(project, path, ["train", "test"])
    assert captions(project) == {"val2014/0": ["train"], "val2014/3": ["train"]}
    assert captions(project, "test") == {"val2014/1": ["test"]}
    assert "no split for 'val'" in failure(project, path, ["val"])
