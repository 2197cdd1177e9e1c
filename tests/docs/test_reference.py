"""The reference has the commands, keys, defaults and variables of tests/public.txt, and no more."""

import json
import re
import tomllib

import pytest
import yaml
from pydantic import ByteSize, TypeAdapter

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
    return {name for row in rows(page, heading) for name in re.findall(r"`([\w.-]+)`", row[0])}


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


def defaults_on(page):
    """The parameters of the page's recipes, each with its defaults as JSON."""
    recipes = "|".join(each for each in RECIPES if page_of(each) == page)
    defaults = {}
    for name, default in public(rf"recipe (?:{recipes}): params\.([\w.]+) (?:= (.*)|\[required)"):
        defaults.setdefault(name, []).append(json.loads(default or "null"))
    return defaults


def literal(text):
    """The value of a cell such as `keep`, 32 or 1GB. None if the cell is prose."""
    if re.fullmatch(r"\d+[MG]B", text):
        return TypeAdapter(ByteSize).validate_python(text)
    return yaml.safe_load(text.strip("`")) if re.fullmatch(r"`[^`]+`|\d+", text) else None


def test_the_tables_have_only_real_parameters_with_their_defaults():
    compared = set()
    for page in map(page_of, RECIPES):
        defaults = defaults_on(page)
        assert names(page, "parameter") <= defaults.keys(), page
        for first, cell, *_ in (row for row in rows(page, "parameter") if len(row) == 3):
            keys = re.findall(r"`(\w+)`", first)
            cells = cell.split(", ") if len(keys) > 1 else [cell]
            for key, stated in zip(keys, map(literal, cells), strict=False):
                if stated is not None and defaults[key] != [None]:  # None is decided later
                    assert stated in defaults[key], (page, key)
                    compared.add(key)
    assert compared >= {"image_format", "max_size", "connections_per_host", "fps", "k_verts"}


@pytest.mark.parametrize(("name", "page"), [("Loader", "loader.md"), ("Images", "datasets.md")])
def test_every_argument_is_described(name, page):
    (signature,) = public(rf"shardyard_loaders\.{name}\((.*)\)$")
    text = (REFERENCE / page).read_text()
    assert [key for key in re.findall(r"(\w+)=", signature) if f"`{key}" not in text] == []


def test_extras():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert names("../start.md", "extra") == project["optional-dependencies"].keys() - {"dev"}
