"""A view's expressions as one query, and its result for one shard of the parent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.recipes.view import sql
from shardyard_assets.recipes.view.frames import in_canonical_form, read_frame
from shardyard_assets.recipes.view.params import EXACT, SAMPLES, ViewParams, ViewSplit
from shardyard_assets.recipes.view.splits import Division
from shardyard_assets.recipes.view.sql import Expression, quoted
from shardyard_store.errors import SourceError
from shardyard_store.releases.released_shards import ReleasedShard

POSITION = "$position"
"""The column that gives a sample's row in the parent's shard."""
COMPARED = "$compared"
"""The column that holds the value of `dedupe.by`."""
FAILS = "The view's SQL fails"

_PASSES = "$passes"


@dataclass(frozen=True)
class Query:
    """What a view computes for the samples of one split of its parent."""

    parent_split: str
    schema: pa.Schema
    """The parent's columns that the expressions may name."""
    where: str | None
    columns: Mapping[str, str]
    """The SQL of the view's own columns, and then of those that only the build needs."""

    @classmethod
    def of(
        cls, params: ViewParams, division: Division, schema: pa.Schema, earlier_draws: int
    ) -> "Query":
        columns = params.columns | division.expressions(earlier_draws)
        if params.dedupe:
            columns[COMPARED] = compared_sql(params.dedupe.by, schema)
        return cls(division.parent_split, schema, params.where, columns)

    def samples(self, shard: ReleasedShard, joined: pa.Table | None) -> pa.Table:
        """Return a shard's rows of the table `samples`. Each alias is a column of structs."""
        frame = read_frame(shard, self.schema)
        added = {
            "split": pa.repeat(self.parent_split, len(frame)),
            POSITION: pa.array(np.arange(len(frame))),
        }
        if joined is not None:
            added |= dict(zip(joined.column_names, joined.columns, strict=True))
        return pa.table(frame.columns + list(added.values()), frame.column_names + list(added))

    def evaluate(self, samples: pa.Table) -> pa.Table:
        """Return `POSITION` and the columns, for the samples of one shard that pass `where`."""
        where = f"WHERE ({self.where}\n)" if self.where else ""
        with sql.sql_errors(FAILS):
            result = sql.run(f"SELECT {self._select_list} FROM {SAMPLES} {where}", samples=samples)
        return in_parent_order(result)

    @property
    def across_shards(self) -> str:
        """The SQL of `evaluate` for all shards at once. Windows see the rows before `where`."""
        split = self.parent_split.replace("'", "''")
        passes = f"split = '{split}' AND ({self.where or 'true'}\n)"
        return (
            f'SELECT * EXCLUDE ("{_PASSES}") FROM (SELECT "$shard", {self._select_list}, '
            f'{passes} AS "{_PASSES}" FROM {SAMPLES}) WHERE "{_PASSES}" ORDER BY "$shard"'
        )

    @property
    def _select_list(self) -> str:
        named = (f"({text}\n) AS {quoted(name)}" for name, text in self.columns.items())
        return ", ".join([quoted(POSITION), *named])


def in_parent_order(result: pa.Table) -> pa.Table:
    positions = result[POSITION].to_numpy()
    order = np.argsort(positions, kind="stable")
    if (np.diff(positions[order]) == 0).any():
        raise SourceError(f"{FAILS}: it gives several rows for one sample. Remove the unnest().")
    return in_canonical_form(result, order)


def compared_sql(by: str, schema: pa.Schema) -> str:
    """Return the SQL for `dedupe.by`.

    `content_hash` compares what the `duplicates` check does, which is the media hash where there
    is one. A file's own hash is put in that form too, so that `images` and `tars` can be compared.
    """
    if by != EXACT:
        return by
    media = "nullif(media_hash, content_hash)" if "media_hash" in schema.names else "NULL"
    return f"""coalesce({media}, sha256('["' || content_hash || '"]'))"""


def expressions_of(params: ViewParams, sources: Sequence[SplitSource]) -> list[Expression]:
    """List all the SQL of a view's entry."""

    def keyed() -> Iterator[tuple[str, str | None]]:
        yield from ((f"columns.{name}", text) for name, text in params.columns.items())
        yield "where", params.where
        yield "dedupe.by", params.dedupe.by if params.dedupe else None
        for source in sources:
            assert isinstance(source.settings, ViewSplit)
            yield f"splits.{source.split}.where", source.settings.where
            yield f"splits.{source.split}.group_by", source.settings.group_by

    return [Expression(key, text) for key, text in keyed() if text]


def names_in(expressions: Sequence[Expression], table: str = SAMPLES) -> set[str] | None:
    """Return every name that may be a column of `table`, in lower case; or None for all."""
    if any(each.uses_whole(name) for each in expressions for name in (table, SAMPLES)):
        return None
    names = {part.lower() for each in expressions for parts in each.columns for part in parts}
    return names | {"media_hash"} if EXACT in names else names


def as_spelled(schema: pa.Schema, expressions: Sequence[Expression]) -> pa.Schema:
    """Where two columns differ only in case, which SQL ignores, keep the one that the SQL names."""
    spelled = {part for each in expressions for parts in each.columns for part in parts}
    for first, second in combinations(schema.names, 2):
        if first.lower() == second.lower() in map(str.lower, spelled):
            if (first in spelled) == (second in spelled):
                raise SourceError(
                    f"The parent has the columns '{first}' and '{second}', which SQL cannot tell "
                    "apart. Use only one of them, spelled exactly."
                )
            return as_spelled(
                schema.remove(schema.names.index(second if first in spelled else first)),
                expressions,
            )
    return schema


def check_expressions(
    expressions: Sequence[Expression], parent: pa.Schema, joins: Mapping[str, pa.Schema]
) -> None:
    """Try each expression on no rows, so that an error names its key in the catalog."""
    for alias in joins:
        if alias.lower() in {"split", *map(str.lower, parent.names)}:
            raise SourceError(
                f"The alias '{alias}' in `join` is also a column of the parent. Rename the alias."
            )
    structs = [pa.field(alias, pa.struct(list(schema))) for alias, schema in joins.items()]
    samples = pa.schema([*parent, pa.field("split", pa.string()), *structs])
    tables = {name: schema.empty_table() for name, schema in {**joins, SAMPLES: samples}.items()}
    known = samples.names + [f"{alias}.{name}" for alias in joins for name in joins[alias].names]
    earlier = ["key"]
    for expression in expressions:
        expression.require_known_tables(list(tables))
        query = f"SELECT {', '.join(earlier)}, ({expression.sql}\n) FROM {SAMPLES}"
        try:
            with sql.sql_errors(f"{expression} fails"):
                kind = sql.run(query, **tables).schema.types[-1]
        except SourceError:
            expression.require_known_columns(known)
            raise
        group, _, name = expression.catalog_key.rpartition(".")
        if group == "columns":
            _require_storable(expression, name, kind)
            earlier.append(f"({expression.sql}\n) AS {quoted(name)}")
            known.append(name)
        elif name == "where" and kind != pa.bool_():
            raise expression.error(f"gives {kind}, and not true or false. Compare it with a value.")


def stored_columns(evaluated: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    """Convert the view's own columns to the types in which they are stored."""
    with_types = {name: _stored_type(name, evaluated[name].type) for name in names}
    try:
        return {name: pc.cast(evaluated[name], kind) for name, kind in with_types.items()}
    except pa.ArrowInvalid as error:
        raise SourceError(f"A value of `columns` cannot be stored: {error}. Cast it.") from None


def _stored_type(name: str, kind: pa.DataType) -> pa.DataType:
    if name == "label" or (pa.types.is_decimal(kind) and not kind.scale):
        return pa.int64()
    if pa.types.is_decimal(kind):
        return pa.float64()
    return pa.string() if pa.types.is_dictionary(kind) else kind


def _require_storable(expression: Expression, name: str, kind: pa.DataType) -> None:
    stored = _stored_type("", kind)
    if name == "text" and stored != pa.string():
        raise expression.error(f"gives {kind}, and not text. Cast it to VARCHAR.")
    if name == "label" and not pa.types.is_integer(stored) and stored != pa.bool_():
        raise expression.error(f"gives {kind}, and not a class number. Map it to one with CASE.")
    if pa.types.is_nested(stored):
        raise expression.error(f"gives {kind}, and a column holds a single value. Pick one.")
