"""Building into a real S3 server, copying between stores, and a web server as a store."""

import json
import os
import shutil
from contextlib import closing
from unittest import mock

import pytest

from shardyard_loaders import Images
from tests.assets.inputs.downloads.server import Server
from tests.every_recipe import DATASETS, with_every_recipe
from tests.helpers import Project, run_cli, write_image
from tests.loaders.data import write_tars
from tests.servers.bucket import own_bucket
from tests.servers.minio import SECRET
from tests.servers.web import serving


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def is_content(name):
    return "/shards/" in name or name.startswith("datasets/ocean/arrays/")


def succeed(project, *arguments):
    result = project.run(*arguments)
    assert result.status == 0, result.out + result.err
    return result


def build_all(project):
    return succeed(project, "build", "--json", "--no-dagster", "--engine", "inline").json


def beside(project, store):
    """The same sources, with a catalog that names another store."""
    other = Project(project.root, store=store)
    other.catalog = project.root / "other.yaml"
    other.write_catalog(**DATASETS)
    return other


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    project = with_every_recipe(Project(tmp_path_factory.mktemp("disk")))
    project.reports = build_all(project)
    return project


@pytest.fixture(scope="module")
def in_s3(on_disk, s3_endpoint):
    """Built through a proxy that fails one request in twenty."""
    with own_bucket(s3_endpoint) as bucket:
        project = beside(on_disk, bucket.url)
        project.catalog = project.catalog.rename(project.root / "s3.yaml")
        bucket.proxy.fail_at_random(0.05, ["429", "503", "drop", "cut", "lose"])
        project.reports, project.bucket = build_all(project), bucket
        assert sum(bool(seen.fault) for seen in bucket.proxy.requests) > 10
        bucket.proxy.fail_next()
        yield project


def test_every_recipe_builds_the_same_version_and_bytes_as_on_disk(on_disk, in_s3):
    assert in_s3.reports == on_disk.reports
    expected = {n: data for n, data in files_under(on_disk.store).items() if is_content(n)}
    assert {n: in_s3.bucket.get(n) for n in filter(is_content, in_s3.bucket.names())} == expected


def test_another_machine_finds_nothing_to_build_and_reads_no_shard(in_s3, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDYARD_CACHE", str(tmp_path))
    in_s3.bucket.proxy.requests.clear()
    reports = build_all(in_s3)
    assert {name: each["built"] for name, each in reports.items()} == dict.fromkeys(DATASETS, 0)
    assert not [
        s for s in in_s3.bucket.proxy.requests if s.path.endswith("data.tar") and s.sent > 1
    ]


@pytest.mark.parametrize("name", ["pets", "moves", "ocean"])
def test_exports_equal_those_from_disk(on_disk, in_s3, tmp_path, name):
    in_s3.bucket.proxy.fail_next("damage", where="/shards/")
    succeed(in_s3, "export", name, tmp_path / "remote")
    succeed(on_disk, "export", name, tmp_path / "local")
    assert files_under(tmp_path / "remote") == files_under(tmp_path / "local") != {}


def test_commands_that_report_say_the_same_as_on_disk(on_disk, in_s3, tmp_path):
    for command in (
        ["plan"],
        ["diff", "pets", "pets"],
        ["verify", "ocean"],
        ["verify", "kept"],
        ["fetch"],
    ):
        assert succeed(in_s3, *command, "--json").out == succeed(on_disk, *command, "--json").out
    for name in DATASETS:
        for project, file in ((in_s3, "remote.png"), (on_disk, "local.png")):
            succeed(project, "show", name, "--output", tmp_path / file)
        assert (tmp_path / "remote.png").read_bytes() == (tmp_path / "local.png").read_bytes()


def test_a_build_through_dagster_repairs_a_lost_shard_and_shows_no_secret(bucket, tmp_path):
    project = Project(tmp_path, store=bucket.url).with_pets()
    first = project.build()
    bucket.delete(lost := next(name for name in bucket.names() if name.endswith("data.tar")))
    result = succeed(project, "build", "--json", "--engine", "inline")
    assert (result.json["pets"]["built"], result.json["pets"]["version"]) == (1, first["version"])
    assert lost in bucket.names()
    written = [*files_under(tmp_path).values(), *map(bucket.get, bucket.names())]
    assert any(bucket.url.encode() in data for data in written)  # Dagster's history is among them
    assert not any(word in data for data in written for word in (SECRET.encode(), b"X-Amz-Sig"))


def test_two_builds_at_once_both_end_well(bucket, tmp_path):
    project = Project(tmp_path, store=bucket.url).with_pets(each=20)
    options = ("build", "--json", "--no-dagster", "--engine", "inline")
    outputs = [each.communicate() for each in [project.spawn(*options) for _ in range(2)]]
    reports = [json.loads(out)["datasets"]["pets"] for out, _ in outputs]
    assert [each["published"] for each in reports] == [True, True], outputs
    assert reports[0]["version"] == reports[1]["version"]
    assert sum("/pointers/0" in name for name in bucket.names()) == 1
    succeed(project, "verify", "pets")


@pytest.mark.parametrize("source", ["the bucket", "a web server"])
def test_tars_from_a_url_are_readable_on_a_machine_that_did_not_build(bucket, tmp_path, source):
    tars = write_tars(tmp_path / "tars", [2, 3])
    project = Project(tmp_path / "project", store=f"{bucket.url}/store")
    with closing(Server()) as server:
        server.files = {f"/{name}": data for name, data in files_under(tars).items()}
        names = ",".join(sorted(path.stem for path in tars.iterdir()))
        url = (
            bucket.upload(tars, "tars")
            if source == "the bucket"
            else f"{server.url}/{{{names}}}.tar"
        )
        project.write_catalog(web={"recipe": "tars", "source": url})
        version = project.build()["version"]
    project.write_catalog(web={"recipe": "tars", "source": str(tars)})
    assert sum("store/downloads/" in name for name in bucket.names()) == 2 * (
        source != "the bucket"
    )
    with mock.patch.dict(os.environ, SHARDYARD_CACHE=str(tmp_path / "other")):
        succeed(project, "verify", "web")
        found, expected = Images("web", store=project.store), Images(tars)
        assert [found[n]["image"].tolist() for n in range(5)] == [
            expected[n]["image"].tolist() for n in range(5)
        ]
    local = Project(tmp_path / "local")
    local.write_catalog(web={"recipe": "tars", "source": str(tars)})
    assert local.build()["version"] == version


def test_wrong_credentials_are_one_message(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone-else")
    project = Project(tmp_path, store=bucket.url).with_pets()
    for command in (["build"], ["plan"], ["status"], ["gc"], ["verify", "pets"], ["show", "pets"]):
        result = project.run(*command)
        assert (result.status, result.err.count("InvalidAccessKeyId")) == (1, 1), result.err
        assert f"{bucket.url} refuses" in result.err


def test_a_copy_of_any_recipe_is_whole_and_a_build_reuses_it(on_disk, in_s3, tmp_path):
    staged = beside(on_disk, tmp_path / "fast")
    in_s3.bucket.proxy.fail_next("damage", "cut", where="/shards/")
    for name in DATASETS:
        succeed(in_s3, "copy", name, staged.store)
        succeed(staged, "verify", name)
    found, expected = files_under(staged.store), files_under(on_disk.store)
    assert {n: found[n] for n in filter(is_content, found)} == {
        n: expected[n] for n in filter(is_content, expected)
    }
    indexed = {data for name, data in found.items() if name.startswith("downloads/")}
    assert indexed == set(files_under(on_disk.data / "web").values())
    assert not any(each["built"] for each in build_all(staged).values())


def test_a_copy_resumes_and_sends_only_what_is_missing(project, bucket):
    project.with_pets().build()
    files = {name for name in files_under(project.store) if "/shards/" in name}
    refused = sorted(files)[-1]
    bucket.proxy.fault = lambda s: "403" if s.method == "PUT" and refused in s.path else None
    assert project.run("copy", "pets", bucket.url).status == 1
    arrived = set(bucket.names())
    assert arrived & files
    assert not [name for name in arrived if "/releases/" in name or "/pointers/" in name]

    def copy():
        bucket.proxy.requests.clear()
        report = succeed(project, "copy", "pets", bucket.url, "--json").json["pets"]
        puts = [s.path for s in bucket.proxy.requests if s.method == "PUT" and "/shards/" in s.path]
        assert (report["sent"], report["is_latest"]) == (len(puts), True)
        return {path.partition(f"{bucket.prefix}/")[2] for path in puts}

    bucket.proxy.fail_next()
    assert copy() == files - arrived
    assert copy() == set()
    write_image(project.data / "train/cat/003.jpg", seed=1)
    project.build()
    changed = {name for name in files_under(project.store) if "/shards/" in name} - files
    assert copy() == changed != set()


def test_a_copy_refuses_damaged_bytes_and_mends_what_verify_found(project, tmp_path):
    project.with_pets().build()
    target = Project(tmp_path / "target").with_pets()
    good = (tar := project.shard_files()[0]).read_bytes()
    tar.write_bytes(good[::-1])
    result = project.run("copy", "pets", target.store)
    assert (result.status, f"{tar} does not match" in result.err) == (1, True), result.err
    assert good[::-1] not in files_under(target.store).values()
    tar.write_bytes(good)
    succeed(project, "copy", "pets", target.store)
    target.shard_files()[0].write_bytes(good[::-1])
    assert target.run("verify", "pets").status == 1
    succeed(project, "copy", "pets", target.store)
    assert (target.shard_files()[0].read_bytes(), target.stale()) == (good, {})


def test_the_same_ref_names_the_release_in_the_target(project, tmp_path):
    old = project.with_pets().build()["version"]
    succeed(project, "tag", "pets", "paper")
    write_image(project.data / "train/cat/new.jpg")
    new = project.build()["version"]
    target = Project(tmp_path / "target").with_pets()
    succeed(project, "copy", "pets", target.store)
    assert "`latest` is another" in succeed(project, "copy", "pets@paper", target.store).out
    assert [target.release(ref).manifest.version for ref in ("pets", "pets@paper")] == [new, old]
    succeed(project, "tag", "pets", "best")
    succeed(target, "tag", "pets@paper", "best")
    result = project.run("copy", "pets@best", target.store)
    assert (result.status, target.release("pets@best").manifest.version) == (2, old)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_is_a_read_only_store(project, tmp_path, monkeypatch, ranges):
    version = project.with_pets().build()["version"]
    shutil.copytree(project.store, tmp_path / "www")
    with serving(tmp_path / "www", ranges) as url:
        web = Project(project.root, store=url.replace("://", "://me:hush@") + "?token=hush")
        web.set_pets()
        results = [
            succeed(web, *command)
            for command in (
                ["status"],
                ["verify", f"pets@{version[:5]}"],
                ["diff", "pets", f"pets@{version}"],
                ["show", "pets", "--output", tmp_path / "pets.png"],
                ["export", "pets", tmp_path / "out"],
            )
        ]
        for command in (["build"], ["tag", "pets", "mine"], ["gc"]):
            results.append(refusal := web.run(*command))
            assert (refusal.status, "is a web server" in refusal.err) == (1, True), refusal.err
        monkeypatch.setenv("SHARDYARD_STORE", web.store)
        results.append(run_cli("copy", "pets", tmp_path / "copy"))
    assert not [each for each in results if "hush" in each.out + each.err]
    assert Project(tmp_path, store=tmp_path / "copy").samples() == project.samples()
    assert files_under(tmp_path / "www") == files_under(project.store)
