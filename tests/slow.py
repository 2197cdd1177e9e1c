"""The tests that `make quick` leaves out. `python -m tests.slow` rewrites tests/slow.txt.

It goes by the times that the last `make test` recorded. A new test is quick until it is listed.
"""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

LISTING = Path(__file__).with_suffix(".txt")
_TIMES = LISTING.parents[1] / ".pytest_cache/times.xml"
_MAX_SECONDS = 0.7  # for all cases of one test function together


def slow_tests():
    return set(LISTING.read_text().split())


def main():
    seconds = Counter()
    for case in ElementTree.parse(_TIMES).iter("testcase"):
        path = case.get("classname").replace(".", "/")
        seconds[f"{path}.py::{case.get('name').partition('[')[0]}"] += float(case.get("time"))
    slow = sorted(name for name, total in seconds.items() if total > _MAX_SECONDS)
    LISTING.write_text("".join(f"{name}\n" for name in slow))


if __name__ == "__main__":
    main()
