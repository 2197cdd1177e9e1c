"""Resolve `module:name` references to the user's code, and detect changes to that code."""

import importlib
import re
import symtable
import sys
from contextlib import suppress
from importlib.util import cache_from_source, decode_source
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from shardyard_assets.user_code.modules import LIBRARY_FOLDERS, find_modules, is_own
from shardyard_store.errors import UsageError, nearest_hint

_DYNAMIC_NAMES = re.compile(r"import\s*\*|__getattr__|sys\.modules|\b(globals|locals|vars|exec)\(")
_loaded: dict[str, tuple[Path, str]] = {}
"""The path and hash of each of the user's modules, at the time when we imported it."""


def _checked_reference(reference: str) -> str:
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError("it should be `module:name`, such as my_features:count_words")
    return reference


Reference = Annotated[str, AfterValidator(_checked_reference)]


def code_hashes(reference: str, base: Path) -> dict[str, str]:
    """Hash the referenced module and the modules under `base` that it imports, running none."""
    return {name: digest for name, (_, digest) in find_modules(reference, base).items()}


def require_name(reference: str, base: Path) -> None:
    """Check that the module may define the name, without running it, so a typo starts no job."""
    module_name, _, name = reference.partition(":")
    path, _ = find_modules(reference, base)[module_name]
    name = name.partition(".")[0]
    # In a package, the name may be a submodule.
    if path.suffix != ".py" or path.name == "__init__.py":
        return
    if _DYNAMIC_NAMES.search(code := decode_source(path.read_bytes())):
        return
    try:
        symbols = symtable.symtable(code, str(path), "exec").get_symbols()
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from error
    names = [each.get_name() for each in symbols if each.is_local() or each.is_declared_global()]
    if name not in names:
        hint = nearest_hint(name, [each for each in names if each[0] != "_"])
        raise UsageError(f"{path} has no '{name}'. {hint}")


def load_object(reference: str, base: Path) -> Any:
    """Import the referenced object, reloading the user's modules if their files have changed."""
    module_name, _, name = reference.partition(":")
    modules = find_modules(reference, base)
    if str(base) in sys.path:
        sys.path.remove(str(base))
    sys.path.insert(0, str(base))
    # Only modules that we imported are reloaded, never those that the user's program did.
    if any(_loaded.get(name, found) != found for name, found in modules.items()):
        for each in _loaded:
            sys.modules.pop(each, None)
        _loaded.clear()
    for each, (path, _) in modules.items():
        if each not in sys.modules:
            _loaded[each] = modules[each]
            # Python reuses stale bytecode if an edit keeps the source's size and mtime second.
            if LIBRARY_FOLDERS.isdisjoint(path.parts):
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


def describe_error(error: BaseException, base: Path) -> str:
    """Format an error, with the last line of the user's code in its traceback."""
    where, frame = "", error.__traceback__
    while frame:
        if is_own(file := Path(frame.tb_frame.f_code.co_filename), base):
            where = f" ({file}, line {frame.tb_lineno})"
        frame = frame.tb_next
    return f"{type(error).__name__}: {error}{where}"
