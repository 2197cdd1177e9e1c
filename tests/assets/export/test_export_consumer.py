"""The real CLIP_benchmark and torchvision, in the environment that `make clip-benchmark` makes."""

import json
import os
import struct
import subprocess

import numpy as np
import pytest

from shardyard_assets.convert import convert_dataset
from tests.assets.convert.test_convert import Named, pairs
from tests.assets.recipes.images.sources.building import build, labels, pixels, read_tar, snapshot
from tests.assets.recipes.images.sources.test_caption_files import write_coco
from tests.helpers import REPOSITORY, free_port, write_classes, write_image

PYTHON = REPOSITORY / ".venv-clip-benchmark/bin/python"
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="run `make clip-benchmark` first")

TINY_MODEL = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
}

# Its own command line, several times in one process, as importing it takes many seconds.
# The model's encoders count what they are given.
EVALUATE = """
import json, sys
import open_clip
from clip_benchmark.cli import main

def counting(name):
    method = getattr(open_clip.CLIP, name)
    def encode(self, batch, *rest, **options):
        seen[name] += len(batch)
        return method(self, batch, *rest, **options)
    setattr(open_clip.CLIP, name, encode)

counting("encode_image"), counting("encode_text")
results = []
for root, split, task, workers in json.loads(sys.argv[1]):
    seen = {"encode_image": 0, "encode_text": 0}
    sys.argv[1:] = (
        f"eval --model local-dir:tinyclip --pretrained none --dataset wds/x --dataset_root {root} "
        f"--split {split} --task {task} --num_workers {workers} "
        "--recall_k 1 --no_amp --quiet --output r.json"
    ).split()
    main()
    results.append([*seen.values(), json.load(open("r.json"))["metrics"]])
json.dump(results, open("results.json", "w"))
"""

COMMANDS = """
import json, sys
from shardyard.cli import app
for command in json.loads(sys.argv[1]):
    assert not app(command.split(), standalone_mode=False), command
"""


def run_there(folder, code, argument):
    # A download, which nothing here should try, would go to a closed port of this machine.
    nowhere = f"http://127.0.0.1:{free_port()}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"http_proxy": nowhere, "https_proxy": nowhere, "HF_HUB_OFFLINE": "1"}
    environment["OMP_NUM_THREADS"] = "1"  # other tests run beside it
    command = [PYTHON, "-c", code, json.dumps(argument)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def evaluate(project, *jobs):
    """For each job: the images and the texts that the model saw, and the metrics."""
    (project.root / "tinyclip").mkdir()
    config = project.root / "tinyclip/open_clip_config.json"
    config.write_text(json.dumps({"model_cfg": TINY_MODEL}))
    run_there(project.root, EVALUATE, jobs)
    return json.loads((project.root / "results.json").read_text())


def export(project, name, *source, **params):
    build(project, *source, **params)
    assert project.run("export", "pets", project.root / name).status == 0


def test_it_sees_every_sample_of_real_cifar_and_coco(project, real_data):
    export(project, "cifar", real_data / "cifar10/{split}", ["train", "test"], max_count=64)
    export(project, "coco", real_data / "coco", ["train", "val"])
    results = evaluate(
        project,
        ("cifar", "test", "zeroshot_classification", 4),
        ("cifar", "train", "zeroshot_classification", 1),
        ("coco", "val", "zeroshot_retrieval", 1),
        ("coco", "train", "zeroshot_retrieval", 1),
    )
    assert [seen for *seen, _ in results] == [[200, 10], [500, 10], [15, 75], [7, 35]]
    assert 0 < results[0][2]["acc5"] <= 1
    assert "image_retrieval_recall@1" in results[2][2]


def test_it_reads_each_task_of_synthetic_data(project):
    write_classes(project.data, each=3)
    export(project, "classes", "data", image_format="webp")
    recaptioned = {"where": "label = 1", "columns": {"text": "key"}}
    project.write_catalog(
        pets={"recipe": "images", "source": "data"},
        dogs={"recipe": "view", "from": "pets", "params": recaptioned},
    )
    assert project.try_build().status == 0
    assert project.run("export", "dogs", project.root / "dogs").status == 0
    export(project, "captions", write_coco(project.root / "coco"), image_format="png")
    several = Named((image, [label, 1]) for image, label in pairs(5))
    convert_dataset(several, "test", project.root / "several", multilabel=True, max_count=2)
    results = evaluate(
        project,
        ("classes", "train", "zeroshot_classification", 1),
        ("captions", "train", "zeroshot_retrieval", 1),
        ("several", "test", "zeroshot_classification", 3),
        ("dogs", "train", "zeroshot_classification", 1),
    )
    assert [seen for *seen, _ in results] == [[6, 2], [2, 3], [5, 2], [3, 2]]
    assert "mean_average_precision" in results[2][2]


def write_mnist(root, digits):
    images = np.random.default_rng(0).integers(0, 256, (len(digits), 28, 28), dtype=np.uint8)
    (raw := root / "MNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, *images.shape)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 0x801, len(digits))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(header + bytes(digits))
    return images


def test_torchvision_and_clip_benchmark_as_sources(project):
    images = write_mnist(project.data, [7, 0, 9])
    photo = write_image(project.data / "country211/valid/AD/a.jpg")
    # With these two files in place, the builder has nothing to download.
    write_image(project.data / "1.jpg")
    (project.data / "flickr30k_test_karpathy.txt").write_text("image,caption\n1.jpg,a\n1.jpg,b\n")
    entries = {}
    for name, source, split in (
        ("pets", "torchvision:mnist", "test"),
        ("countries", "torchvision:Country211", "val"),
        ("named", "clip_benchmark:mnist", "test"),
    ):
        entries[name] = {"recipe": "images", "source": source, "splits": [split]}
    project.write_catalog(**entries)
    commands = ["build --no-dagster --engine inline", "convert -d mnist -o a"]
    commands += ["convert -d torchvision:mnist -o b --image-format png", "convert -d dummy -o c"]
    commands += ["convert -d flickr30k -o d", "convert -d wds/x -r d -o e"]
    commands += ["convert -d wds/x -r a -o f"]
    run_there(project.root, COMMANDS, commands)
    assert list(labels(project, "test").values()) == ["7 - seven", "0 - zero", "9 - nine"]
    for sample, image in zip(project.samples(split="test").values(), images, strict=True):
        assert np.array_equal(pixels(sample)[..., 0], image)
    assert project.samples("countries", "val")["000000000"]["jpg"] == photo.read_bytes()
    assert project.release("named").manifest.tables["templates"] == [
        'a photo of the number: "{c}".'
    ]
    assert (project.root / "a/classnames.txt").read_text().split() == list("0123456789")
    for folder, suffix in (("a", "webp"), ("b", "png")):
        found = read_tar(project.root / folder / "test/0.tar")
        assert found["s0000002.cls"] == b"9"
        assert np.array_equal(pixels(found[f"s0000002.{suffix}"])[..., 0], images[2])
    assert (project.root / "c/classnames.txt").read_text() == "blank image\nnoisy image\n"
    assert read_tar(project.root / "d/test/0.tar")["s0000000.txt"] == b"a\nb"
    assert snapshot(project.root / "e") == snapshot(project.root / "d")
    assert snapshot(project.root / "f") == snapshot(project.root / "a")
