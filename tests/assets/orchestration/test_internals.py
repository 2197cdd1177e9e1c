"""What is private in Dagster is used in `internals.py` alone."""

import ast

import dagster as dg
from dagster._annotations import is_public

from tests.helpers import REPOSITORY


def is_private_method(name):
    found = [vars(each)[name] for each in dg.DagsterInstance.__mro__ if name in vars(each)]
    return not any(map(is_public, found))


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(name)) | ast.Import(names=[ast.alias(name=name)]):
                if name.startswith(("dagster.", "dagster_")):
                    yield name
            case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name):
                if owner.lstrip("_") == "instance" and is_private_method(name):
                    yield name


def test_no_other_module_uses_a_private_name():
    found = {
        path.name: uses
        for package in ("assets", "schedules", "shardyard")
        for path in (REPOSITORY / package).rglob("*.py")
        if "import dagster" in (source := path.read_text()) or "from dagster" in source
        if (uses := set(private_uses(source)))
    }
    assert {"add_run_tags", "dagster.components.utils.translation"} <= found.pop("internals.py")
    assert found == {}
