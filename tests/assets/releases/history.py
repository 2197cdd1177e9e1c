"""A store with a few releases behind it, and ways to harm it."""

import gzip
import hashlib
import json
import os
import time

from shardyard_assets.building.build import Build
from shardyard_assets.catalog import load_catalog
from shardyard_assets.planning.dry_run import dry_plan
from shardyard_assets.progress import Progress
from shardyard_assets.releases.outlook import outlook
from shardyard_store.releases.store import Store
from tests.assets.counting import tar_bytes, write_tars

DAY = 86400


def set_web(project, source="data", **keys):
    """A `tars` dataset, the quickest to build."""
    entry = {"recipe": "tars", "source": source, "params": {"members": ["txt"]}}
    project.write_catalog(web=entry | {"engine": {"kind": "inline"}} | keys)
    return project


def with_releases(project, count):
    """Three tars, of which the first differs in each release. Returns the versions."""
    write_tars(project.data, 3)
    set_web(project)
    return [change(project, number) for number in range(count)]


def edit(project, number):
    """Compressed, so that each release holds its own copy of it."""
    (project.data / "000.tar").write_bytes(gzip.compress(tar_bytes(0, words=10 + number), mtime=0))


def change(project, number):
    edit(project, number)
    return project.build()["version"]


def done(project, *arguments):
    result = project.run(*arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def refused(project, *arguments, status):
    """The one message of a command that fails and changes nothing."""
    before = contents(project.store)
    result = project.run(*arguments)
    assert (result.status, result.out, result.err.count("error:")) == (status, "", 1), result.err
    assert contents(project.store) == before
    return " ".join(result.err.split())


def collect_all(project):
    return done(project, "gc", "--keep", 0, "--grace", 0)


def latest(project, name="web"):
    return project.release(name).manifest.version


def start(project):
    [dataset] = load_catalog(project.catalog).select()
    return Build(dataset, Progress())


def ahead(project):
    [dataset] = load_catalog(project.catalog).select()
    return outlook(dry_plan(dataset, Progress()), Store(dataset.store).dataset(dataset.name))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder).as_posix(): hashlib.md5(p.read_bytes()).digest() for p in files}


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def age(folder, seconds):
    """As if that much time had passed."""
    for path in [folder, *folder.rglob("*")]:
        then = min(path.lstat().st_mtime, time.time()) - seconds
        os.utime(path, (then, then), follow_symlinks=False)


def own_file(project, version, name="index.arrow"):
    """A file of the shard that this release shares with no other."""
    release = project.release(f"web@{version}")
    return release.dataset.shard_path(release.split("train").shards[0], name)
