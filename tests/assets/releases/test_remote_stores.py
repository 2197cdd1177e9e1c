"""The commands on releases, where the store is on S3 or a web server."""

from tests.assets.counting import tar_bytes
from tests.assets.releases.history import (
    ahead,
    collect_all,
    done,
    flip,
    set_web,
    start,
    with_releases,
)
from tests.helpers import Project
from tests.servers.web import serving


def test_all_of_it_on_s3(tmp_path, bucket):
    project = Project(tmp_path / "project", store=bucket.url)
    first, second, third = with_releases(project, 3)
    release = project.release("web")
    name = release.dataset.shard_file(release.split("train").shards[0], "data.tar")
    intact = bucket.get(name)
    bucket.proxy.fail_next("damage", where="data.tar")
    done(project, "verify", "web")
    bucket.put(name, intact[::-1])
    assert name in project.run("verify", "web").err
    assert (project.build()["built"], bucket.get(name)) == (1, intact)

    assert done(project, "diff", f"web@{first}", "web")["splits"]["train"]["changed"]["count"] == 2
    done(project, "rollback", "web")
    done(project, "tag", "web", "v1")
    assert ahead(project).state == "rolled_back"
    with start(project):
        assert list(collect_all(project)["busy"]) == ["web"]
    assert collect_all(project)["datasets"]["web"]["removed"] == [first]
    assert sum(name.endswith("data.tar") for name in bucket.names()) == 2
    assert not [name for name in bucket.names() if name.startswith("leases/")]
    for version in (second, third):
        done(project, "verify", f"web@{version}")


def test_a_plan_on_s3_asks_once_for_each_shard(tmp_path, bucket):
    local = set_web(Project(tmp_path / "project"))
    local.data.mkdir()
    for number in range(70):
        (local.data / f"{number:03d}.tar").write_bytes(tar_bytes(number))
    local.build()
    lost = local.shard_files("web", name="index.arrow")[5]
    lost.unlink()
    remote = set_web(Project(local.root, store=bucket.upload(local.store)))
    assert list(remote.stale()) == [lost.parent.name.partition(".")[0]]
    assert len(bucket.proxy.requests) < 70 + 20


def test_a_web_store_is_verified_and_compared_but_not_changed(project, tmp_path):
    first, second = with_releases(project, 2)
    flip(project.shard_files("web", name="index.arrow")[0])
    with serving(project.store) as url:
        remote = set_web(Project(tmp_path / "reader", store=url))
        assert done(remote, "verify", f"web@{first[:6]}")["datasets"]["web"]["ok"]
        assert "could not be marked" in remote.run("verify", "web").err
        assert not done(remote, "diff", f"web@{first}", "web")["same"]
        releases = done(remote, "status")["datasets"]["web"]["releases"]
        assert [each["version"] for each in releases] == [second, first]
        for call in (["tag", "web", "v1"], ["rollback", "web"], ["gc"], ["verify", "nope"]):
            assert remote.run(*call).err.count("error:") == 1
