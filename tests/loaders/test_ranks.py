"""Ranks that are restarted on the store of their earlier attempts, as torchrun restarts them."""

import itertools

import pytest

from shardyard_loaders import ranks
from shardyard_loaders.ranks import Agreement, Ranks
from shardyard_store.errors import UsageError
from tests.loaders.launching import loopback_store

pytestmark = pytest.mark.filterwarnings("error")


class Job:
    """Ranks that take turns in this process. `meanwhile` runs while one of them waits."""

    def __init__(self, monkeypatch):
        self.patch, self.meanwhile, self.fetched = monkeypatch, [], []
        self.store = loopback_store()
        monkeypatch.setattr(ranks, "_store", lambda: self)
        monkeypatch.setattr(ranks.time, "sleep", self.wait)

    def __getattr__(self, name):
        return getattr(self.store, name)

    def get(self, key):
        self.fetched.append(value := self.store.get(key))
        return value

    def wait(self, seconds):
        assert self.meanwhile, "a rank waits for nothing"
        self.meanwhile.pop(0)()

    def become(self, rank, size):
        self.patch.setattr(ranks, "_group_ranks", lambda: Ranks(rank, size))
        return Ranks(rank, size)

    def start(self, rank, description, size=3, restarts=0):
        self.patch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        self.patch.setattr(ranks, "_loader_numbers", itertools.count())
        agreement = Agreement(description)
        agreement.announce(self.become(rank, size))
        return lambda method, *more: getattr(agreement, method)(self.become(rank, size), *more)


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def test_ranks_that_agree_make_one_request_and_fetch_no_description(job):
    started = [job.start(rank, "a long description " * 100, size=64) for rank in range(64)]
    started[17]("check")
    assert [len(value) for value in job.fetched] == [64 * 16]


@pytest.mark.parametrize("earlier", [[], [0], [2, 1], [0, 1, 2], [0, 1, 2, 1]])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_earlier_attempt_with_another_loader_is_no_disagreement(job, earlier, order):
    for rank in earlier:
        job.start(rank, "version 1")
    first, others = job.start(order[0], "version 2", restarts=1), []
    for rank in order[1:]:
        job.meanwhile.append(lambda rank=rank: others.append(job.start(rank, "version 2")))
    first("check")
    assert len(others) == 2
    for other in others:
        other("check")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_after_a_restart_every_rank_reports_a_difference(job, order):
    for rank in range(3):
        job.start(rank, "seed=0")
    started = [job.start(rank, f"seed={rank // 2}", restarts=rank) for rank in order]
    for each in started:
        with pytest.raises(UsageError, match=r"seed=0.*seed=1|seed=1.*seed=0"):
            each("check")


def test_starts_are_compared_within_an_attempt_and_never_across_two(job):
    for each in [job.start(rank, "same") for rank in range(3)]:
        each("check")
        each("begin_pass", "step 0")
    early = job.start(1, "same")
    early("check")
    early("begin_pass", "step 100")
    early("check_start")
    early("forget_start")
    early("begin_pass", "step 100")
    late = job.start(0, "same")
    late("check")
    late("begin_pass", "step 7")
    with pytest.raises(UsageError, match="Rank 1 began at step 100; rank 0 at step 7"):
        early("check_start")
