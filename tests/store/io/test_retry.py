"""The retry policy, on a clock that only the pauses move."""

import threading
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from shardyard_store.io import retry as policy
from shardyard_store.io.retry import Budget, GaveUpError, TransientError, retry


@pytest.fixture
def pauses_until_giving_up(monkeypatch):
    pauses = []
    monkeypatch.setattr(policy, "time", SimpleNamespace(monotonic=lambda: sum(pauses), time=int))

    class Stop(threading.Event):
        def wait(self, timeout=None):
            pauses.append(timeout)

    def run(budget, headers):
        def fail():
            raise TransientError.from_status("it", 503, headers)

        with pytest.raises(GaveUpError, match="it answers 503") as raised:
            retry(fail, lambda failure: budget, Stop())
        assert f"attempt {len(pauses) + 1}." in str(raised.value)
        return pauses

    return run


def test_pauses_double_up_to_a_limit_and_end_at_the_timeout(pauses_until_giving_up):
    pauses = pauses_until_giving_up(Budget(3, 60, 1, 60), {})
    assert pauses[:6] == pytest.approx([1, 2, 4, 8, 8, 8], rel=0.3)
    assert sum(pauses) == pytest.approx(60)


@pytest.mark.parametrize(
    ("value", "pauses"), [("20", [20, 20]), (formatdate(20, usegmt=True), [20, 20]), ("31", [])]
)
def test_retry_after_is_honoured_within_the_budget(pauses_until_giving_up, value, pauses):
    assert pauses_until_giving_up(Budget(3, 0, 1, 30), {"retry-after": value}) == pauses
