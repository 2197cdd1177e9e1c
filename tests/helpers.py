"""A project on disk as a user would have it, and synthetic images to fill it with."""

import io
import json
import subprocess
import sys
import time
import zlib
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import yaml
from PIL import Image

from shardyard.cli import main
from shardyard_store.releases.release import open_release
from tests.servers.ports import free_port as free_port

SHARDYARD = str(Path(sys.executable).with_name("shardyard"))
REPOSITORY = Path(__file__).parent.parent


def write_image(path, size=(24, 16), seed=None):
    """Write a noise image, seeded by `seed` or else by the last three parts of the path."""
    seed = zlib.crc32(ascii(path.parts[-3:]).encode()) if seed is None else seed
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_classes(folder, classes=("cat", "dog"), each=10, suffix="jpg"):
    for name in classes:
        for number in range(each):
            write_image(folder / name / f"{number:03d}.{suffix}")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=120, every=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(every)
    return value


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)["datasets"]


def run_cli(*arguments):
    """Run the command in this process, which saves the imports."""
    out, err = io.StringIO(), io.StringIO()
    argv = ["shardyard", *map(str, arguments)]
    with mock.patch("sys.argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Result(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command returned without exiting")


class Project:
    def __init__(self, root, store=None):
        """Pass a URL as `store` for a store that is not beside the catalog."""
        root.mkdir(parents=True, exist_ok=True)
        self.root = root
        self.catalog = root / "shardyard.yaml"
        self.store = store or root / "store"
        self.data = root / "data"

    def write_catalog(self, **datasets):
        top = {} if self.store == self.root / "store" else {"store": str(self.store)}
        self.catalog.write_text(yaml.safe_dump(top | {"datasets": datasets}, sort_keys=False))

    def with_pets(self, each=10, splits=("train",), **keys):
        """Add a dataset of `cat` and `dog` class folders, with small shards."""
        for split in splits:
            write_classes(self.data / split, each=each)
        self.set_pets(splits, **keys)
        return self

    def set_pets(self, splits=("train",), **keys):
        entry = {"recipe": "images", "source": "data/{split}", "splits": list(splits)}
        self.write_catalog(pets=entry | {"params": {"max_count": 6}} | keys)

    def run(self, *arguments):
        return run_cli(*arguments, "--catalog", self.catalog)

    def spawn(self, *arguments, **options):
        """Start the real command, in a process group of its own as a shell would."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [SHARDYARD, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.root, process_group=0, **pipes | options)

    def try_build(self, *arguments):
        return self.run("build", "--json", "--no-dagster", "--engine", "inline", *arguments)

    def build(self, *arguments):
        """Build the catalog's one dataset, or the one that is named. Returns its report."""
        result = self.try_build(*arguments)
        assert result.status == 0, result.err
        [report] = result.json.values()
        return report

    def stale(self):
        result = self.run("plan", "--json")
        assert result.status == 0, result.err
        [plan] = result.json.values()
        return plan["stale"]

    def release(self, ref="pets"):
        return open_release(ref, self.store)

    def shard_files(self, ref="pets", split="train", name="data.tar"):
        release = self.release(ref)
        return [release.dataset.shard_path(shard, name) for shard in release.split(split).shards]

    def samples(self, ref="pets", split="train"):
        """Read the release with the `webdataset` library. Return its samples by key."""
        import webdataset

        tars = list(map(str, self.shard_files(ref, split)))
        found = list(webdataset.WebDataset(tars, shardshuffle=False, empty_check=False))
        by_key = {s["__key__"]: {k: v for k, v in s.items() if k[:2] != "__"} for s in found}
        assert len(by_key) == len(found)
        return by_key

    def rejects(self, name="pets"):
        """The last build's reject reasons by source, whether it was published or not."""
        status = self.run("status", "--json").json[name]
        rejects = (status["failed_build"] or status)["rejects"]
        return {each["source"]: each["reason"] for each in rejects}
