"""Bad data is never published, nothing is lost, and any process may be killed."""

import json
import os
import resource
import shutil
import signal
import subprocess

import psutil
import pytest

from shardyard_assets.building.build import Build
from shardyard_assets.catalog import load_catalog
from shardyard_assets.progress import Progress
from tests.helpers import SHARDYARD, Project, is_running, wait_for, write_classes, write_image


def truncate(path):
    os.truncate(path, path.stat().st_size - 60)


def start(project):
    [dataset] = load_catalog(project.catalog).select()
    return Build(dataset, Progress())


def finish(build):
    list(build.shards())
    return build.release(build.check())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: truncate(data / "train/dog/004.jpg"), ["dog/004.jpg", "max_rejected"]),
        (lambda data: (data / "train/cat/empty.JPG").touch(), ["cat/empty.JPG", "empty"]),
        (lambda data: (data / "train/bird").mkdir(), ["train/bird", "holds no images"]),
        (lambda data: shutil.rmtree(data), ["data/train", "does not exist"]),
        (lambda data: [shutil.rmtree(each) for each in data.glob("train/*")], ["data/train"]),
    ],
)
def test_bad_input_gives_one_message_and_keeps_the_release(project, spoil, words):
    version = project.with_pets().build()["version"]
    samples = project.samples()
    spoil(project.data)
    result = project.try_build()
    assert result.status == 1
    assert result.err.count("error:") == 1
    assert all(word in result.err for word in words), result.err
    assert (result.json["pets"]["published"], result.json["pets"]["version"]) == (False, None)
    assert (project.release().manifest.version, project.samples()) == (version, samples)


def test_a_larger_budget_publishes_without_rebuilding_and_lists_the_reject(project):
    truncate(project.with_pets().data / "train/dog/004.jpg")
    assert project.try_build().json["pets"]["rejected"] == 1
    assert "dog/004.jpg" in project.run("status").out
    project.set_pets(checks={"max_rejected": 0.049})
    assert project.try_build().status == 1
    project.set_pets(checks={"max_rejected": "5%"})
    report = project.build()
    assert (report["built"], report["samples"], report["rejected"]) == (0, 19, 1)
    assert list(project.rejects()) == ["dog/004.jpg"]
    assert "dog/004" not in project.samples()


def test_a_split_of_only_rejects_is_no_release(project):
    project.with_pets(each=2, splits=["train", "val"], checks={"max_rejected": 1})
    for path in project.data.glob("val/*/*"):
        path.write_bytes(b"no image")
    result = project.try_build()
    assert result.status == 1
    assert "Every sample of the split 'val' is rejected" in result.err


@pytest.mark.parametrize(("mode", "status"), [("warn", 0), ("error", 1), ("off", 0)])
def test_leakage_is_found_by_content(project, mode, status):
    project.with_pets(splits=["train", "test"], checks={"leakage": mode})
    shutil.copy(project.data / "train/cat/003.jpg", project.data / "test/dog/other.jpg")
    result = project.try_build()
    assert result.status == status
    assert ("'cat/003' in train equals 'dog/other' in test" in result.err) == (mode != "off")


def test_a_source_that_fails_for_two_shards_is_repaired_by_the_next_build(project):
    build = start(project.with_pets(engine={"kind": "inline"}))
    gone = [shard.part.inputs[0].file.path for shard in build.plan.shards[1:3]]
    for path in gone:
        os.rename(path, path + ".away")
    report = finish(build)
    assert (report.failed, report.published) == (2, False)
    assert all(path in report.errors[0] for path in gone)
    for path in gone:
        os.rename(path + ".away", path)
    again = project.build()
    assert (again["built"], again["reused"], again["samples"]) == (2, report.built, 20)


def test_a_file_that_changes_after_the_plan_is_not_stored_under_its_old_hash(project):
    path = write_image(project.with_pets().data / "train/cat/x.bmp", seed=1)
    project.build()
    project.set_pets(revision=1, engine={"kind": "inline"})
    build = start(project)
    write_image(path, seed=2)
    report = finish(build)
    assert (report.failed, report.published) == (1, False)
    assert "x.bmp changed while it was being read" in report.errors[0]


def test_a_slow_build_does_not_replace_a_newer_release(project):
    slow = start(project.with_pets(engine={"kind": "inline"}))
    write_image(project.data / "train/cat/new.jpg")
    newer = project.build()["version"]
    report = finish(slow)
    assert not report.published
    assert "Another command moved `latest`" in report.warnings[0]
    assert project.release().manifest.version == newer
    assert project.release(f"pets@{report.version}").split("train").samples == 20


def test_two_first_builds_at_once_both_end_well(project):
    project.with_pets(each=30)
    builds = [project.spawn("build", "--json", "--engine", "inline") for _ in range(2)]
    outputs = [build.communicate() for build in builds]
    assert [build.returncode for build in builds] == [0, 0], outputs
    versions = {json.loads(out)["datasets"]["pets"]["version"] for out, _ in outputs}
    assert versions == {project.release().manifest.version}
    assert len(project.samples()) == 60


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGKILL, ["--no-dagster"]), (signal.SIGINT, [])]
)
def test_a_stopped_build_leaves_no_worker_and_the_next_does_the_rest(
    project, tmp_path, number, options
):
    project.with_pets(each=150, params={"max_count": 3})
    build = project.spawn("build", "--workers", "2", *options)
    wait_for(lambda: len(list(project.store.glob("datasets/pets/records/*/*.json"))) > 2)
    workers = psutil.Process(build.pid).children(recursive=True)
    build.send_signal(number)
    _, err = build.communicate()
    assert build.returncode == (130 if number == signal.SIGINT else -number), err
    assert "Traceback" not in err
    assert workers
    wait_for(lambda: not any(map(is_running, workers)), 10)
    done = len(list(project.store.glob("datasets/pets/records/*/*.json")))
    report = project.build()
    assert report["reused"] == done
    assert report["built"] > 0
    assert list((project.store / "scratch").iterdir()) == []
    unbroken = Project(tmp_path / "unbroken")
    unbroken.set_pets(source=f"{project.data}/train", params={"max_count": 3})
    assert unbroken.build()["version"] == report["version"]


def build_on_a_mount(project, mount, *steps):
    """Run shell `steps` with a private mount on the store. Each `build` prints its status."""
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("this system allows no private mounts")
    project.store.mkdir(exist_ok=True)
    build = f'build() {{ {SHARDYARD} build --no-dagster --engine inline >&2; echo "$?"; }}'
    script = "\n".join(["set -u", build, f"{mount} || exit", *steps])
    command = ["unshare", "-rm", "sh", "-c", script]
    return subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)


def test_a_full_store(project):
    project.with_pets(each=3)
    write_image(project.root / "large.png", size=(700, 700))
    done = build_on_a_mount(
        project,
        "mount -t tmpfs -o size=1m none store",
        "build; cp -r store before; cp large.png data/train/cat; build",
        "diff -r before/datasets/pets/pointers store/datasets/pets/pointers",
        "diff -r before/datasets/pets/shards store/datasets/pets/shards | grep -v 'Only in store'",
        "ls store/scratch",
        "mount -t tmpfs -o remount,size=8m none store; build",
    )
    assert done.stdout.split() == ["0", "1", "0"]
    assert done.stderr.count("error:") == 1
    assert f"Cannot write to {project.store}: No space left on device. Free some" in done.stderr


def test_a_read_only_store(project):
    version = project.with_pets().build()["version"]
    write_image(project.data / "train/cat/new.jpg")
    mount = "mount --bind store store && mount -o remount,bind,ro store"
    done = build_on_a_mount(project, mount, "build", f"{SHARDYARD} plan >&2; echo $?")
    assert done.stdout.split() == ["1", "0"]
    assert done.stderr.count("error:") == 1
    assert f"Cannot write to {project.store}: Read-only file system" in done.stderr
    assert project.release().manifest.version == version


def test_a_write_that_fails_in_every_shard_is_told_once(project):
    write_classes(project.data / "train")
    project.set_pets()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # noqa: E731
    build = project.spawn("build", "--no-dagster", preexec_fn=limit)
    _, err = build.communicate()
    assert build.returncode == 1
    assert err.count("File too large") == 1
    assert not list(project.store.glob("datasets/pets/records/*/*"))


def test_a_full_disk_under_dagsters_history(project):
    project.with_pets(each=2)
    build = f"DAGSTER_HOME=$PWD/store/home {SHARDYARD} build --engine inline >&2; echo $?"
    done = build_on_a_mount(project, "mount -t tmpfs -o size=200k none store", build)
    assert (done.stdout.split(), done.stderr.count("\n")) == (["1"], 1), done.stderr
    assert "Cannot keep Dagster's history" in done.stderr


def test_a_file_purged_from_an_unpacked_source_is_unpacked_again(project):
    shutil.make_archive(project.with_pets().root / "pets", "zip", project.data / "train")
    project.set_pets(source="pets.zip")
    version = project.build()["version"]
    max(project.store.glob("datasets/pets/unpacked/*/**/*.jpg")).unlink()
    assert project.build()["version"] == version


def test_a_store_inside_the_source_is_no_class(project):
    write_classes(project.root)
    project.set_pets(source=".")
    assert project.build()["samples"] == project.build()["samples"] == 20


def test_status_tells_of_a_source_that_could_not_be_listed(project):
    project.with_pets().build()
    shutil.rmtree(project.data)
    project.try_build()
    assert "does not exist" in project.run("status").out
