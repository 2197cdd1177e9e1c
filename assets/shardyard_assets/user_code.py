"""The user's own code, named as `module:callable`: loading it, and telling when it has changed."""

import ast
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source, resolve_name
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from shardyard_store.errors import UsageError, nearest_hint
from shardyard_store.hashing import hash_bytes

_LIBRARY_FOLDERS = {"site-packages", "shardyard_assets", "shardyard_loaders", "shardyard_store"}
_MOST_JOINS = 4
_loaded: dict[str, tuple[Path, str]] = {}
"""The file and its hash, for each of the user's modules as it was when we imported it."""


def _checked_reference(reference: str) -> str:
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError("it should be `module:name`, such as my_features:count_words")
    return reference


Reference = Annotated[str, AfterValidator(_checked_reference)]


def code_hashes(reference: str, base: Path) -> dict[str, str]:
    """Of the named module, and the modules under `base` that it imports. None of them is run."""
    return {name: digest for name, (_, digest) in _modules(reference, base).items()}


def load_object(reference: str, base: Path) -> Any:
    """Import what `reference` names, as its files are now, even if this process has seen others."""
    module_name, _, name = reference.partition(":")
    modules = _modules(reference, base)
    if str(base) in sys.path:
        sys.path.remove(str(base))
    sys.path.insert(0, str(base))
    # A module that the user's program imported itself is left as that program has it.
    if any(_loaded.get(name, found) != found for name, found in modules.items()):
        for each in _loaded:
            sys.modules.pop(each, None)
        _loaded.clear()
    for each, (path, _) in modules.items():
        if each not in sys.modules:
            _loaded[each] = modules[each]
            # Python trusts bytecode whose source has the same size and the same second.
            if _LIBRARY_FOLDERS.isdisjoint(path.parts):
                with suppress(OSError):
                    Path(cache_from_source(str(path))).unlink()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # a script may parse its arguments when imported
        cause = describe_error(error, base)
        raise UsageError(f"Importing '{module_name}' failed: {cause}.") from error
    if Path(module.__file__ or "").resolve() != modules[module_name][0].resolve():
        raise UsageError(f"{modules[module_name][0]} has the name of {module}. Rename the file.")
    try:
        return attrgetter(name)(module)
    except AttributeError:
        hint = nearest_hint(name, [each for each in vars(module) if each[0] != "_"])
        raise UsageError(f"{module.__file__} has no '{name}'. {hint}") from None


def _modules(reference: str, base: Path, added: Sequence[str] = ()) -> dict[str, tuple[Path, str]]:
    """`added` is the folders that the modules themselves may put on `sys.path`."""
    named = reference.partition(":")[0]
    importlib.invalidate_caches()
    found: dict[str, tuple[Path, str]] = {}
    waiting, seen = [named], set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if "." in name:
            waiting.append(name.rpartition(".")[0])
        spec = _find(name, [str(base), *added, *sys.path])
        if not spec or not spec.origin:
            continue
        path = Path(spec.origin)
        if name == named or _is_own(path, base):
            try:
                code = path.read_bytes()
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
            # A checkout with Windows line ends holds the same code.
            found[name] = (path, hash_bytes(code.replace(b"\r\n", b"\n")))
            if path.suffix == ".py":
                tree = _parsed(code, path)
                waiting += _imports(tree, spec.parent or "")
                if b"sys.path" in code and (more := _named_folders(tree, path, base) - {*added}):
                    return _modules(reference, base, [*added, *sorted(more)])
    if named not in found:
        raise UsageError(f"There is no module '{named}' in {base}, and none is installed.")
    return dict(sorted(found.items()))


def _find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Find a module without importing the packages above it."""
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, path) or (None if spec else _find_by_hook(part))
        if not spec:
            return None
        # A namespace package's own list would look for `part` on the global path.
        places = spec.submodule_search_locations
        path = list(places or ()) if spec.origin else [str(Path(each, part)) for each in path]
    if spec:
        spec.name = name
    return spec


def _find_by_hook(name: str) -> ModuleSpec | None:
    """`pip install -e` may add a finder of its own, and nothing to `sys.path`."""
    specs = (each.find_spec(name, None) for each in sys.meta_path if hasattr(each, "find_spec"))
    return next((spec for spec in specs if spec and spec.has_location), None)


def _named_folders(tree: ast.AST, path: Path, base: Path) -> set[str]:
    """The user's folders that a module can reach from its own by joining its strings.

    This stands in for running the module. A folder too many at worst rebuilds shards needlessly.
    """
    values = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    steps = [".", *(each.strip("/") for each in values if isinstance(each, str))]
    steps += [each for each in values if isinstance(each, str) and os.path.isabs(each)]
    folders = {str(each) for each in path.parents}
    for _ in range(_MOST_JOINS):
        joined = {os.path.normpath(os.path.join(each, step)) for each in folders for step in steps}
        folders = {e for e in joined if os.path.isdir(e) and _is_own(Path(e, path.name), base)}
    return folders


def _is_own(path: Path, base: Path) -> bool:
    """Under `base`, and no library: an environment, or Shardyard's clone, may lie there too."""
    if not path.is_relative_to(base):
        return False
    prefixes = [each for each in (sys.prefix, sys.base_prefix) if not base.is_relative_to(each)]
    folders = path.relative_to(base).parts[:-1]
    return not any(map(path.is_relative_to, prefixes)) and _LIBRARY_FOLDERS.isdisjoint(folders)


def _parsed(code: bytes, path: Path) -> ast.AST:
    try:
        return ast.parse(code, str(path))
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from error


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Every module that a module may import, inside functions too."""
    for node in ast.walk(tree):
        with suppress(ImportError):  # a relative import that leaves its package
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


def describe_error(error: BaseException, base: Path) -> str:
    """The error, and the last line of the user's own files that it passed through."""
    where, frame = "", error.__traceback__
    while frame:
        if _is_own(file := Path(frame.tb_frame.f_code.co_filename), base):
            where = f" ({file}, line {frame.tb_lineno})"
        frame = frame.tb_next
    return f"{type(error).__name__}: {error}{where}"
