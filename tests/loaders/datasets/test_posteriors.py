import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardyard_loaders import Loader, Posteriors
from shardyard_loaders.datasets.base import Dataset, reader_of
from shardyard_loaders.datasets.posteriors.noise import resampled
from shardyard_loaders.datasets.reader import Wrapper
from shardyard_loaders.trace import next_step
from shardyard_store.errors import SampleError, SourceError, UsageError
from tests.posteriors import Trap, save_sample, set_dump, write_dump


@pytest.fixture(params=["release", "in place"])
def opened(request, project):
    """Opens the project's dump, once a test has written it."""

    def open_dataset(**options):
        if request.param == "in place":
            return Posteriors(project.data, **options)
        set_dump(project, params={"max_count": 4, "logvar_range": [-30, 30]}).build()
        return Posteriors("latents", store=project.store, **options)

    return open_dataset


def test_a_batch_is_padded_and_masked(project, opened):
    saved = write_dump(project.data)
    saved["1"] = save_sample(project.data / "1.pt", steps=6, m_len=torch.tensor([2.9]), text=["x"])
    [batch] = Loader(opened(), 11, shuffle=False, workers=0)
    assert batch["key"] == ["0", "1", "10", *"23456789"]
    assert batch["text"] == [saved[key]["text"][0] for key in batch["key"]]
    assert batch["lengths"].tolist() == [3, 2, 3, 5, 6, 7, 3, 4, 5, 6, 7]
    for row, key in enumerate(batch["key"]):
        expected, length = saved[key]["sample"], int(saved[key]["m_len"])
        assert torch.equal(batch["latent"][row, : len(expected)], expected)
        assert not batch["latent"][row, len(expected) :].any()
        assert batch["mask"][row].tolist() == [True] * length + [False] * (7 - length)


def test_a_long_samples_noise_has_the_right_mean_and_variance():
    mean, logvar = (np.full((400, 250), value, np.float16) for value in (3, 24))
    first, second = resampled([mean] * 2, [logvar] * 2, np.array([2**64 - 1, 5], np.uint64))
    noise = (first - 3) / np.exp(12)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.015)
    assert (noise**4).mean() == pytest.approx(3, abs=0.12)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015
    assert abs(np.corrcoef(noise.reshape(2, -1) ** 2)[0, 1]) < 0.02


def test_a_long_samples_noise_follows_from_all_of_its_seed_in_every_version():
    """A saved state must be followed by the same draws. NumPy keeps this generator's stream."""
    zeros, seed = np.zeros((2049, 1), np.float32), 2**40 + 7
    words = np.random.SFC64(seed).random_raw(1025).tolist()
    uniform = np.array([(word >> shift) % 2**24 for word in words for shift in (8, 40)]) / 2**24
    pairs = np.sqrt(-2 * np.log(uniform[:1025] + 2**-24)) * np.exp(2j * np.pi * uniform[1025:])
    [noise] = resampled([zeros], [zeros], np.array([seed], np.uint64))
    assert noise == pytest.approx([*pairs.real, *pairs.imag[:-1]], abs=1e-5)


@given(
    st.lists(
        st.integers(1, 9) | st.integers(1_000, 3_000) | st.integers(9_000, 40_000),
        min_size=1,
        max_size=6,
    )
)
def test_a_draw_does_not_depend_on_its_neighbours(sizes):
    values = [np.linspace(-3, 3, size, dtype=np.float32)[:, None] for size in sizes]
    seeds = np.arange(len(sizes), dtype=np.uint64)
    for row, together in enumerate(resampled(values, values, seeds)):
        [alone] = resampled([values[row]], [values[row]], seeds[row : row + 1])
        assert len(together) == sizes[row]
        assert np.array_equal(together, alone)


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("channels", [63, 501])
def test_recycled_buffers_are_padded_with_zeros(project, resample, channels):
    for number in range(8):
        save_sample(project.data / f"{number}.pt", steps=41 + 3 * number, channels=channels)
    loader = Loader(Posteriors(project.data, resample=resample), 4, workers=0)
    for batch in (batch for _ in range(4) for batch in loader):
        assert not batch["latent"][~batch["mask"]].any()
        batch["latent"].fill_(9)


def test_resampled_noise(project, opened):
    saved = [save_sample(project.data / f"{n}.pt", steps=51, channels=15) for n in range(8)]
    mean, logvar = (torch.stack([each[name] for each in saved]) for name in ("mean", "logvar"))
    loader = Loader(opened(resample=True), 8, shuffle=False, workers=0)
    draws = torch.stack([batch["latent"] for _ in range(100) for batch in loader])
    noise = ((draws - mean) / (logvar / 2).exp()).double()  # 612,000 values
    assert noise.mean() == pytest.approx(0, abs=0.006)
    assert noise.var() == pytest.approx(1, abs=0.008)
    assert (noise**4).mean() == pytest.approx(3, abs=0.06)
    assert (noise.abs() < 1).double().mean() == pytest.approx(0.6827, abs=0.003)
    for axis in range(4):  # epochs, samples, steps and channels are independent
        assert (noise * noise.roll(1, axis)).mean() == pytest.approx(0, abs=0.006)
    # Nor is any place in a sample tied to any other.
    assert torch.corrcoef(noise.reshape(800, -1).T.square()).fill_diagonal_(0).abs().max() < 0.35


def test_half_precision_gives_finite_draws(project, opened):
    half = {"mean": torch.zeros(99, 4).half(), "logvar": torch.full((99, 4), 24).half()}
    save_sample(project.data / "0.pt", steps=99, sample=None, **half)
    for resample in (False, True):
        latent = opened(resample=resample)[0]["latent"]
        assert latent.dtype == torch.float32
        assert latent.std().log() == pytest.approx(12, abs=0.2)


def test_captions_are_drawn_when_shuffling(project, opened):
    write_dump(project.data)
    loader = Loader(opened(), 11, workers=0)
    seen = {
        pair for _ in range(20) for b in loader for pair in zip(b["key"], b["text"], strict=True)
    }
    assert seen == {(str(n), f"{word} {n}") for n in range(11) for word in ("one", "two")}


def test_a_dump_of_draws_alone(project, opened):
    z = torch.randn(5, 4)
    save_sample(project.data / "0.pt", mean=None, logvar=None, sample=None, z=z)
    assert torch.equal(opened()[0]["latent"], z)
    with pytest.raises(UsageError, match="cannot be resampled"):
        opened(resample=True)


def test_lengths_above_the_steps_are_clamped_with_one_warning(project):
    for steps in (3, 5):
        save_sample(project.data / f"{steps}.pt", steps=steps, m_len=4 * steps)
    with pytest.warns(UserWarning, match="clamped") as warned:
        [batch] = Loader(Posteriors(project.data), 2, shuffle=False, workers=0)
    assert len(warned) == 1
    assert (batch["lengths"].tolist(), batch["frames"].tolist()) == ([3, 5], [12, 20])
    assert batch["mask"].sum(1).tolist() == [3, 5]
    result = set_dump(project).try_build()
    assert (result.out + result.err).count("clamped") == 1
    item = Posteriors("latents", store=project.store)[0]
    assert (item["lengths"], item["frames"]) == (3, 12)


@pytest.mark.parametrize("cause", ["mkdir", "3 channels", "no 'm_len'"])
def test_a_bad_file_in_place_raises_or_is_skipped(project, cause):
    write_dump(project.data)
    faults = {"mkdir": {"text": Trap(project.root / "ran")}, "3 channels": {"channels": 3}}
    save_sample(project.data / "0.pt", **faults.get(cause, {"m_len": None}))
    with pytest.warns(UserWarning, match=f"1 of the 11 files.*0.pt.*{cause}"):
        dataset = Posteriors(project.data)
    with pytest.raises(SampleError, match=f"data/0.pt: .*{cause}"):
        list(Loader(dataset, 11, workers=0))
    [batch] = loader = Loader(dataset, 11, workers=0, on_error="skip")
    assert ("0" in batch["key"], loader.stats.skipped) == (False, 1)
    assert not (project.root / "ran").exists()


def test_the_cache_follows_the_folder_and_may_be_cleared(project, monkeypatch):
    monkeypatch.setattr("shardyard_loaders.storage.records.posteriors._FILES_PER_SHARD", 4)
    saved = write_dump(project.data)
    first = Posteriors(project.data)
    assert Posteriors(shutil.copytree(project.data, project.root / "copy")).version == first.version
    indexes = Path(os.environ["SHARDYARD_CACHE"], "indexes")
    shutil.rmtree(indexes)
    assert torch.equal(pickle.loads(pickle.dumps(first))[-1]["latent"], saved["9"]["sample"])
    shutil.rmtree(indexes)
    save_sample(project.data / "9.pt", steps=7, sample=torch.ones(7, 4))
    with pytest.raises(SourceError, match="has changed"):
        first[-1]
    second = Posteriors(project.data)
    assert second.version != first.version
    assert second[-1]["latent"].eq(1).all()


def test_a_state_can_be_traced(project, opened):
    write_dump(project.data)
    loader = Loader(opened(limit=7, resample=True), 3, workers=0)
    step = next_step(loader.state_dict(), project.store)
    keys = next(iter(loader))["key"]
    assert [Path(each.source).name for each in step.samples] == [f"{key}.pt" for key in keys]


def test_wrong_places(project):
    project.with_pets(each=1).build()
    with pytest.raises(UsageError, match="holds no posteriors"):
        Posteriors("pets", store=project.store)
    with pytest.raises(SourceError, match="holds no samples"):
        Posteriors(project.data)
    write_dump(project.root / "dump", 1)
    with pytest.raises(UsageError, match="no subfolder 'val'"):
        Posteriors(project.root / "dump", "val")


def test_only_tiny_local_batches_are_read_without_workers_by_default(project, opened):
    write_dump(project.data)
    save_sample(project.data / "1.pt", steps=15_000)  # which makes 66 kB a sample on average
    dataset = opened()

    def threads_started(batch_size, **options):
        before = set(threading.enumerate())
        with Loader(dataset, batch_size, steps_per_epoch=1, **options) as loader:
            next(iter(loader))
            return sum("worker" in each.name for each in set(threading.enumerate()) - before)

    assert threads_started(4) == 0
    assert threads_started(4, workers=3) == 3
    assert threads_started(11) > 0
    assert threads_started(4, backend="threads") > 0
    assert threads_started(4, device="meta") > 0
    remote = Dataset(Wrapper(reader_of(dataset), remote=True))
    assert Loader(remote, 4)._settings.workers > 0
