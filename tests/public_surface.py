"""List the public interface. `python -m tests.public_surface` rewrites tests/public.txt.

Annotations are left out, since Python versions print them differently.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import textwrap
import tomllib
import typing
from enum import Enum
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import typer
from pydantic import BaseModel

from shardyard import cli
from shardyard_assets import convert
from shardyard_assets.catalog.schema import CatalogSettings, DatasetSettings
from shardyard_assets.catalog.traits import Timing
from shardyard_assets.recipes.registry import built_in_names, find_recipe

REPOSITORY = Path(__file__).parents[1]
LISTING = REPOSITORY / "tests/public.txt"
REWRITE = "python -m tests.public_surface"

OURS = "shardyard"
MODULES = [
    "shardyard_loaders",
    "shardyard_loaders.compat.hoho",
    "shardyard_loaders.compat.mdm",
    "shardyard_loaders.compat.raev2",
    "shardyard_loaders.compat.samudra",
    "shardyard_store",
    "shardyard",
    "shardyard.definitions",
    "shardyard.hoho",
    "shardyard_assets.convert",
    "shardyard_assets.recipes",
    "shardyard_assets.recipes.records",
]
# Objects that users receive, but never import or construct.
HANDED = {
    "Loader.stats": "shardyard_loaders.loader:Stats",
    "Loader.sampler": "shardyard_loaders.loader:_Sampler",
    "ShardyardResource.release()": "shardyard_assets.orchestration.resource:PinnedRelease",
}
# These classes also serve the built-in recipes, so only what the reference names is public.
_HOOKS = "Params derives params base list_inputs group summarise merge check finish user_code"
RECIPE_MEMBERS = {
    "Input": "key source size fields file _replace",
    "Listing": "__init__ inputs facts warnings",
    "Params": "",
    "Recipe": f"{_HOOKS} build schema read_back",
    "Record": "__init__",
    "RecordRecipe": f"{_HOOKS} records",
    "Sample": "key source content_hash columns members fields",
    "ShardJob": "inputs samples read digest reject folder summary",
    "SourceAccess": "files parent_shards",
    "SplitSource": "split location parent",
}
NOT_MADE_BY_USERS = {"DataloaderResult", "ShardyardError"}
PRIVATE_ARGUMENTS = {"Listing": {"passed_over"}, "Record": {"columns"}, "reject": {"traceback"}}
# Accelerate and pydantic look these up by name, so they cannot start with an underscore.
PRIVATE_MEMBERS = {
    "Loader": {"collate_fn", "prefetch_factor"},
    "ShardyardResource": {"model_config"},
}
# SHARDYARD_TRANSFER is an experiment, which has not been measured on a GPU.
PRIVATE_VARIABLES = {"SHARDYARD_TRANSFER", "SHARDYARD_WORKER_SLOT"}
PROTOCOLS = {"__len__", "__iter__", "__getitem__", "__enter__", "__exit__"}


def listing():
    sections = {name: module_lines(name) for name in MODULES}
    sections["Returned objects"] = [
        line for name, place in HANDED.items() for line in member_lines(name, resolve_name(place))
    ]
    sections["Commands"] = command_lines()
    sections["Catalog keys"] = catalog_lines()
    sections["Environment variables"] = variable_lines()
    parts = ["\n".join([f"# {title}", *lines]) for title, lines in sections.items()]
    heading = f"# All that users may rely on. After adding to it, run `{REWRITE}`."
    return "\n\n".join([heading, *parts]) + "\n"


def module_lines(name):
    module = import_module(name)
    for exported in sorted(module.__all__):
        value, title = getattr(module, exported), f"{name}.{exported}"
        if inspect.isclass(value):
            only = RECIPE_MEMBERS[exported].split() if ".recipes" in name else None
            yield from class_lines(title, value, only)
        elif inspect.isfunction(value):
            yield title + signature(value)
        else:
            yield f"{title} = {value!r}" if isinstance(value, str | int) else title


def class_lines(title, cls, only=None):
    made_by_users = cls.__name__ not in NOT_MADE_BY_USERS if only is None else "__init__" in only
    yield title + (signature(cls) if made_by_users else "")
    for base in ("torch.utils.data:IterableDataset", "torch.utils.data:Dataset"):
        if issubclass(cls, resolve_name(base)):
            yield f"{title} is a {base.replace(':', '.')}"
            break
    yield from member_lines(title, cls, only)


def member_lines(title, cls, only=None):
    ours = [each for each in cls.__mro__ if each.__module__.startswith(OURS)]
    names = {name for each in ours for name in (*vars(each), *instance_attributes(each))}
    if only is None:
        only = [name for name in names if not name.startswith("_") or name in PROTOCOLS]
    for name in sorted(
        names.intersection(only) - {"__init__", *PRIVATE_MEMBERS.get(cls.__name__, ())}
    ):
        member = inspect.getattr_static(cls, name, None)
        if name in PROTOCOLS or name == "_replace":
            yield f"{title}.{name}"
        elif isinstance(member, classmethod | staticmethod):
            yield f"{title}.{name}{signature(getattr(cls, name))}"
        elif inspect.isfunction(member):
            required = " [abstract]" if getattr(member, "__isabstractmethod__", False) else ""
            yield f"{title}.{name}{signature(member)}{required}"
        elif isinstance(member, property) and not member.fset:
            yield f"{title}.{name} [read-only]"
        elif isinstance(member, cached_property) or not callable(member) or inspect.isclass(member):
            yield f"{title}.{name}"
        else:
            raise TypeError(f"{title}.{name} is a kind of member that is not listed yet.")


def instance_attributes(cls):
    """Find attributes in the source, since most of these classes need data to be created."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def signature(function):
    hidden = {"self", *PRIVATE_ARGUMENTS.get(function.__name__, ())}
    parameters, after_hidden = [], False
    for each in inspect.signature(function).parameters.values():
        if each.name in hidden:
            after_hidden = each.name != "self"
            continue
        kind = each.KEYWORD_ONLY if after_hidden else each.kind
        default = Named(each.default.__name__) if inspect.isroutine(each.default) else each.default
        parameters.append(each.replace(annotation=each.empty, kind=kind, default=default))
    return str(inspect.Signature(parameters))


class Named(str):
    """A function's name, used instead of its repr, which holds a memory address."""

    __repr__ = str.__str__


def command_lines():
    scripts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    yield from (f"script {name}" for name in sorted(scripts))
    commands = {"shardyard": typer.main.get_command(cli.app)}
    commands |= {f"shardyard {name}": cli.load_command(name) for name in sorted(cli.COMMANDS)}
    for title, command in commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield " ".join([title, *map(argument_text, arguments)])
        options = [each for each in command.params if each not in arguments]
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for option in sorted(options, key=lambda each: each.opts):
            name = f"{title} {option.opts[0]}"
            yield f"{title} {option_text(option)}"
            yield from (f"{name} may be {each}" for each in choices(hints.get(option.name)))
    yield from sorted(converter_lines())


def argument_text(argument):
    text = argument.name.upper() + "..." * (argument.nargs == -1)
    default = "" if argument.default is None else f"={argument.default}"
    return text if argument.required else f"[{text}{default}]"


def option_text(option):
    text = ", ".join([*option.opts, *option.secondary_opts])
    if option.is_flag:
        return text + " = on" * bool(option.default)
    text += " VALUE" + "..." * option.multiple + " [required]" * option.required
    return text if option.default is None else f"{text} = {plain(option.default)}"


def converter_lines():
    """The flags of the original converter, which `convert.main` takes."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        convert.get_parser_args([])
    for action in parse.call_args.args[0]._actions:
        text = ", ".join(action.option_strings or [action.dest]) + " VALUE" * (action.nargs != 0)
        default = "" if action.default in (None, argparse.SUPPRESS) else f" = {action.default!r}"
        yield f"convert.main {text}{' [required]' * action.required}{default}"


def plain(value):
    return str(value.value if isinstance(value, Enum) else value)


def catalog_lines():
    yield from key_lines("", CatalogSettings)
    yield from key_lines("datasets.NAME.", DatasetSettings)
    for key in ("schedule", "verify"):
        yield from key_lines(f"datasets.NAME.{key}.", Timing)
    for name in sorted(built_in_names()):
        recipe = find_recipe(name, Path())
        yield f"recipe {name}"
        yield from key_lines(f"recipe {name}: params.", recipe.Params)
        yield from key_lines(f"recipe {name}: splits.NAME.", recipe.Split)


def key_lines(prefix, model):
    for name, field in sorted(model.model_fields.items()):
        key = prefix + (field.alias or name)
        default = field.get_default(call_default_factory=True)
        shown = json.dumps({} if isinstance(default, BaseModel) else default, default=str)
        yield f"{key} [required]" if field.is_required() else f"{key} = {shown}"
        yield from (f"{key} may be {each}" for each in choices(field.annotation))
        for part in leaves(field.annotation):
            if inspect.isclass(part) and issubclass(part, BaseModel):
                yield from key_lines(f"{key}.", part)


def choices(annotation):
    """The allowed values. Each is listed on its own line, so adding one changes no other line."""
    found = []
    for part in leaves(annotation):
        if isinstance(part, str):
            found.append(part)
        elif inspect.isclass(part) and issubclass(part, Enum):
            found += map(plain, part)
    return sorted(found)


def leaves(annotation):
    """The classes and the literal values of which an annotation is made."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Annotated:
        arguments = arguments[:1]
    if not arguments:
        yield annotation
    for each in arguments:
        yield from leaves(each)


def variable_lines():
    packages = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["mypy"]
    folders = (Path(import_module(name).__file__).parent for name in packages["packages"])
    texts = (path.read_text() for folder in folders for path in folder.rglob("*.py"))
    found = {name for text in texts for name in re.findall(r'"(SHARDYARD_[A-Z_]+)"', text)}
    return [f"${name}" for name in sorted(found - PRIVATE_VARIABLES)]


if __name__ == "__main__":
    LISTING.write_text(listing())
