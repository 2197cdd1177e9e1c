"""The `posteriors` recipe on motion folders, and its encoders."""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.recipes.model_step import loading
from shardyard_assets.recipes.posteriors.captions import parse_line
from shardyard_assets.recipes.posteriors.recipe import PosteriorsRecipe
from shardyard_loaders import Posteriors
from tests.gpu import needs_gpu
from tests.posteriors import (
    WHOLE,
    assert_moments,
    encoded_alone,
    records,
    set_motion,
    write_encoder,
    write_motion,
)

FRAMES = {"000001": 80, "000002": 41, "000003": 80, "000004": 199, "M000001": 80}
LENIENT = {"checks": {"max_rejected": 1}}


@pytest.fixture
def model(project):
    write_motion(project.data, FRAMES)
    set_motion(project)
    return write_encoder(project)


def calls(project):
    return [line.split() for line in (project.root / "calls.log").read_text().splitlines()]


def set_function(project, body, **params):
    code = f"import torch\ndef load():\n    return lambda x: {body}\n"
    (project.root / "other.py").write_text(code)
    return set_motion(project, encoder="other:load", weights=None, **params)


def test_each_posterior_is_that_of_the_clip_alone(project, model):
    set_motion(project, batch_size=2).build()
    found = records(project)
    assert list(found) == list(FRAMES)
    for name, record in found.items():
        assert_moments(record, encoded_alone(model, project.data, name))
        assert (record["frames"], record["length"]) == (FRAMES[name], FRAMES[name] // 4)
    batches = sorted(event for *_, event in calls(project))
    assert batches == ["1x199@cpu", "1x41@cpu", "1x80@cpu", "2x80@cpu", "load"]
    noise = [(r["latent"] - r["mean"]) / (r["logvar"] / 2).exp() for r in found.values()]
    assert torch.cat(noise).std() == pytest.approx(1, abs=0.12)
    assert not torch.allclose(noise[0], noise[2], atol=0.1)


def test_real_clips(project, real_data):
    real = real_data / "humanml3d"
    shutil.copytree(real, project.data, copy_function=shutil.copyfile)
    (project.data / "texts").chmod(0o755)
    model = write_encoder(project)
    set_motion(project, keys=LENIENT | {"source": str(real)}).build()
    assert len(records(project)["000000"]["captions"]) == 4
    assert set(project.rejects("latents")) == {"texts/000612.txt", "texts/012314.txt"}

    for name in ("000612", "012314"):
        (project.data / f"texts/{name}.txt").write_text(WHOLE)
    lists = {"splits": {"train": {}, "test": {"source": "data/full_split_lists/test.txt"}}}
    assert set_motion(project, keys=LENIENT | lists).build()["rejected"] == 4_384 - 2
    found = {split: records(project, split=split) for split in ("train", "test")}
    assert (len(found["train"]), list(found["test"])) == (3, ["000000", "000612"])
    for name, record in (found["train"] | found["test"]).items():
        assert_moments(record, encoded_alone(model, real, name))


def test_timed_captions_make_samples_of_their_own(project, model):
    texts = project.data / "texts"
    lines = ["a#a/X#nan#0.0", "b#b/X#0.5#3.03", "c#c/X#0.5#3.03", "d#d/X#7#99", "e#e/X#1#2"]
    (texts / "000004.txt").write_text("\n".join([*lines, "f#f/X g/Y#0#0"]))
    (texts / "000001.txt").write_text("only a part#p/X#0.0#2.5\n")
    set_motion(project, keys=LENIENT).build()
    found = records(project)
    assert {key: r["captions"] for key, r in found.items() if key[:6] in ("000001", "000004")} == {
        "000001_0-50": ["only a part"],
        "000004": ["a", "f"],
        "000004_10-60": ["b"],
        "000004_10-60_2": ["c"],
        "000004_140-1980": ["d"],
    }
    assert found["000004"]["tokens"] == ['["a/X"]', '["f/X", "g/Y"]']
    for key, span in (("000004_10-60", slice(10, 60)), ("000004_140-1980", slice(140, 199))):
        assert_moments(found[key], encoded_alone(model, project.data, "000004", span))
    assert project.rejects("latents") == {
        "texts/000004.txt": "line 5: its segment has 20 frames, and `min_frames` is 40"
    }


def test_bad_input_is_listed_with_file_and_cause(project, model):
    frames = dict.fromkeys(("nan", "mute", "gone", "line", "cut", "wide", "blank", "good"), 50)
    write_motion(data := project.data, frames | {"short": 39, "long": 200})
    clips, texts = data / "new_joint_vecs", data / "texts"
    np.save(clips / "nan.npy", np.where(np.arange(50)[:, None] == 7, np.nan, np.ones((50, 263))))
    np.save(clips / "wide.npy", np.ones((50, 251)))
    (clips / "cut.npy").write_bytes((clips / "cut.npy").read_bytes()[:-9])
    (clips / "gone.npy").unlink()
    (texts / "mute.txt").unlink()
    (texts / "blank.txt").write_text("\n")
    (texts / "line.txt").write_text(f"{WHOLE}no times#no/DET\n")
    (texts / "long.txt").write_text("lost with its clip#x/X#1#4\n")
    result = project.try_build()
    assert (result.status, result.json["latents"]["published"]) == (1, False)
    causes = {
        "new_joint_vecs/nan.npy": "NaN or infinity, first in frame 7",
        "new_joint_vecs/gone.npy": "does not exist (train.txt, line 3)",
        "new_joint_vecs/cut.npy": "truncated",
        "new_joint_vecs/wide.npy": "(frames, 263)",
        "new_joint_vecs/short.npy": "39 frames",
        "new_joint_vecs/long.npy": "200 frames",
        "texts/mute.txt": "does not exist",
        "texts/blank.txt": "no caption",
        "texts/line.txt": "line 2 is malformed",
    }
    rejects = project.rejects("latents")
    assert rejects.keys() == causes.keys()
    assert all(cause in rejects[source] for source, cause in causes.items()), rejects
    result = set_motion(project, keys=LENIENT).try_build()
    assert result.json["latents"]["built"] == 0
    assert list(records(project)) == ["good", "line"]
    assert "new_joint_vecs/000001.npy" in result.out + result.err  # in no list


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_and_hash_signs_are_ordinary(project, model, encoding):
    caption = "dancer #1 twirls#dancer/NOUN #/SYM 1/NUM#0.0#0.0\r\n\r\n"
    (project.data / "texts/000002.txt").write_bytes(caption.encode(encoding))
    (project.data / "train.txt").write_bytes("000002\r\n\r\n000003 \r\n".encode(encoding))
    assert project.build()["samples"] == 2
    record = records(project)["000002"]
    assert record["captions"] == ["dancer #1 twirls"]
    assert record["tokens"] == ['["dancer/NOUN", "#/SYM", "1/NUM"]']


def test_captions_and_id_lists_in_a_legacy_encoding(project, model):
    (project.data / "texts/000002.txt").write_bytes("żółw#żółw/NOUN#0#0".encode("cp1250"))
    set_motion(project, max_count=1)
    for _ in ("first build", "from the cache"):
        assert "000002.txt is not Unicode, and was read as cp1252" in project.try_build().err
    result = set_motion(project, max_count=1, encoding="cp1250").try_build()
    assert (result.json["latents"]["built"], "Unicode" in result.err) == (1, False)
    assert records(project)["000002"]["captions"] == ["żółw"]

    shutil.copy(project.data / "new_joint_vecs/000002.npy", project.data / "new_joint_vecs/ż.npy")
    shutil.copy(project.data / "texts/000002.txt", project.data / "texts/ż.txt")
    (project.data / "train.txt").write_bytes("ż\n000001\n000002\n000003".encode("cp1250"))
    project.build()
    assert records(project)["ż"]["captions"] == ["żółw"]


@given(
    st.lists(st.text("abC#/1.", min_size=1, max_size=4), min_size=1, max_size=5),
    st.booleans(),
    st.floats(0, 100),
)
def test_a_line_parses_to_what_it_was_made_of(words, strip_signs, end):
    kept = [word.replace("#", "") if strip_signs else word for word in words]
    tokens = [f"{word.lower()}/NOUN" for word in kept if word]
    line = parse_line(f"The {' '.join(words)} end#{' '.join(['the/DET', *tokens])}#0.5#{end}")
    assert line == ((f"The {' '.join(words)} end", ["the/DET", *tokens]), 0.5, end)


@pytest.mark.parametrize(
    "line",
    ["a#a/X#0", "a#a/X#x#0", "a#a/X#-1#2", "a#a/X#0#inf", "#a/X#0#0", "a #1 b#0#0", "a#a/X#1,5#3"],
)
def test_malformed_lines(line):
    with pytest.raises(ValueError, match=r"should be|no time|empty"):
        parse_line(line)


def test_kit_keeps_shorter_clips(project):
    write_motion(project.data, {"00001": 24, "00002": 23}, features=251)
    write_encoder(project, features=251)
    set_motion(project, keys=LENIENT).build()
    assert list(records(project)) == ["00001"]


def test_what_makes_shards_stale(project, model):
    first = set_motion(project, max_count=1).build()
    digest = hashlib.sha256((project.root / "vae.pt").read_bytes()).hexdigest()
    assert project.release("latents").manifest.tables["weights"] == digest
    (project.root / "vae.pt").rename(project.root / "moved.pt")
    again = set_motion(project, max_count=1, weights="moved.pt", batch_size=3, device="cpu").build()
    assert (again["built"], again["version"]) == (0, first["version"])

    (project.data / "texts/000002.txt").write_text("new#new/ADJ#0#0")
    assert project.build()["built"] == 1
    other = write_encoder(project, seed=1)
    assert "weights changed" in str(set_motion(project, max_count=1).stale())
    assert project.build()["built"] == 5
    assert_moments(records(project)["000002"], encoded_alone(other, project.data, "000002"))
    code = project.root / "my_vae.py"
    code.write_text(code.read_text().replace("return moments[", "return 0 * moments["))
    assert project.build()["built"] == 5
    assert not records(project)["000002"]["mean"].any()
    np.save(project.data / "Mean.npy", np.zeros(263, np.float32))
    assert project.build()["built"] == 5


def test_weights_that_change_after_the_plan_are_not_used(project, model, monkeypatch):
    merge = PosteriorsRecipe.merge

    def merge_then_overwrite(*arguments):
        write_encoder(project, seed=1)
        return merge(*arguments)

    monkeypatch.setattr(PosteriorsRecipe, "merge", merge_then_overwrite)
    result = project.try_build()
    assert result.json["latents"]["built"] == 0
    assert "vae.pt changed while it was being read" in result.err


def test_each_worker_has_a_slot_and_loads_once(project, model, monkeypatch):
    # Stands for a machine with two GPUs and one CPU: the number of workers follows the former.
    monkeypatch.setattr(PosteriorsRecipe, "gpus", lambda _: 2)
    monkeypatch.setattr("shardyard_assets.engines.local.available_cpus", lambda: 1)
    result = set_motion(project, max_count=1, device="cpu").run("build", "--no-dagster")
    assert result.status == 0, result.err
    assert sorted(slot for _, slot, event in calls(project) if event == "load") == ["0", "1"]
    assert len(calls(project)) == 2 + len(FRAMES)


def test_the_slot_picks_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("SHARDYARD_WORKER_SLOT", "6")
    found = [str(loading.device_for(wanted)) for wanted in (None, "cuda", "cuda:1", "cpu")]
    assert found == ["cuda:2", "cuda:2", "cuda:1", "cpu"]
    with pytest.raises(loading.ModelError, match="sees 4 GPUs"):
        loading.device_for("cuda:4")


@pytest.mark.gpu
@needs_gpu
def test_one_gpu_a_worker(project, model):
    assert set_motion(project, max_count=1).run("build", "--no-dagster").status == 0
    used = {(pid, event.partition("@")[2]) for pid, _, event in calls(project) if event != "load"}
    workers = min(torch.cuda.device_count(), len(FRAMES))
    assert sorted(device for _, device in used) == [f"cuda:{n}" for n in range(workers)]
    for name, record in records(project).items():
        assert_moments(record, encoded_alone(model, project.data, name))


@pytest.mark.gpu
@pytest.mark.parametrize("returned", ["model.forward", "torch.fx.symbolic_trace(model)"])
def test_a_method_or_a_traced_model_encodes_without_dropout(project, model, returned):
    code = project.root / "my_vae.py"
    kept = code.read_text().partition("    model.register_forward_pre_hook")[0]
    code.write_text(f"{kept}    return {returned}\n")
    project.build()
    assert_moments(records(project)["000002"], encoded_alone(model, project.data, "000002"))


@pytest.mark.gpu
def test_an_exported_program(project, model):
    any_size = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, (torch.zeros(2, 80, 263),), dynamic_shapes=(any_size,))
    torch.export.save(program, project.root / "vae.pt2")
    set_motion(project, encoder="vae.pt2", weights=None).build()
    for name, record in records(project).items():
        assert_moments(record, encoded_alone(model, project.data, name))
    code = "import torch\ndef load(path):\n    return torch.export.load(path).module()\n"
    (project.root / "other.py").write_text(code)
    set_motion(project, encoder="other:load", weights="vae.pt2").build()
    assert_moments(records(project)["000002"], encoded_alone(model, project.data, "000002"))
    set_motion(project, encoder="vae.pt2", weights=None).build()
    (project.root / "vae.pt2").rename(project.root / "moved.pt2")
    assert set_motion(project, encoder="moved.pt2", weights=None).build()["built"] == 0
    (project.root / "moved.pt2").write_bytes(b"damaged")
    assert "Cannot load the encoder moved.pt2" in project.try_build().err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x", "returned a Tensor. It must map (B, frames, features)"),
        ("(x, x, x)", "returned 3 values"),
        ("(x, x[:, 1:])", "different shapes"),
        ("(x[:, 0], x[:, 0])", "2 dimensions"),
        ("(x.transpose(0, 1),) * 2", "batch size"),
        pytest.param(
            "x.new_empty(1 << 58)",
            "ran out of memory. Lower `batch_size` (now 32)",
            marks=pytest.mark.gpu,
        ),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_wrong_encoder_gives_one_message(project, model, body, words):
    result = set_function(project, body, max_count=2).try_build()
    assert result.json["latents"]["failed"] > 1
    assert (result.status, result.err.count(words)) == (1, 1), result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("body", "params", "words"),
    [
        ("(x / 0, x)", {}, "returned NaN or infinity for"),
        ("(x * 1e6, x)", {"dtype": "float16"}, "dtype: float32"),
        ("(x, x * 0 + 24)", {}, "log-variance in -30..20"),
        ("(x.transpose(1, 2),) * 2", {}, "one channel count"),
        ("(x.transpose(1, 2),) * 2", {"max_count": 1}, "one channel count"),
    ],
)
def test_checks_block_the_release(project, model, body, params, words):
    result = set_function(project, body, **params).try_build()
    assert not result.json["latents"]["published"]
    assert words in result.err


def test_the_logvar_range_is_a_threshold(project, model):
    assert set_function(project, "(x, x * 0 - 40)", logvar_range=[-50, 0]).build()["built"] == 1
    result = set_function(project, "(x, x * 0 - 40)").try_build()
    assert (result.status, result.json["latents"]["built"]) == (1, 0)
    assert "reaches -40" in result.err


def test_statistics_and_a_collapsed_channel(project, model):
    body = "(x[..., :3] * torch.tensor([3, 0, 1]) + 2, x[..., :3] * 0)"
    result = set_function(project, body, max_count=2, dtype="float16").try_build()
    assert result.status == 0
    assert "1 of 3 latent channels have collapsed (1)" in result.out + result.err
    steps = torch.cat([record["latent"] for record in records(project).values()])
    assert steps.dtype == torch.float16
    dataset = Posteriors("latents", store=project.store)
    torch.testing.assert_close(dataset.latent_mean, steps.float().mean(0))
    torch.testing.assert_close(dataset.latent_std, steps.float().std(0, correction=0))


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"encoder": None, "weights": None}, "Name an `encoder`"),
        ({"encoder": None}, "`weights` needs an `encoder`"),
        ({"encoder": "vae.pt", "weights": None}, "module:callable"),
        ({"weights": "none.pt"}, "none.pt does not exist"),
        ({"size": 8}, "`size` has no meaning"),
    ],
)
def test_wrong_parameters(project, model, params, words):
    result = set_motion(project, **params).try_build()
    assert result.status != 0
    assert words in result.err


def test_init_knows_a_motion_folder(project, model):
    project.catalog.unlink()
    for name in ("val", "train_val", "all"):
        (project.data / f"{name}.txt").write_text("000001\n")
    (project.data / "test.txt").write_text("000002\n")
    assert "fill in the commented lines" in project.run("init", project.data).out
    text = project.catalog.read_text()
    project.catalog.write_text(text.replace("# params", "params"))
    assert project.build()["samples"] == 7
    assert list(project.release("project").manifest.splits) == ["train", "val", "test"]
