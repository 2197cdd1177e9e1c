"""tests/public.txt lists the released interface. Every line in it must stay true."""

import pytest

from tests.public_surface import LISTING, REWRITE, class_lines, listing


@pytest.fixture(scope="module")
def today():
    return listing()


def only_in(one, other):
    known = set(other.splitlines())
    return "\n".join(line for line in one.splitlines() if line not in known)


def test_nothing_public_is_removed_or_changed(today):
    if gone := only_in(LISTING.read_text(), today):
        pytest.fail(
            f"These were removed or changed, which would break users:\n\n{gone}\n\n"
            "Put them back. Only if every old call still means the same, as after adding an "
            f"optional last argument, run `{REWRITE}`.",
            pytrace=False,
        )


def test_nothing_becomes_public_unlisted(today):
    if new := only_in(today, LISTING.read_text()):
        pytest.fail(
            f"These would be public, and would have to last:\n\n{new}\n\n"
            f"Make them private; or document them, and run `{REWRITE}`.",
            pytrace=False,
        )


def test_the_listing_sees_every_kind_of_member(monkeypatch):
    class Base:
        limit = 3

        def __init__(self, data: str, *, size: int = 2) -> None:
            self.first, self._second = data, size

        def __len__(self):
            return 0

    class Derived(Base):
        @property
        def version(self):
            return ""

        def read(self, index: int, decode=len):
            self.last: int = index

        def _open(self):
            pass

    monkeypatch.setattr("tests.public_surface.OURS", __name__)
    assert list(class_lines("D", Derived)) == [
        "D(data, *, size=2)",
        "D.__len__",
        "D.first",
        "D.last",
        "D.limit",
        "D.read(index, decode=len)",
        "D.version [read-only]",
    ]
