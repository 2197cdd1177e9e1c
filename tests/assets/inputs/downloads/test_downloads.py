"""Datasets whose sources lie at URLs."""

import hashlib
import shutil

import pytest

from tests.assets.counting import set_words, tar_bytes, word_counts, write_tars
from tests.helpers import Project, write_classes


@pytest.fixture
def words(project, server):
    server.files |= {f"/data/{number:03d}.tar": tar_bytes(number) for number in range(5)}
    return set_words(project, server.url + "/data/{000..004}.tar")


def test_a_range_gives_the_version_of_the_same_tars_on_disk(words, server, tmp_path):
    assert len(words.stale()) == 5
    assert server.requests == []
    local = set_words(Project(tmp_path / "local"))
    write_tars(local.data, 5)
    assert words.build() == local.build()


def test_nothing_is_downloaded_twice(words, server):
    words.build()
    set_words(words, server.url + "/data/{000..004}.tar", revision=2)
    assert words.build()["built"] == 5
    shutil.rmtree(words.store / "downloads/files")
    assert words.build()["built"] == 0
    assert len(server.gets()) == 5


def test_data_replaced_at_its_url_is_rebuilt_and_the_old_release_stays(words, server):
    first = words.build()["version"]
    server.files["/data/003.tar"] = tar_bytes(3, words=7)
    assert list(words.stale().values()) == [
        f"{server.url}/data/003.tar has changed, or is not downloaded"
    ]
    assert len(server.gets()) == 5
    assert words.build()["built"] == 1
    assert word_counts(words) == {f"{n}{s}": 7 if n == 3 else 3 for n in range(5) for s in "ab"}
    assert words.release(f"words@{first}").split("train").samples == 10


def test_a_new_etag_on_the_same_bytes_rebuilds_nothing(words, server):
    first = words.build()
    server.etags = False
    assert words.build() == first | {"built": 0, "reused": 5}
    assert len(list(words.store.glob("downloads/files/*/*"))) == 5


def test_missing_tars_are_errors_and_the_next_build_repairs_only_those(words, server):
    gone = {path: server.files.pop(path) for path in ("/data/001.tar", "/data/003.tar")}
    result = words.try_build()
    assert result.status == 1
    assert all(f"{path} does not exist" in result.err for path in gone)
    assert {key: result.json["words"][key] for key in ("published", "built", "failed")} == {
        "published": False,
        "built": 3,
        "failed": 2,
    }
    server.files |= gone
    assert words.build()["built"] == 2
    del server.files["/data/004.tar"]
    assert words.try_build().status == 1


def test_fetch_then_build_offline(words, server):
    result = words.try_build("--offline")
    assert (result.status, server.requests) == (1, [])
    assert "shardyard fetch" in result.err
    assert "downloaded 5 files" in words.run("fetch").out
    assert not list(words.store.glob("datasets/words/shards"))
    server.requests.clear()
    assert (words.build("--offline")["samples"], server.requests) == (10, [])


def test_a_damaged_download_is_fetched_again(words, server):
    words.run("fetch")
    path = next(words.store.glob("downloads/files/*/*"))
    path.write_bytes(path.read_bytes().replace(b" word", b"_word"))
    words.build()
    assert (set(word_counts(words).values()), len(server.gets())) == ({3}, 6)


def test_a_task_downloads_only_its_share(words, server):
    assert words.build("--task", "1/2")["built"] == 2
    assert sorted(each.path for each in server.gets()) == ["/data/001.tar", "/data/003.tar"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_asks_for_a_token_and_spares_the_server(project, server, status):
    server.intercept = lambda handler: handler.reply(status)
    result = set_words(project, server.url + "/{000..499}.tar").try_build()
    assert result.status == 1
    assert f"answers {status}: a token is needed, or a licence" in result.err
    assert len(server.requests) < 40


def test_no_secret_reaches_the_store_the_history_or_the_terminal(words, server, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-token")
    url = server.url.replace("//", "//user:secret-word@") + "/data/{000..001}.tar?sig=secret-sig"
    set_words(words, url, storage_options={"token": "${TOKEN}"})
    results = [words.run("build", "--engine", "inline"), words.run("status", "--json")]
    assert {each.query for each in server.requests} == {"sig=secret-sig"}
    server.intercept = lambda handler: handler.reply(401)
    results += [words.run("build"), words.run("plan")]
    server.close()
    results += [words.run("fetch")]
    assert [result.status for result in results] == [0, 0, 1, 0, 1]
    assert "secret" not in str(results)
    files = [path for path in words.root.rglob("*") if path.is_file() and path != words.catalog]
    assert [path for path in files if b"secret-" in path.read_bytes()] == []


def test_a_file_of_urls_and_two_datasets_share_their_downloads(words, server):
    first = words.build()
    lines = [
        f"{hashlib.sha256(data).hexdigest()}  {server.url}{at}" for at, data in server.files.items()
    ]
    (words.root / "urls.txt").write_text("\r\n".join(["# the corpus", *reversed(lines), ""]))
    entry = {"recipe": "records", "source": "urls.txt", "params": {"function": "counter:count"}}
    words.write_catalog(listed=entry)
    assert (words.build(), len(server.gets())) == (first, 5)


def test_http_cannot_glob(project, server):
    result = set_words(project, server.url + "/*.tar").try_build()
    assert result.status == 2
    assert "Write a range" in result.err


def test_an_archive_of_images_is_pending_until_a_build_downloads_it(project, server, tmp_path):
    write_classes(tmp_path / "pets", each=3)
    with open(shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "pets"), "rb") as archive:
        server.files["/pets.zip"] = archive.read()
    project.set_pets(source=f"{server.url}/pets.zip")
    assert (list(project.stale()), server.gets()) == (["pending"], [])
    first = project.build()
    assert project.samples()["dog/002"]["jpg"] == (tmp_path / "pets/dog/002.jpg").read_bytes()
    assert project.stale() == {}
    assert project.build("--offline") == first | {"built": 0, "reused": first["built"]}
    assert len(server.gets()) == 1


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/{000..002}.tar"])
def test_fsspec_folders_globs_and_ranges(project, tmp_path, pattern):
    write_tars(project.data, 3)
    (project.data / "README.md").touch()
    (project.data / "._000.tar").touch()
    local = set_words(Project(tmp_path / "local"), str(project.data)).build()
    assert set_words(project, f"file://{project.data}{pattern}").build() == local
    assert project.run("fetch", "--json").json["words"]["files"] == 0
    (project.data / "001.tar").write_bytes(tar_bytes(1, words=5))
    assert (project.build()["built"], word_counts(project)["1a"]) == (1, 5)


def test_fsspec_class_folders_and_wrong_urls(project, tmp_path):
    local = Project(tmp_path / "local").with_pets()
    project.set_pets(source=f"file://{local.data}/{{split}}")
    assert project.build() == local.build()
    for source, status, message in (
        (f"file://{local.data}/{{0..1}}.tar", 1, "0.tar, which is not there"),
        ("nonsense://bucket/x", 2, "Cannot read nonsense:// URLs"),
    ):
        result = set_words(project, source).try_build()
        assert result.status == status
        assert message in result.err


def test_old_bytes_from_a_lagging_cache_are_not_kept_for_the_new_etag(words, server):
    server.files["/data/003.tar"] = tar_bytes(3, words=7)
    server.intercept = lambda h: (
        h.command == "GET" and "003" in h.path and h.serve(data=tar_bytes(3))
    )
    words.build()
    server.intercept = lambda handler: False
    assert (words.build()["built"], word_counts(words)["3a"]) == (1, 7)


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_half_failed_fetch_gives_no_mixture_offline(words, server, method):
    version = words.build()["version"]
    server.files |= {f"/data/{number:03d}.tar": tar_bytes(number, words=7) for number in range(5)}
    server.intercept = lambda h: h.command == method and "003" in h.path and h.reply(503)
    assert (words.run("fetch").status, words.try_build("--offline").status) == (1, 1)
    assert words.release("words").manifest.version == version
    server.intercept = lambda handler: False
    words.run("fetch")
    words.build("--offline")
    assert set(word_counts(words).values()) == {7}


def test_offline_tells_urls_apart_by_their_queries(words, server):
    set_words(words, f"{server.url}/data/000.tar?id=1").build()
    result = set_words(words, f"{server.url}/data/000.tar?id=2").try_build("--offline")
    assert "has not been fetched" in result.err


def test_a_tars_release_gets_its_deleted_downloads_back(words, server):
    words.write_catalog(web={"recipe": "tars", "source": server.url + "/data/{000..001}.tar"})
    first = words.build()
    shutil.rmtree(words.store / "downloads/files")
    assert words.build() == first | {"built": 0, "reused": 2}
    assert len(list(words.store.glob("downloads/files/*/*"))) == 2


def test_netrc_does_not_replace_the_token(words, server, monkeypatch):
    (words.root / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(words.root / "netrc"))
    set_words(words, f"{server.url}/data/000.tar", storage_options={"token": "mine"}).run("fetch")
    assert {each.headers["Authorization"] for each in server.requests} == {"Bearer mine"}


@pytest.mark.parametrize(
    ("user", "options"),
    [
        ("me:SEC/RET@", {}),
        ("me:[SECRET@", {}),
        ("", {"headers": "SECRET"}),
        ("", {"token": "SEC\u200bRET"}),
    ],
)
def test_malformed_credentials_are_refused_unquoted(words, server, user, options):
    url = server.url.replace("//", f"//{user}") + "/data/000.tar"
    result = set_words(words, url, storage_options=options).try_build()
    assert (result.status, server.requests, "SEC" in result.err) == (2, [], False)
