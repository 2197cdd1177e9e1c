"""`compat.mdm`: the original's shapes, and none of its faults."""

import argparse
import inspect

import numpy as np
import pytest
import torch

from shardyard_loaders.compat import mdm
from shardyard_store.errors import SampleError, UsageError
from tests.posteriors import save_sample, set_dump, write_dump

Dataset, get_loader = mdm.PreprocessedPosteriorDataset, mdm.get_preprocessed_posterior_loader
collate = mdm.collate_preprocessed_posterior


def test_signatures():
    options = inspect.signature(get_loader).parameters
    assert [(name, each.default) for name, each in options.items()][1:9] == [
        *{"batch_size": 32, "shuffle": True, "num_workers": 4, "max_samples": None}.items(),
        *{"resample": False, "mean": None, "std": None, "drop_last": True}.items(),
    ]


@pytest.mark.parametrize("with_tokens", [0, 1])
def test_items_and_batches_with_mixed_tokens(tmp_path, with_tokens):
    texts = ["plain", "plain"]
    texts[with_tokens] = {"caption": "tagged", "tokens": ["a/DET"]}
    saved = [save_sample(tmp_path / f"{n}.pt", 3 + 2 * n, text=texts[n], m_len=3) for n in (0, 1)]
    loader = get_loader(tmp_path, 2, False, 0)
    item = loader.dataset[with_tokens]
    assert torch.equal(item.pop("inp")[:, 0], saved[with_tokens]["sample"].T)
    assert item == {"text": "tagged", "lengths": 3, "tokens": ["a/DET"]}
    assert "tokens" not in loader.dataset[1 - with_tokens]
    expected = torch.zeros(2, 4, 1, 5)
    expected[0, :, 0, :3], expected[1, :, 0] = (each["sample"].T for each in saved)
    for motion, cond in (*loader, *loader.dataloader, collate(list(loader.dataset))):
        y = cond["y"]
        assert torch.equal(motion, expected)
        assert motion.is_contiguous()
        assert y["mask"].tolist() == [[[[True, True, True, False, False]]]] * 2
        assert (y["lengths"].dtype, y["lengths"].tolist()) == (torch.int64, [3, 3])
        assert (y["text"][with_tokens], y["text"][1 - with_tokens]) == ("tagged", "plain")
        assert (y["tokens"][with_tokens], y["tokens"][1 - with_tokens]) == (["a/DET"], None)


def test_a_drawn_caption_comes_with_its_own_tokens(tmp_path):
    save_sample(tmp_path / "0.pt", text=[{"caption": word, "tokens": word * 2} for word in "ab"])
    loader = get_loader(tmp_path, 1, num_workers=0)
    seen = {(c["y"]["text"][0], c["y"]["tokens"][0]) for _ in range(40) for _, c in loader}
    assert seen == {("a", "aa"), ("b", "bb")}


def test_numpy_values_a_namespace_gradients_and_slices(tmp_path):
    parent = torch.randn(50, 5, 4, requires_grad=True)
    save_sample(tmp_path / "1.pt", sample=parent[7], m_len=np.int64(4), mean=np.ones((5, 4)))
    save_sample(tmp_path / "10.pt")
    save_sample(tmp_path / "2.pt")
    torch.save({"config": argparse.Namespace(dim=4)}, tmp_path / "meta_info.pt")
    dataset = Dataset(str(tmp_path), max_samples=2)
    assert dataset.file_paths == [str(tmp_path / "1.pt"), str(tmp_path / "10.pt")]
    assert (dataset.total_samples, dataset.config.dim, dataset[0]["lengths"]) == (2, 4, 4)
    inp = dataset[0]["inp"]
    assert torch.equal(inp[:, 0].T, parent[7])
    assert (inp.requires_grad, inp.untyped_storage().nbytes()) == (False, 80)


def test_collating_refuses_what_would_make_a_wrong_batch():
    good = {"inp": torch.ones(4, 1, 3), "text": "a", "lengths": 12}
    y = collate([good, good | {"inp": torch.ones(4, 1, 5), "lengths": 20}])[1]["y"]
    assert (y["lengths"].tolist(), y["mask"].sum(), "tokens" in y) == ([3, 5], 8, False)
    for inp in (torch.ones(3, 1, 3), torch.ones(1, 3, 4), torch.ones(4), good["inp"] * torch.nan):
        with pytest.raises(SampleError, match="Item 1"):
            collate([good, good | {"inp": inp}])


def test_noise_follows_the_seed_and_not_the_workers_or_ranks(tmp_path, monkeypatch):
    for number in range(8):
        save_sample(tmp_path / f"{number}.pt")

    def epoch(seed, batch_size=4, workers=0, **ranks):
        torch.manual_seed(seed)
        loader = get_loader(tmp_path, batch_size, True, workers, resample=True, **ranks)
        with loader.dataloader:
            return torch.stack([motion for motion, _ in loader])

    expected = epoch(1)
    assert not torch.equal(epoch(2), expected)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert torch.equal(epoch(1, workers=3), expected)
    halves = [epoch(1, 2, rank=rank, world_size=2) for rank in (0, 1)]
    assert torch.equal(torch.cat(halves, 1), expected)


def test_too_few_samples_for_a_batch(tmp_path):
    write_dump(tmp_path)
    with pytest.raises(UsageError, match="fewer than one global batch"):
        get_loader(tmp_path)
    assert len(get_loader(tmp_path, drop_last=False)) == 1


def test_inv_transform_scales_channels_even_if_time_is_as_long(tmp_path):
    write_dump(tmp_path, 1)
    mean, std = np.arange(4, dtype=np.float32), np.array([1, 2, 3, 4], np.float32)
    dataset, ones = Dataset(tmp_path, mean=mean, std=std), torch.ones(2, 4, 1, 4)
    expected = torch.tensor([1.0, 3, 5, 7])[:, None, None].expand(2, 4, 1, 4)
    assert torch.equal(dataset.inv_transform(ones), expected)
    assert torch.equal(dataset.inv_transform(ones[0]), expected[0])
    last = dataset.inv_transform(ones.permute(0, 2, 3, 1).numpy())
    assert np.array_equal(last, expected.permute(0, 2, 3, 1))
    assert Dataset(tmp_path, mean=mean).inv_transform(ones) is ones
    with pytest.raises(UsageError, match="4 channels"):
        dataset.inv_transform(torch.ones(2, 5))
    draw = dataset.sample_from_posterior(torch.zeros(999).half(), torch.full((999,), 24).half())
    assert draw.std().log() == pytest.approx(12, abs=0.2)


def test_a_ref_unless_a_folder_has_its_name(project, monkeypatch):
    write_dump(project.data)
    set_dump(project).build()
    monkeypatch.chdir(project.root)
    assert Dataset("latents").file_paths[:3] == ["0.pt", "1.pt", "10.pt"]
    write_dump(project.root / "latents", 2)
    assert len(Dataset("latents")) == 2


@pytest.mark.parametrize("limit", [None, 4, 6])
def test_file_paths_follow_the_samples_across_shards(project, monkeypatch, limit):
    monkeypatch.setattr("shardyard_loaders.storage.records.posteriors._FILES_PER_SHARD", 4)
    monkeypatch.setenv("SHARDYARD_STORE", str(project.store))
    names = sorted(f"{key}.pt" for key in write_dump(project.data))[:limit]
    set_dump(project, params={"max_count": 4, "logvar_range": [-30, 30]}).build()
    assert Dataset("latents", limit).file_paths == names
    assert Dataset(project.data, limit).file_paths == [str(project.data / name) for name in names]


def test_collating_skips_none_and_carries_actions():
    items = [
        {"inp": torch.ones(4, 1, 2 + n), "action": 7 + n, "action_text": "ab"[n]} for n in (0, 1)
    ]
    motion, cond = collate([None, items[0], None, items[1]])
    y = cond["y"]
    assert (motion.shape, y["lengths"].tolist()) == ((2, 4, 1, 3), [2, 3])
    assert (y["action"].tolist(), y["action"].dtype) == ([[7], [8]], torch.int64)
    assert (y["action_text"], "text" in y) == (["a", "b"], False)
    with pytest.raises(SampleError, match="Item 2 has no 'action'"):
        collate([None, items[0], {"inp": torch.ones(4, 1, 2)}])
    with pytest.raises(UsageError, match="not None"):
        collate([None])


def test_each_new_iterator_reshuffles_unless_its_epoch_was_chosen(tmp_path):
    for number in range(12):
        save_sample(tmp_path / f"{number}.pt", text=str(number))
    torch.manual_seed(0)

    def first(loader):
        return tuple(next(iter(loader))[1]["y"]["text"])

    whole, loader, resumed = (get_loader(tmp_path, 4, num_workers=0) for _ in range(3))
    epochs = [[tuple(cond["y"]["text"]) for _, cond in whole] for _ in range(4)]
    iter(loader)  # an iterator that is never used takes no epoch
    assert [first(loader) for _ in range(4)] == [each[0] for each in epochs]
    assert len({each[0] for each in epochs}) == 4
    for _ in range(2):
        loader.dataloader.set_epoch(1)
        assert first(loader) == epochs[1][0]
    first(resumed), first(resumed)
    resumed.dataloader.load_state_dict(loader.dataloader.state_dict())
    assert [first(resumed), first(resumed)] == [epochs[1][1], epochs[2][0]]
    unshuffled = get_loader(tmp_path, 4, False, 0)
    assert first(unshuffled) == first(unshuffled) == ("0", "1", "10", "11")


def test_select_and_map_keep_the_form_of_the_items(tmp_path):
    saved = [save_sample(tmp_path / f"{n}.pt", 3 + n) for n in range(3)]
    dataset = Dataset(tmp_path).select([0, 2]).map(lambda item: item | {"action": 4})
    motion, cond = collate(list(dataset))
    assert torch.equal(motion[1, :, 0].T, saved[2]["sample"])
    assert cond["y"]["action"].tolist() == [[4], [4]]
