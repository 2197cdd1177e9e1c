import io
import json

import pytest
import yaml

from shardyard_store.errors import UsageError
from shardyard_store.io.locate import read_catalog_tree
from shardyard_store.io.nesting import YamlLimitError, compose_yaml, parse_json, require_shallow


def nested(levels, opening="[", closing="]"):
    return opening * levels + "1" + closing * levels


def multiplied(first, template, count=9):
    """Anchors of which each refers nine times to the one before."""
    lines = [
        f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, count)
    ]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize("brackets", [("[", "]"), ('{"a":', "}")])
def test_json_may_have_100_levels(brackets):
    assert parse_json(text := nested(100, *brackets)) == json.loads(text)
    for levels in (101, 900, 100_000):
        with pytest.raises(ValueError, match="more than 100 levels"):
            parse_json(nested(levels, *brackets).encode())


def test_brackets_in_text_are_no_levels():
    assert parse_json(json.dumps(["[" * 500])) == ["[" * 500]


def test_a_value_that_contains_itself_is_refused():
    value = []
    value += [value, value]
    with pytest.raises(ValueError, match="levels"):
        require_shallow({"a": value})


def test_yaml_may_have_50_levels():
    assert isinstance(compose_yaml(io.StringIO(nested(50))), yaml.SequenceNode)
    with pytest.raises(YamlLimitError):
        compose_yaml(io.StringIO(nested(51)))


def test_an_alias_may_repeat_a_long_list():
    text = f"a: &a [{'x,' * 1000}]\nb: [{'*a,' * 900}]"
    assert len(compose_yaml(io.StringIO(text)).value[1][1].value) == 900


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (multiplied("[x]", "[{}]"), "line 7: with every alias written out"),
        (multiplied("{x: 1}", "{{<<: [{}]}}"), "1,000,000 values"),
        (multiplied("x" * 20_000, "[{}]", 5), "100,000,000 characters"),
        ("a: " + nested(20_000), "line 1: this is nested more than 50 levels"),
        ("- " * 20_000, "50 levels"),
        ("".join(f"{' ' * n}a:\n" for n in range(999)), "line 51: .* 50 levels"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(999)), "line 51: .* 50 lev"),
        ("a: 1\nb: &b {<<: *b}", "line 2: this value contains itself"),
    ],
    ids=["lists", "merges", "text", "brackets", "dashes", "indented", "chain", "cycle"],
)
def test_a_catalog_over_a_limit_is_refused_with_its_line(tmp_path, text, message):
    (path := tmp_path / "shardyard.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_catalog_tree(path)
