"""Finding the catalog, the store and the node's cache."""

import io
import os
import re
from pathlib import Path

import platformdirs
import yaml

from shardyard_store.errors import UsageError
from shardyard_store.io.nesting import YamlLimitError, compose_yaml
from shardyard_store.io.text import decode_text

CATALOG_NAME = "shardyard.yaml"
DEFAULT_STORE = "store"


def catalog_path(given: str | os.PathLike[str] | None = None) -> Path:
    """The catalog's path: `given`, else `SHARDYARD_CATALOG`, else in the working folder.

    The file need not exist.
    """
    path = Path(given or os.environ.get("SHARDYARD_CATALOG") or CATALOG_NAME).expanduser()
    return Path(os.path.abspath(path / CATALOG_NAME if path.is_dir() else path))


def read_catalog_tree(path: Path) -> yaml.Node | None:
    """Parse the catalog into YAML nodes, which keep line numbers and each value's exact text."""
    try:
        # Given a stream, PyYAML does not quote the bad line, which might hold a secret.
        text = io.StringIO(decode_text(path.read_bytes(), where=path))
        return compose_yaml(text)
    except FileNotFoundError:
        raise UsageError(
            f"There is no catalog at {path}. Write one with `shardyard init SOURCE`, "
            "or name one with --catalog or SHARDYARD_CATALOG."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        raise UsageError(_explain_syntax(path, error)) from error
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error


def expand_variables(text: str, where: str) -> str:
    """Expand each `${VAR}`. An unset variable is an error, as it would silently change a path."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UsageError(f"{where}: the environment variable {match[1]} is not set.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def resolve_location(location: str, base: Path) -> str:
    """Return a URL unchanged, or a path made absolute relative to `base`."""
    if "://" in location:
        return location
    return os.path.abspath(base / os.path.expanduser(location))


def find_store(given: str | os.PathLike[str] | None = None) -> str:
    """The store to read from: `given`, else `SHARDYARD_STORE`, else the catalog's store."""
    if location := given or os.environ.get("SHARDYARD_STORE"):
        return os.fspath(location)
    path = catalog_path()
    if not path.exists():
        raise UsageError(
            f"No store is named, and there is no catalog at {path}. "
            "Set SHARDYARD_STORE or SHARDYARD_CATALOG, or in Python pass store=."
        )
    location = DEFAULT_STORE
    tree = read_catalog_tree(path)
    for key, node in tree.value if isinstance(tree, yaml.MappingNode) else ():
        if key.value == "store" and isinstance(node, yaml.ScalarNode) and node.value:
            location = expand_variables(node.value, f"{path}, line {node.start_mark.line + 1}")
    return resolve_location(location, path.parent)


def cache_folder() -> Path:
    """The path of this node's cache folder, which need not exist."""
    given = os.environ.get("SHARDYARD_CACHE")
    return (
        Path(given).expanduser().absolute() if given else platformdirs.user_cache_path("shardyard")
    )


def _explain_syntax(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    problem = error.problem or "a syntax error"
    where = f"{path}, line {mark.line + 1}" if mark else path
    if isinstance(error, YamlLimitError):
        return f"{where}: {problem}."
    fix = ""
    if "'\\t'" in problem:
        fix = " Indent with spaces, not tabs."
    elif "mapping values" in problem:
        fix = " Check the indentation, and that a plain space follows each colon above."
    elif "'@'" in problem or "alias" in f"{error.context} {problem}":
        fix = " Quote a value that starts with '*' or '@', as in schedule: \"*/5 * * * *\"."
    elif "{" in problem or "scalar" in problem or "alphabetic" in problem:
        fix = " Check the indentation, and quote a value that holds '{', '*' or ': '."
    return f"{where}: this is not valid YAML: {problem}.{fix}"
