import pytest

from shardyard_store.errors import SampleError
from shardyard_store.formats.tar.metadata import (
    check_depth,
    find_metadata,
    parse_metadata,
    scalar_fields,
)


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_nesting_is_limited_to_a_hundred_levels(opening, closing):
    assert parse_metadata(opening * 100 + b"1" + closing * 100)
    for depth in (101, 900, 200_000):
        with pytest.raises(SampleError, match="more than 100 levels"):
            parse_metadata(opening * depth + b"1" + closing * depth)


def test_brackets_in_text_are_no_nesting_and_a_cycle_is():
    assert parse_metadata(b'"%s"' % (b"[" * 500)) == "[" * 500
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(SampleError, match="more than 100 levels"):
        check_depth(cycle)


@pytest.mark.parametrize("member", [b"", b'{"a": 1', b"{'a': 1}", b'"\xe9"'])
def test_a_malformed_member_is_a_sample_error(member):
    with pytest.raises(SampleError, match="its json is not JSON"):
        parse_metadata(member)


def test_only_the_scalars_of_an_object_are_fields():
    value = parse_metadata(b'\xef\xbb\xbf{"a": 1, "b": [1], "c": {}, "d": null, "e": "x"}')
    assert scalar_fields(value) == {"a": 1, "d": None, "e": "x"}
    assert scalar_fields([1, 2]) == {}


def test_the_member_that_holds_metadata():
    assert find_metadata(["jpg", "boxes.json", "json"]) == "json"
    assert find_metadata(["jpg", "meta.json"]) == "meta.json"
    assert find_metadata(["a.json", "b.json"]) is find_metadata(["geojson"]) is None
