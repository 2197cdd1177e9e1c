"""Two launches of torchrun: four ranks that are killed in mid-epoch, then two that go on."""

import json
from itertools import islice

import torch

from shardyard_loaders import Images, Loader
from tests.loaders import rank_scenarios
from tests.loaders.data import flat_keys, labelled, write_tars
from tests.loaders.launching import torchrun
from tests.loaders.rank_scenarios import EPOCHS, GLOBAL_BATCH, digests, learn, new_model


def test_real_ranks_agree_and_resume_on_fewer(tmp_path, subtests):
    for name, counts in (("10", [10]), ("21", [21]), ("uneven", [7, 50, 101])):
        write_tars(tmp_path / name, counts)
    sizes = [(16, 8), (8, 16), (16, 8), (9, 9)]
    write_tars(tmp_path / "shapes", [20, 15], lambda n: labelled(n, *sizes[n % 4]))
    killed = torchrun(4, rank_scenarios.__file__, tmp_path, 4)
    assert "SIGKILL" in killed.stderr, killed.stderr
    resumed = torchrun(2, rank_scenarios.__file__, tmp_path, 0)
    assert resumed.returncode == 0, resumed.stderr

    for size in (4, 2):
        seen = [json.loads((tmp_path / f"on{size}/{r}.json").read_text()) for r in range(size)]
        for check in (check_equal_steps, check_each_sample_once, check_disagreement):
            with subtests.test(check.__name__, ranks=size):
                check(seen, tmp_path)
    with subtests.test("the same global batches as one unbroken rank"):
        check_training(tmp_path)
    with subtests.test("the same with buckets, a map and a collate_fn"):
        check_buckets(tmp_path)


def joined(seen, name):
    steps = zip(*(rank[name]["keys"] for rank in seen), strict=True)
    return [key for step in steps for batch in step for key in batch]


def check_equal_steps(seen, root):
    size = len(seen)
    expected = {"ten, training": 10 // size, "ten, evaluation": -(-5 // size), "uneven": 19 // size}
    for name, steps in expected.items():
        assert {(len(r[name]["keys"]), r[name]["len"]) for r in seen} == {(steps, steps)}
    alone = Loader(Images(root / "uneven"), 8 * size, workers=0)
    assert joined(seen, "uneven") == flat_keys(alone)


def check_each_sample_once(seen, root):
    for name, count in (("ten, evaluation", 10), ("21", 21), ("3", 3)):
        assert joined(seen, name) == [f"{n:04d}" for n in range(count)]
        assert {rank[name]["label_sum"] for rank in seen} == {count * (count - 1) // 2}


def check_disagreement(seen, root):
    versions = [Images(root / name).version for name in ("10", "21")]
    for rank in seen:
        assert all(text in rank["versions"] for text in (*versions, "NAME@VERSION"))
        assert "seed=0" in rank["seeds"]
        assert "weight 1.0" in rank["weights"]
        assert ", exclude " in rank["exclude"]
        assert rank["all resumed"] is None
    assert all("at epoch 3, step 0" in seen[rank]["one resumed"] for rank in (0, -1))
    assert (len(seen[0]["peek"]), seen[0]["alone"]) == (1, 21)
    assert seen[0]["lonely"].startswith(f"Only 1 of {len(seen)} ranks")
    assert all("rank 0 has" in rank["late"] for rank in seen[1:])


def global_batches(root, name):
    found = []
    for size, steps in ((4, 4), (2, 5)):
        logs = [(root / f"on{size}/{name}{r}.jsonl").read_text().splitlines() for r in range(size)]
        assert {len(log) for log in logs} == {steps}
        for step in zip(*logs, strict=True):
            samples, states = zip(*map(json.loads, step), strict=True)
            assert all(state == states[0] for state in states)
            found.append([sample for rank in samples for sample in rank])
    return found


def check_buckets(root):
    loader = rank_scenarios.bucketed_loader(root, GLOBAL_BATCH, workers=0)
    batches = islice((batch for _ in range(EPOCHS) for batch in loader), 9)
    found = global_batches(root, "buckets")
    assert found == list(map(rank_scenarios.bucketed_digests, batches))
    assert {tuple(step[0][1]) for step in found} == {(3, 4, 8), (3, 6, 6), (3, 8, 4)}
    assert loader.stats.skipped
    assert min(map(len, found)) == 1  # so that a rank had no sample


def check_training(root):
    found = global_batches(root, "steps")
    loader, expected = rank_scenarios.mixed_loader(root, GLOBAL_BATCH, workers=0), []
    model, optimizer = new_model()
    for _ in range(EPOCHS):
        for batch in loader:
            learn(model, optimizer, batch)
            expected.append(digests(batch))
    assert found == expected
    assert {step[0][0] for step in found} == {"a", "b"}
    torch.testing.assert_close(torch.load(root / "checkpoint.pt")["model"], model.state_dict())
