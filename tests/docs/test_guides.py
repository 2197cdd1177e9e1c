"""The README and the guides, followed from top to bottom in an empty folder."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import webdataset
import yaml
from PIL import Image

from shardyard_loaders import Loader, Records
from shardyard_store.releases.release import open_release
from tests.docs.pages import GUIDES, PAGES, blocks_of
from tests.helpers import REPOSITORY, run_cli
from tests.loaders.launching import torchrun


class Reader:
    """Runs a page's code blocks, in this process where possible."""

    def __init__(self):
        self.names = {"__name__": "__main__"}
        self.printed = []
        self.servers = []

    def follow(self, page):
        for block in blocks_of(page):
            if not block.runs:
                continue
            if block.file or block.language == "yaml":
                Path(block.file or "shardyard.yaml").write_text(block.text)
            elif block.language == "python":
                exec(compile(block.text, block.where, "exec"), self.names)
            elif block.language == "sh":
                for program, *arguments in block.commands:
                    getattr(self, program)(*arguments)
        return self

    def shardyard(self, *arguments):
        has_slurm = os.environ.get("SHARDYARD_TEST_SLURM")
        if arguments[0] == "build" and not (
            has_slurm and "slurm" in Path("shardyard.yaml").read_text()
        ):
            arguments += ("--engine", "inline")  # avoids the workers' import time
        result = run_cli(*arguments)
        assert result.status == 0, result.err
        self.printed.append(result.out)

    def python(self, flag, code, *arguments):
        if code == "&":
            self.servers.append(subprocess.Popen([sys.executable, flag], stdout=subprocess.PIPE))
            assert b"127.0.0.1" in self.servers[-1].stdout.readline()
            return
        with mock.patch("sys.argv", [flag, *arguments]), mock.patch("sys.path", ["", *sys.path]):
            if flag == "-m":
                runpy.run_module(code, run_name="__main__")
            else:
                exec(code, {})

    def torchrun(self, flag, ranks, *script):
        assert flag == "--nproc-per-node"
        done = torchrun(int(ranks), *script)
        assert done.returncode == 0, done.stderr
        self.printed.append(done.stdout)

    def make(self, *arguments):
        """Skip the commands that run the demo or the tests, which are tested elsewhere."""


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads would spin on these tiny tensors
    sys.modules.pop("my_vae", None)
    yield (reader := Reader())
    for server in reader.servers:
        server.kill()
        server.communicate()
    torch.set_num_threads(threads)
    sys.modules.pop("my_vae", None)
    for each in reader.names.values():
        if isinstance(each, Loader):
            each.close()


def counts(ref):
    splits = open_release(ref).manifest.splits
    return {name: sum(shard.samples for shard in split.shards) for name, split in splits.items()}


def mixed(reader):
    assert reader.printed[0].count("loss") == 3
    assert json.loads(Path("loader.json").read_text())["global_batch"] == 16
    assert reader.printed[1].count(".tar") == 16
    assert counts("web@v1") == {"train": 192}


def cached(reader):
    assert counts("houses") == {"train": 8, "validation": 4}
    assert reader.names["loss"].isfinite()
    assert Path("houses.png").exists()


def dumped(reader):
    assert counts("motion") == counts("dump") == {"train": 48, "val": 6, "test": 6}
    assert reader.names["loss"].isfinite()


def emulated(reader):
    assert counts("ocean") == {"train": 72, "val": 36}
    assert reader.names["emulator"] < 0.75 * reader.names["persistence"]


def forecast(reader):
    assert counts("era5") == {"train": 200, "val": 40}
    assert reader.names["emulator"] < 0.25 * reader.names["persistence"]


def converted(reader):
    for folder in ("out", "exported", "labelled", "captioned"):
        assert Path(folder, "test/nshards.txt").read_text() == "1\n"
        assert len(list(webdataset.WebDataset(f"{folder}/test/0.tar", shardshuffle=False))) == 30
    assert "--num_workers 1" in reader.printed[0]
    assert "a coloured {c}." in Path("exported/zeroshot_classification_templates.txt").read_text()
    assert Path("labelled/classnames.txt").read_text() == Path("out/classnames.txt").read_text()


def curated(reader):
    example = REPOSITORY / "examples/text_to_image/shardyard.yaml"
    assert Path("shardyard.yaml").read_text() == example.read_text()
    assert counts("web") == {"train": 190}
    assert counts("clean") == counts("latents") == counts("states")
    assert sum(counts("clean").values()) == 160
    _, _, blurred, causes, _, trained, _ = reader.printed
    assert len(re.findall(r"^  \d\d1 .*\dx\d", blurred, re.MULTILINE)) == 10
    assert causes.split() == ["cause", "n", "duplicate", "10", "where", "20"]
    losses = list(map(float, re.findall(r"loss (\S+)", trained)))
    assert losses[-1] < 0.7 * losses[0]
    assert "[(6, 10), (8, 8), (10, 6)]" in trained
    report = reader.names["report"]["datasets"]
    assert (report["latents"]["computed"], report["states"]["computed"]) == (0, 1)
    assert len(Records("states").by_key("005")["hidden"]) == 3  # the words of the new caption


def resumed(reader):
    inputs, labels = map(torch.cat, zip(*reader.names["rest"], strict=True))
    assert (inputs.shape, labels.shape) == ((60, 3), (60,))
    assert json.loads(json.dumps(reader.names["state"])) == reader.names["state"]


def classified(reader):
    assert reader.names["batch"]["image"].shape == (16, 3, 32, 32)
    assert reader.names["batch"]["image"].min() < 0  # normalised
    assert reader.names["loss"].isfinite()
    assert len(reader.names["right"]) == counts("shapes")["test"] == 30
    assert reader.names["right"].float().mean() > 0.6  # guessing gives a third


OUTCOMES = {
    "existing-script": resumed,
    "classifier": classified,
    "text-to-image": curated,
    "mix-image-tars": mixed,
    "scene-features": cached,
    "posteriors": dumped,
    "ocean-windows": emulated,
    "weather-forecast": forecast,
    "clip-benchmark": converted,
}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.stem)
def test_a_guide_leads_to_what_it_promises(reader, guide):
    if (example := REPOSITORY / "examples" / guide.stem.replace("-", "_")).is_dir():
        for file in example.glob("*.py"):
            shutil.copy(file, ".")
    OUTCOMES[guide.stem](reader.follow(guide))


def test_the_start_leads_from_an_empty_folder_to_a_batch(reader):
    names = reader.follow(REPOSITORY / "docs/start.md").names
    assert (names["images"].shape, names["images"].dtype) == ((16, 3, 32, 32), torch.uint8)
    assert (names["labels"].shape, names["labels"].dtype) == ((16,), torch.int64)
    assert len(list(Path().glob("shapes@*.png"))) == 1


def test_the_readme_shows_what_init_writes_and_trains_on_a_view_of_it(reader):
    for split, numbers in (("train", range(70)), ("test", range(70, 74))):
        for number in numbers:
            folder = Path("data/pets", split, ("cat", "dog")[number % 2])
            folder.mkdir(parents=True, exist_ok=True)
            side = 63 if number < 3 else 64
            Image.new("RGB", (80, side), (number, 0, 0)).save(folder / f"{number}.png")
    shutil.copy("data/pets/train/cat/10.png", "data/pets/train/cat/copy.png")
    reader.shardyard("init", "data/pets")
    shown = blocks_of(PAGES[0], "yaml")[0].text
    without_view = yaml.safe_load(shown)
    del without_view["datasets"]["clean"]
    assert yaml.safe_load(Path("shardyard.yaml").read_text()) == without_view
    Path("shardyard.yaml").write_text(shown)
    reader.shardyard("build")
    assert counts("clean") == {"train": 67, "test": 4}
    names = reader.follow(PAGES[0]).names
    assert names["images"].shape == (64, 3, 224, 224)
    assert json.loads(json.dumps(names["state"])) == names["state"]
