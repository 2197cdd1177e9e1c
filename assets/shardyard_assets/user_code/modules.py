"""Find the user's modules that a `module:name` reference depends on, without running them."""

import ast
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from shardyard_store.errors import UsageError
from shardyard_store.hashing import hash_bytes

LIBRARY_FOLDERS = {"site-packages", "shardyard_assets", "shardyard_loaders", "shardyard_store"}
_MAX_JOINS = 4
_FRONT_DOOR_HASH = "a799ba20aa9a48f9fa5d21ce4f80f881869f59648f23b09d3b3084a861955f04"
"""The hash that stands for `shardyard/__init__.py`, whatever that file holds.

A checkout of Shardyard under the catalog's folder counts as the user's code. This is the value in
the fingerprints of format 1, so an upgrade rebuilds nothing.
"""


def find_modules(
    reference: str, base: Path, extra_paths: Sequence[str] = ()
) -> dict[str, tuple[Path, str]]:
    """Return the path and hash of the referenced module and of the user's modules it imports.

    `extra_paths` are folders that those modules may add to `sys.path`.
    """
    named = reference.partition(":")[0]
    importlib.invalidate_caches()
    found: dict[str, tuple[Path, str]] = {}
    pending, seen = [named], set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if "." in name:
            pending.append(name.rpartition(".")[0])
        spec = _find_spec(name, [str(base), *extra_paths, *sys.path])
        if not spec or not spec.origin:
            continue
        path = Path(spec.origin)
        if name == "shardyard" and is_own(path, base):
            found[name] = (path, _FRONT_DOOR_HASH)
        elif name == named or is_own(path, base):
            try:
                code = path.read_bytes()
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
            # A checkout with Windows line ends holds the same code.
            found[name] = (path, hash_bytes(code.replace(b"\r\n", b"\n")))
            if path.suffix == ".py":
                tree = _parse(code, path)
                pending += _imports(tree, spec.parent or "")
                if b"sys.path" in code and (
                    more := _possible_path_entries(tree, path, base) - {*extra_paths}
                ):
                    return find_modules(reference, base, [*extra_paths, *sorted(more)])
    if named not in found:
        raise UsageError(f"There is no module '{named}' in {base}, and none is installed.")
    return dict(sorted(found.items()))


def _find_spec(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Find a module without importing the packages above it."""
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, path) or (None if spec else _find_by_hook(part))
        if not spec:
            return None
        # A namespace package's own search locations would look `part` up on `sys.path`.
        locations = spec.submodule_search_locations
        path = list(locations or ()) if spec.origin else [str(Path(each, part)) for each in path]
    if spec:
        spec.name = name
    return spec


def _find_by_hook(name: str) -> ModuleSpec | None:
    """Ask the import hooks: `pip install -e` may add one instead of an entry in `sys.path`."""
    specs = (each.find_spec(name, None) for each in sys.meta_path if hasattr(each, "find_spec"))
    return next((spec for spec in specs if spec and spec.has_location), None)


def _possible_path_entries(tree: ast.AST, path: Path, base: Path) -> set[str]:
    """Guess which of the user's folders a module may add to `sys.path`, without running it.

    The guesses join the module's string constants to its parent folders. An extra folder at worst
    causes a needless rebuild.
    """
    values = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    segments = [".", *(each.strip("/") for each in values if isinstance(each, str))]
    segments += [each for each in values if isinstance(each, str) and os.path.isabs(each)]
    folders = {str(each) for each in path.parents}
    for _ in range(_MAX_JOINS):
        joined = {
            os.path.normpath(os.path.join(each, segment))
            for each in folders
            for segment in segments
        }
        folders = {e for e in joined if os.path.isdir(e) and is_own(Path(e, path.name), base)}
    return folders


def is_own(path: Path, base: Path) -> bool:
    """Whether `path` is the user's code: under `base`, but not in an environment or Shardyard."""
    if not path.is_relative_to(base):
        return False
    prefixes = [each for each in (sys.prefix, sys.base_prefix) if not base.is_relative_to(each)]
    folders = path.relative_to(base).parts[:-1]
    return not any(map(path.is_relative_to, prefixes)) and LIBRARY_FOLDERS.isdisjoint(folders)


def _parse(code: bytes, path: Path) -> ast.AST:
    try:
        return ast.parse(code, str(path))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from error


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Every module that a module may import, inside functions too."""
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import beyond the top-level package
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package).rstrip(".")
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
            elif (
                isinstance(node, ast.Call)
                and ast.unparse(node.func).endswith(("import_module", "__import__"))
                and isinstance(first := next(iter(node.args), None), ast.Constant)
            ):
                yield resolve_name(str(first.value), package)
