"""The reference names just the commands, options, keys and variables of tests/public.txt."""

import re

import pytest

from tests.docs.pages import tables_of
from tests.helpers import REPOSITORY

REFERENCE = REPOSITORY / "docs/reference"
PUBLIC = (REPOSITORY / "tests/public.txt").read_text()
RECIPES = re.findall(r"^recipe (\w+)$", PUBLIC, re.MULTILINE)


def public(pattern):
    found = set(re.findall(f"^{pattern}", PUBLIC, re.MULTILINE))
    assert found, pattern
    return found


def rows(page, heading):
    """The rows of the page's tables whose first column has this heading."""
    tables = tables_of(REFERENCE / page)
    return [row for header, *body in tables if header[0] == heading for row in body]


def names(page, heading):
    return {name for row in rows(page, heading) for name in re.findall(r"`([\w.]+)`", row[0])}


def page_of(recipe):
    links = dict(re.match(r"\[`(\w+)`\]\(([\w.]+)", row[0]).groups() for row in recipe_rows())
    return links[recipe]


def recipe_rows():
    return rows("catalog.md", "recipe")


def test_commands_and_their_options():
    documented = set()
    for row in rows("commands.md", "command"):
        for command in re.findall(r"`([a-z]+)", row[0]):
            documented |= {(command, option) for option in re.findall(r"`(--[a-z-]+)", row[-1])}
            documented.add((command, ""))
    for option, commands, _ in rows("commands.md", "shared option"):
        documented |= {(each, option.strip("`")) for each in re.findall(r"`(\w+)`", commands)}
    commands = {(command, "") for command in public(r"shardyard ([a-z]+)")}
    assert documented == commands | public(r"shardyard ([a-z]+) (--[a-z-]+)")


def test_variables():
    assert names("commands.md", "variable") == public(r"\$(\w+)") | {"DAGSTER_HOME"}


def test_keys_of_the_catalog():
    assert names("catalog.md", "key") == public(r"(\w+) (?:= |\[required)")


def test_keys_of_an_entry():
    keys = public(r"datasets\.NAME\.((?:checks\.)?\w+) ") - {"checks"}
    assert names("catalog.md", "entry key") | names("dagster.md", "entry key") == keys


def test_keys_of_an_engine():
    assert names("clusters.md", "engine key") == public(r"engine\.(\w+) ")


def test_recipes():
    assert {re.search(r"`(\w+)`", row[0])[1] for row in recipe_rows()} == set(RECIPES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_page_has_its_parameters_and_keys_of_splits(recipe):
    text = (REFERENCE / page_of(recipe)).read_text()
    for key in public(rf"recipe {recipe}: (?:params|splits\.NAME)\.(\w+) ") - {"source"}:
        assert re.search(rf"`(\w+\.)?{key}[`:.]", text), key


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_page_has_no_parameter_that_its_recipes_lack(recipe):
    page = page_of(recipe)
    on_page = "|".join(each for each in RECIPES if page_of(each) == page)
    assert names(page, "parameter") <= public(rf"recipe (?:{on_page}): params\.([\w.]+) ")
