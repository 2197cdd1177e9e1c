"""Validate YAML nodes against settings models, with line numbers in the errors.

Values are typed as in YAML 1.2, not 1.1: `no`, `007`, `2:00:00` and dates stay text. Where a
setting expects text, any value is kept as it was written, so a class named `1.50` keeps its zero.
"""

import io
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.io.locate import expand_variables
from shardyard_store.io.nesting import compose_yaml
from shardyard_store.io.secrets import without_secrets

M = TypeVar("M", bound=BaseModel)
Keys = tuple[str | int, ...]

_DICT_NAME = "<dict>"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}


@dataclass(frozen=True)
class Branch:
    """A node of the catalog's YAML, with its line and the keys that lead to it."""

    file: Path
    node: yaml.Node | None
    line: int = 1
    keys: Keys = ()

    @classmethod
    def of_dict(cls, content: Mapping[str, Any]) -> "Branch":
        """The root of a catalog that a program gives as a dict."""

        def plain(value: object) -> object:
            if isinstance(value, os.PathLike | date):
                return str(value)
            if isinstance(value, Mapping):
                return dict(value)
            raise TypeError(f"it holds a {type(value).__name__}, which YAML cannot")

        try:  # JSON is YAML in which all text is quoted, so no value changes its type
            text = json.dumps(content, default=plain, ensure_ascii=False, allow_nan=False)
            return cls(Path.cwd() / _DICT_NAME, compose_yaml(io.StringIO(text)))
        except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read the catalog: {error}.") from None

    @property
    def where(self) -> str:
        inside = f" ({'.'.join(map(str, self.keys))})" if self.keys else ""
        if self.file.name == _DICT_NAME:
            return f"The catalog{inside}"
        return f"{self.file}, line {self.line}{inside}"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {without_secrets(problem)}")

    def children(self) -> dict[str | int, "Branch"]:
        """The items of a list or mapping, with `<<` merges applied. A repeated key is an error."""
        if isinstance(self.node, yaml.SequenceNode):
            return {i: self._child(i, node, node) for i, node in enumerate(self.node.value)}
        merged: dict[str | int, Branch] = {}
        own: dict[str | int, Branch] = {}
        for key, node in self.node.value if isinstance(self.node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise self.error("a key should be a plain name. Quote a value that holds '{'.")
            child = self._child(key.value, key, node)
            if key.value == "<<":
                is_list = isinstance(node, yaml.SequenceNode)
                for base in child.children().values() if is_list else [child]:
                    merged = base.children() | merged
            elif key.value in own:
                raise child.error(f"'{key.value}' is also set on line {own[key.value].line}.")
            else:
                own[key.value] = child
        return merged | own

    def child(self, key: str | int) -> "Branch":
        """The branch under `key`, or an empty branch at this line if the key is absent."""
        return self.children().get(key) or Branch(self.file, None, self.line, (*self.keys, key))

    def validate(self, model: type[M], *, skip: Collection[str] = ()) -> M:
        """Validate this branch as a `model`, leaving out the keys in `skip`."""
        as_text: set[Keys] = set()
        while True:
            value = {} if self.node is None else self._value((), as_text, skip)
            try:
                return model.model_validate({} if value is None else value)
            except ValidationError as error:
                problems = error.errors()
            not_text = {p["loc"] for p in problems if p["type"] == "string_type"}
            if not_text <= as_text:
                # A misspelt key also makes the right one missing; the misspelling is the cause.
                first = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
                raise self._to_usage_error(first, model)
            as_text |= not_text

    def _child(self, key: str | int, mark: yaml.Node, node: yaml.Node) -> "Branch":
        return Branch(self.file, node, mark.start_mark.line + 1, (*self.keys, key))

    def _value(self, path: Keys, as_text: set[Keys], skip: Collection[str] = ()) -> Any:
        """Convert to Python values. Scalars whose path is in `as_text` stay strings."""
        if isinstance(self.node, yaml.ScalarNode):
            if "engine" in self.keys and "setup" in self.keys:  # the job's shell expands these
                return self.node.value
            text = expand_variables(self.node.value, self.where)
            return text if self.node.style or path in as_text else _parse_scalar(text)
        values: dict[str | int, Any] = {
            key: child._value((*path, key), as_text)
            for key, child in self.children().items()
            if key not in skip
        }
        if isinstance(self.node, yaml.SequenceNode):
            return list(values.values())
        # A key with no value, such as a bare `params:`, means the default.
        keeps_none = "splits" in path or "args" in path or self.keys[2:] == ("tags",)
        return {key: value for key, value in values.items() if value is not None or keeps_none}

    def _to_usage_error(self, problem: ErrorDetails, model: type[BaseModel]) -> UsageError:
        branch, keys = self, problem["loc"]
        for key in keys:
            branch = branch.children().get(key, branch)
        kind, given = problem["type"], problem["input"]
        if kind == "extra_forbidden":
            hint = nearest_hint(str(keys[-1]), _allowed_keys(model, keys[:-1]))
            return branch.error(f"unknown key '{keys[-1]}'. {hint}")
        if kind == "missing":
            return branch.error(f"the key '{keys[-1]}' is missing, or has no value.")
        if kind == "literal_error":
            hint = nearest_hint(str(given), re.findall(r"'(.*?)'", problem["ctx"]["expected"]))
            return branch.error(f"{given!r} is not allowed here. {hint}")
        if kind in ("model_type", "dict_type"):
            return branch.error("this should be a block of `key: value` lines.")
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        shown = "this" if isinstance(given, dict) else repr(given)
        return branch.error(f"{shown} is not allowed: {cause}.")


def _parse_scalar(text: str) -> object:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        with suppress(ValueError):  # Python refuses thousands of digits
            return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _allowed_keys(model: type[BaseModel], keys: Keys) -> list[str]:
    """The keys allowed in the block that `keys` lead to."""
    at_entry_name = False
    for key in keys:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if not at_entry_name and key in fields:
            annotation = fields[str(key)].annotation
            model = next(_models_in(annotation), model)
            at_entry_name = getattr(annotation, "__origin__", None) in (dict, list)
        else:
            at_entry_name = False  # this key is a user's name for an entry, not a field
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
