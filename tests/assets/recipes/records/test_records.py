import hashlib
import textwrap

import numpy as np
import pyarrow as pa
import pytest

from tests.tar_samples import write_samples

COUNT = """
    words = sample["txt"].decode().split()
    return {"words": len(words), "lengths": np.array([len(w) for w in words], np.int16)}
"""


def write_function(project, body, *, args="", head=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    code = f"import numpy as np\n{head}\ndef make(sample, rng{args}):{body}\n"
    (project.root / "features.py").write_text(code)


def set_words(project, body=COUNT, *, tars=2, params=None, **keys):
    for tar in range(tars):
        samples = {f"s{tar}{n}": {"txt": b"word " * (n + 1)} for n in range(3)}
        write_samples(project.data / f"{tar:03d}.tar", samples)
    write_function(project, body)
    params = {"function": "features:make"} | (params or {})
    project.write_catalog(words={"recipe": "records", "source": "data", "params": params} | keys)


def rows(project):
    """The release as plain pyarrow reads it."""
    files = project.shard_files("words", name="records.arrow")
    return {r["key"]: r for path in files for r in pa.ipc.open_file(path).read_all().to_pylist()}


def failure(project):
    result = project.try_build()
    assert result.status == 1
    assert not result.json["words"]["published"]
    return " ".join(result.err.split())


def rejects(project):
    status = project.run("status", "--json").json["words"]
    return {each["key"]: each for each in (status["failed_build"] or status)["rejects"]}


def test_each_tar_becomes_one_arrow_file(project):
    set_words(project)
    report = project.build()
    assert (report["built"], report["samples"]) == (2, 6)
    assert rows(project)["s12"] == {
        "key": "s12",
        "words": 3,
        "lengths": {"data": [4, 4, 4], "shape": [3]},
    }
    assert project.release("words").manifest.tables["fields"] == {
        "words": {"dtype": "int64", "shape": []},
        "lengths": {"dtype": "int16", "shape": [None]},
    }


def test_the_generator_is_seeded_by_the_key(project):
    set_words(
        project, '\nreturn {"draw": rng.random(), "same": sample["key"] == sample["__key__"]}'
    )
    project.build()
    for key, row in rows(project).items():
        seed = int(hashlib.sha1(key.encode()).hexdigest()[:16], 16)
        assert (row["draw"], row["same"]) == (np.random.default_rng(seed).random(), True)


def test_args_come_typed_and_untouched_by_earlier_samples(project):
    args = {"flag": True, "rate": 0.5, "name": "007", "none": None, "sizes": [1]}
    set_words(project, params={"args": args})
    body = '\nseen = repr(args)\nargs["sizes"].append(2)\nreturn {"seen": seen}'
    write_function(project, body, args=", **args")
    project.build()
    assert {row["seen"] for row in rows(project).values()} == {repr(args)}


def test_a_secret_in_args_reaches_the_function_and_not_the_store(project, monkeypatch):
    def set_token(token):
        args = {"hfToken": token, "headers": {"Authorization": [token]}, "tokenizer": "bert"}
        set_words(project, params={"args": args | {"url": f"https://me:{token}@host/"}}, tars=1)
        write_function(project, '\nreturn {"n": len(args["hfToken"])}', args=", **args")

    monkeypatch.setenv("TOKEN", "SECRET")
    set_token("${TOKEN}")
    version = project.build()["version"]
    assert rows(project)["s00"]["n"] == 6
    assert project.release("words").manifest.params["args"]["tokenizer"] == "bert"
    assert not any(b"SECRET" in p.read_bytes() for p in project.store.rglob("*") if p.is_file())
    set_token("SECRET")
    assert project.build()["version"] == version
    set_token("SECRET2")
    [reason] = project.stale().values()
    assert (reason.startswith("params.args went from"), "SECRET" in reason) == (True, False)


def test_an_edit_rebuilds_all_ten_and_a_changed_tar_exactly_one(project):
    def build(engine="inline"):
        return project.build("--engine", engine, "--workers", "1")["built"]

    set_words(project, tars=10)
    write_function(project, '\nreturn {"n": scale.FACTOR * 1}', head="import scale")
    (project.root / "scale.py").write_text("FACTOR = 2\n")
    assert (build(), build()) == (10, 0)
    (project.root / "unrelated.py").write_text("x = 1\n")
    assert not project.stale()

    write_function(project, '\nreturn {"n": scale.FACTOR * 3}', head="import scale")
    assert set(project.stale().values()) == {"the code of features changed"}
    assert (build(), rows(project)["s00"]["n"]) == (10, 6)
    (project.root / "scale.py").write_text("FACTOR = 5\n")
    assert (build("local"), rows(project)["s00"]["n"]) == (10, 15)
    write_samples(project.data / "004.tar", {"new": {"txt": b"x"}})
    assert build() == 1


def test_an_exception_rejects_its_sample_and_keeps_the_traceback(project):
    body = '\nreturn {"n": 1 / (sample["key"] != "s11")}'
    set_words(project, body)
    message = failure(project)
    assert "001.tar: 's11' raised ZeroDivisionError" in message
    assert 'File "features.py", line 4, in make' in message

    set_words(project, body, checks={"max_rejected": 0.2})
    report = project.build()
    assert (report["built"], report["samples"], report["rejected"]) == (0, 5, 1)
    assert '1 / (sample["key"] != "s11")' in rejects(project)["s11"]["traceback"]


def test_a_dropped_sample_is_listed_and_counted(project):
    body = '\nreturn None if sample["key"].startswith("s0") else {"n": 1}'
    set_words(project, body)
    assert "features:make returned None for 's00'" in failure(project)
    set_words(project, body, checks={"max_rejected": 0.5})
    project.build()
    assert (set(rejects(project)), len(rows(project))) == ({"s00", "s01", "s02"}, 3)


def test_a_function_that_drops_everything_fails_whatever_the_budget(project):
    set_words(project, "\nreturn None", checks={"max_rejected": 1})
    assert "Every sample of the split 'train' is rejected" in failure(project)


@pytest.mark.parametrize("head", ["", 'if sample["key"] == "s10": return None'])
@pytest.mark.parametrize("load", ["open(weights)", "os.path.exists(weights) or sys.exit(0)"])
def test_a_function_that_fails_on_a_whole_shard_runs_again_once_fixed(project, head, load):
    weights = project.root / "weights.bin"
    body = f'\n{head}\nif sample["key"] >= "s1": {load}\nreturn {{"n": 1}}'
    set_words(project, checks={"max_rejected": 1})
    write_function(project, body, head=f"import os, sys; weights = {str(weights)!r}")
    message = failure(project)
    assert all(each in message for each in ("failed on every sample", "001.tar", "features.py"))
    assert (len(project.stale()), rejects(project)) == (1, {})
    weights.touch()
    report = project.build()
    assert (report["built"], report["samples"]) == (1, 5 if head else 6)


def test_a_stored_verdict_on_every_sample_is_stale(project):
    set_words(project, '\nreturn {"n": 1 / (sample["key"] != "s00")}', checks={"max_rejected": 1})
    project.build()
    release = project.release("words")
    first, second = (
        release.dataset.record(each.id, each.fingerprint) for each in release.split("train").shards
    )
    failed = {"rejects": first.rejects, "shard": second.shard.model_copy(update={"samples": 0})}
    release.dataset.add_record(first.model_copy(update={"patch": 0}))
    release.dataset.add_record(second.model_copy(update={"patch": 0, **failed}))
    assert project.stale() == {second.shard.id: "its function failed on every sample"}


def test_a_missing_library_is_not_stored_as_rejects(project):
    set_words(project, "\nimport not_installed_yet", checks={"max_rejected": 1})
    assert "not_installed_yet" in failure(project)
    assert len(project.stale()) == 2


@pytest.mark.parametrize(
    "error", ["OSError(errno.ENOSPC, 'no room')", "torch.OutOfMemoryError('no room')"]
)
def test_nor_is_a_full_disk_or_gpu(project, error):
    set_words(project, checks={"max_rejected": 1})
    body = f'\nif sample["key"] == "s11":\n    raise {error}\nreturn {{"n": 1}}'
    write_function(project, body, head="import errno, torch")
    assert "no room" in failure(project)
    assert len(project.stale()) == 1


@pytest.mark.parametrize("odd_keys", [("s11",), ("s10", "s11", "s12")], ids=["within", "between"])
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ('{"x": 0.5}', "float64"),
        ('{"x": np.zeros(2, int)}', "a 1-D array of int64"),
        ('{"x": "1"}', "text"),
        ("{}", "but not in"),
    ],
)
def test_records_that_disagree_fail_by_key_and_field(project, odd_keys, odd, words):
    set_words(project, f'\nreturn {odd} if sample["key"] in {odd_keys} else {{"x": 1}}')
    message = failure(project)
    assert all(each in message for each in ("The field 'x'", f"'{odd_keys[0]}'", "001.tar", words))


def test_splits_must_agree_too(project):
    splits = {"train": {"source": "data/000.tar"}, "test": {"source": "data/001.tar"}}
    set_words(project, '\nreturn {sample["key"][:2]: 1}', splits=splits)
    assert "'s0' is in 's00' (train, 000.tar), but not in 's10' (test, 001.tar)" in failure(project)
    checks = project.run("status", "--json").json["words"]["failed_build"]["checks"]
    assert [c["name"] for c in checks if c["outcome"] == "failed"] == ["recipe_checks"]


@pytest.mark.parametrize(
    ("returned", "words"),
    [("[1]", "returned a list for 's00'"), ('{"x": {"y": 1}}', "the field 'x' of 's00'")],
)
def test_what_cannot_be_stored_is_named(project, returned, words):
    set_words(project, f"\nreturn {returned}")
    assert words in failure(project)


def test_wrong_args_are_one_error_and_no_rejects(project):
    set_words(project, params={"args": {"lowr": True}})
    assert "unexpected keyword argument 'lowr'" in failure(project)
    assert not rejects(project)


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst"])
def test_compressed_tars(project, codec):
    set_words(project, tars=0)
    path, samples = project.data / f"a.tar.{codec}", {"a": {"txt": b"one two"}}
    write_samples(path, samples, "w" if codec == "zst" else f"w:{codec}")
    if codec == "zst":
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    project.build()
    assert rows(project)["a"]["words"] == 2
    [shard] = project.release("words").split("train").shards
    assert set(shard.files) == {"records.arrow", "ranges.arrow", "samples.arrow"}

    path.write_bytes(path.read_bytes()[:-12])
    assert f"a.tar.{codec} is truncated" in failure(project)


def test_a_lost_tar_is_an_error_not_a_reject(project):
    set_words(project, source="data/{000..002}.tar", checks={"max_rejected": 1})
    assert "002.tar" in failure(project)
    set_words(project, checks={"max_rejected": 1})
    (project.data / "002.tar").symlink_to("nowhere")
    assert "Cannot read 002.tar" in failure(project)


def test_a_key_in_two_tars_blocks_the_release(project):
    set_words(project)
    write_samples(project.data / "002.tar", {"s00": {"txt": b"again"}})
    assert "'s00' is in 000.tar and 002.tar" in failure(project)


def test_the_version_does_not_depend_on_the_place(project, tmp_path):
    other = type(project)(tmp_path / "elsewhere")
    for each in (project, other):
        body = '\nassert sample["key"] != "s00"\nreturn {"x": rng.random(3)}'
        set_words(each, body, checks={"max_rejected": 0.5})
    assert project.build()["version"] == other.build()["version"]
