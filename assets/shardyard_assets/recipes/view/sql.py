"""Running a user's SQL expressions in a DuckDB that sees only the Arrow data it is given."""

import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardyard_store.errors import SourceError, nearest_hint

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "2GB",
    "threads": 1,  # several would add floats, and break ties, in a varying order
}
_TABLE_FUNCTIONS = {"unnest", "range", "generate_series"}
_DEPEND_ON_MACHINE = {"version", "getenv", "current_setting", "getvariable"}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
"""SQL's functions without parentheses, which are parsed as the names of columns."""
_TEXT_AS_NUMBER = re.compile(r"(?=.*VARCHAR).*(INT|DECIMAL|DOUBLE|FLOAT)")
"""Matches DuckDB's message when an expression has both text and a number."""

_connections: dict[tuple[int, int], "Connection"] = {}
"""A connection for each process and thread. None is closed, since that hangs after a fork."""
_registered: dict[int, set[str]] = {}
"""The names of the tables in each of those connections, by its id."""


def connect(spill: Path | None = None) -> "Connection":
    """Open a database without network, extensions or files, except for spilling into `spill`."""
    import duckdb

    connection = duckdb.connect(config=_SETTINGS | {"temp_directory": str(spill or "")})
    for setting in ("TimeZone = 'UTC'", "enable_external_access = false"):
        connection.execute(f"SET {setting}")
    connection.execute("SET enable_progress_bar = false; SET lock_configuration = true")
    return connection


def run(query: str, **tables: pa.Table) -> pa.Table:
    """Run a query on small tables. Connecting takes longer than that, so it is done only once."""
    connection = _shared_connection()
    # Unregistering is slow too, so a table stays until the next query, which usually replaces it.
    for name in _registered.get(id(connection), set()) - tables.keys():
        connection.unregister(name)
    _registered[id(connection)] = set(tables)
    for name, table in tables.items():
        connection.register(name, table)
    return connection.sql(query).to_arrow_table()


def append(connection: "Connection", name: str, rows: pa.Table) -> None:
    """Add rows to the table `name`, which is created on first use."""
    connection.register("$rows", rows)
    connection.execute(f'CREATE TABLE IF NOT EXISTS {quoted(name)} AS FROM "$rows" LIMIT 0')
    connection.execute(f'INSERT INTO {quoted(name)} FROM "$rows"')
    connection.unregister("$rows")


def tables_by_shard(
    connection: "Connection", query: str, shards: Sequence[int]
) -> Iterator[pa.Table]:
    """Stream the result of a query that is ordered by `$shard`, as one table for each shard."""
    reader = connection.sql(query).to_arrow_reader(1 << 14)
    pending = reader.schema.empty_table()
    for shard in shards:
        with suppress(StopIteration):
            while not len(pending) or pending["$shard"][-1].as_py() <= shard:
                batch = pa.Table.from_batches([reader.read_next_batch()])
                pending = pa.concat_tables([pending, batch])
        count = int(pending["$shard"].to_numpy().searchsorted(shard, side="right"))
        yield pending[:count].drop_columns("$shard")
        pending = pending[count:]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def sql_errors(subject: str) -> Iterator[None]:
    """Turn DuckDB's errors into ours. `subject` starts the message."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        cause = str(error).partition("\n")[0].rstrip(".")
        fix = "Correct it in the catalog."
        if isinstance(error, duckdb.BinderException) and _TEXT_AS_NUMBER.match(cause):
            fix = (
                "One value such as NA or 1,5 makes a whole column text. Correct the data, or write "
                "try_cast(COLUMN as double) in the catalog, which reads such values as null."
            )
        raise SourceError(f"{subject}: {cause}. {fix}") from None


@dataclass(frozen=True)
class Expression:
    """One SQL expression from the catalog."""

    catalog_key: str
    sql: str

    def __str__(self) -> str:
        return f"`{self.catalog_key}` ({' '.join(self.sql.split())})"

    @cached_property
    def nodes(self) -> list[dict[str, Any]]:
        """Every node of the expression's syntax tree. Raises SourceError if it does not parse."""
        tree = _syntax_tree(f"SELECT {self.sql}\n")
        if tree["error"]:
            raise self.error(f"is not valid SQL: {tree['error_message']}. Correct it.")
        enclosed = _syntax_tree(f"SELECT ({self.sql}\n)")
        if enclosed["error"] or len(tree["statements"][0]["node"].get("select_list", ())) != 1:
            raise self.error("is not a single expression. Write one, with no WHERE, AS or ';'.")
        return list(_nodes_in(enclosed["statements"][0]["node"]["select_list"]))

    @property
    def columns(self) -> list[list[str]]:
        """The names that it refers to, each split at its dots."""
        return [node["column_names"] for node in self._of_class("COLUMN_REF")]

    def uses_whole(self, table: str) -> bool:
        """Whether it may use columns of `table` without naming them, as `to_json(table)` does."""
        names = (".".join(parts).lower().removeprefix("samples.") for parts in self.columns)
        natural = any(n.get("ref_type") == "NATURAL" or n.get("using_columns") for n in self.nodes)
        return table.lower() in names or natural or any(self._of_class("STAR"))

    @property
    def spans_samples(self) -> bool:
        """Whether one sample's value can depend on other samples, by a window or a table."""
        reads_table = any(node.get("type") == "BASE_TABLE" for node in self.nodes)
        return reads_table or any(self._of_class("WINDOW"))

    def require_deterministic(self) -> None:
        for node in self.nodes:
            culprit = "SAMPLE" if node.get("sample") else ""
            if node.get("type") == "TABLE_FUNCTION":
                name = node["function"].get("function_name", "")
                if name not in _TABLE_FUNCTIONS:
                    raise self.error(f"calls {name}(), but can read only the parent and `join`.")
            elif (name := node.get("function_name", "").lower()) and name in _varying_functions():
                culprit = f"{name}()"
            elif name == "age" and _argument_count(node) == 1:
                culprit = "age() with one argument"
            elif (name := ".".join(node.get("column_names", ())).lower()) in _CLOCKS:
                culprit = name
            if culprit:
                raise self.error(
                    f"is not deterministic, as it uses {culprit}. For a random part of the "
                    "samples, give a split a `share`, or use md5(key). Write a date out."
                )

    def require_known_tables(self, known: Sequence[str]) -> None:
        """Refuse any other table, such as a file, or DuckDB's own, which describe the machine."""
        own = (each["key"] for n in self.nodes for each in n.get("cte_map", {}).get("map", ()))
        folded = {name.lower() for name in (*known, *own)}
        for node in self.nodes:
            if node.get("type") == "BASE_TABLE":
                name = ".".join(filter(None, (node.get("schema_name"), node["table_name"])))
                if name.lower() not in folded:
                    raise self.error(
                        f"reads '{name}', but can read only the parent and `join`. "
                        f"{nearest_hint(name, known)}"
                    )

    def require_known_columns(self, known: Sequence[str]) -> None:
        """Name the first column that is not among `known`, and the nearest one that is."""
        if any(self._of_class("SUBQUERY")) or any(self._of_class("LAMBDA")):
            return  # these bring names of their own, which only DuckDB can resolve
        folded = {name.lower() for name in known}
        for parts in self.columns:
            if (name := ".".join(parts).removeprefix("samples.")).lower() not in folded:
                qualified = [each for each in known if each.lower().endswith(f".{name.lower()}")]
                hint = f"Did you mean '{qualified[0]}'?" if qualified else nearest_hint(name, known)
                raise self.error(f"names no column '{name}'. {hint}")

    def error(self, problem: str) -> SourceError:
        return SourceError(f"{self} {problem}")

    def _of_class(self, name: str) -> Iterator[dict[str, Any]]:
        return (node for node in self.nodes if node.get("class") == name)


def _argument_count(call: dict[str, Any]) -> int:
    """Count a call's arguments. DuckDB parses the `x` of `x.f(y)` as the function's schema."""
    return len(call.get("children", call.get("arguments", ()))) + bool(call.get("schema"))


def _shared_connection() -> "Connection":
    if (owner := (os.getpid(), threading.get_ident())) not in _connections:
        _connections[owner] = connect()
    return _connections[owner]


def _syntax_tree(query: str) -> Any:
    [(tree,)] = _shared_connection().execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    try:
        return json.loads(tree)
    except RecursionError:
        return {"error": True, "error_message": "it is nested too deeply"}


def _nodes_in(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            node = list(node.values())
        if isinstance(node, list):
            pending += reversed(node)


@cache
def _varying_functions() -> frozenset[str]:
    """The functions whose result is not fixed by their arguments, and the macros that use one."""
    # With arguments, CONSISTENT_WITHIN_QUERY means that it depends on the time zone, which is set.
    query = """
        SELECT function_name, macro_definition,
            stability = 'VOLATILE' OR stability = 'CONSISTENT_WITHIN_QUERY' AND parameters = []
        FROM duckdb_functions()
    """
    functions = _shared_connection().execute(query).fetchall()
    varying = {name for name, _, varies in functions if varies} - {"error"}
    varying |= _DEPEND_ON_MACHINE | _CLOCKS
    macros = [(name, set(re.findall(r"\w+", sql.lower()))) for name, sql, _ in functions if sql]
    while more := {name for name, words in macros if words & varying} - varying:
        varying |= more
    return frozenset(varying)
