"""Parsing JSON and YAML within limits, so that no file exhausts the stack or runs for ever."""

import json
from typing import IO, Any, NamedTuple

import yaml

MAX_JSON_DEPTH = 100
MAX_YAML_DEPTH = 50
MAX_YAML_VALUES = 1_000_000
MAX_YAML_CHARACTERS = 100_000_000

TOO_DEEP = f"it is nested more than {MAX_JSON_DEPTH} levels deep"
_CONTAINERS = (dict, list, tuple)


def parse_json(data: bytes | str) -> Any:
    """Like `json.loads`, but also raise ValueError beyond `MAX_JSON_DEPTH` levels."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if len(data) > 2 * MAX_JSON_DEPTH:
        require_shallow(value)
    return value


def require_shallow(value: object) -> None:
    """Raise ValueError if lists and dicts are nested beyond `MAX_JSON_DEPTH` levels."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_JSON_DEPTH):
        if not level:
            return
        # By identity, so that a value that holds one list many times is not multiplied out.
        found = {
            id(child): child
            for each in level
            for child in (each.values() if isinstance(each, dict) else each)
            if isinstance(child, _CONTAINERS)
        }
        level = list(found.values())
    if level:
        raise ValueError(TOO_DEEP)


class YamlLimitError(yaml.MarkedYAMLError):
    """The YAML is valid, but too deep or too large once its aliases are written out."""


def compose_yaml(stream: IO[str]) -> yaml.Node | None:
    """Like `yaml.compose`, but raise YamlLimitError at the first value that is over a limit."""
    node: yaml.Node | None = yaml.compose(stream, _BoundedLoader)
    return node


class _Size(NamedTuple):
    """The size of a node with every alias written out."""

    levels: int
    values: int
    characters: int


class _BoundedLoader(yaml.SafeLoader):
    def __init__(self, stream: IO[str]) -> None:
        super().__init__(stream)
        self._open_levels = 0
        self._sizes: dict[yaml.Node, _Size] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        mark = event.start_mark
        if isinstance(event, yaml.CollectionStartEvent):
            self._check(_Size(1, 1, 0), mark)
        self._open_levels += 1
        node = super().compose_node(parent, index)
        self._open_levels -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._sizes[node] = self._measure(node)
        elif node not in self._sizes:
            raise YamlLimitError(problem="this value contains itself", problem_mark=mark)
        self._check(self._sizes[node], mark)
        return node

    def _measure(self, node: yaml.Node) -> _Size:
        if isinstance(node, yaml.ScalarNode):
            return _Size(0, 1, len(node.value))
        is_list = isinstance(node, yaml.SequenceNode)
        children = node.value if is_list else [each for pair in node.value for each in pair]
        sizes = [self._sizes[child] for child in children]
        return _Size(
            1 + max((size.levels for size in sizes), default=0),
            1 + sum(size.values for size in sizes),
            sum(size.characters for size in sizes),
        )

    def _check(self, size: _Size, mark: Any) -> None:
        if self._open_levels + size.levels > MAX_YAML_DEPTH:
            problem = f"this is nested more than {MAX_YAML_DEPTH} levels deep"
        elif size.values > MAX_YAML_VALUES or size.characters > MAX_YAML_CHARACTERS:
            problem = (
                f"with every alias written out, this holds more than {MAX_YAML_VALUES:,} values "
                f"or {MAX_YAML_CHARACTERS:,} characters"
            )
        else:
            return
        raise YamlLimitError(problem=problem, problem_mark=mark)
