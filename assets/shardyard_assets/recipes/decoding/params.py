"""The parameters with which images are decoded and resized, and the report of guessed ranges."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, FiniteFloat, TypeAdapter

from shardyard_assets.recipes.interface import Params
from shardyard_assets.recipes.split_tables import SplitTable, all_shards
from shardyard_assets.settings import Count
from shardyard_store.formats.images.any_format import DecodeOptions
from shardyard_store.formats.images.depth import PixelRange

ASSUMED_MAX = "assumed_max"
"""The sample table's column for the value that was taken for white, where that was a guess."""

_COUNT, _PAIR = TypeAdapter(Count), TypeAdapter(tuple[Count, Count])
_NUMBERS = TypeAdapter(list[FiniteFloat])


def _side_or_sides(value: object) -> object:
    """Pick one type of the union before validating, so that an error mentions only that type."""
    if not isinstance(value, list | tuple):
        return _COUNT.validate_python(value)
    if len(value) != 2:
        raise ValueError("it should be one number, or [height, width]")
    return _PAIR.validate_python(value)


Size = Annotated[int | tuple[int, int], BeforeValidator(_side_or_sides)]


def frame_of(size: Size | None) -> tuple[int, int] | None:
    """A `size` parameter as (height, width)."""
    return (size, size) if isinstance(size, int) else size


def _black_and_white(value: object) -> object:
    numbers = _NUMBERS.validate_python(value) if isinstance(value, list | tuple) else []
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise ValueError("it should be [black, white], the smaller first, such as [0, 4095]")
    return numbers


class DecodeParams(Params):
    pixel_range: Annotated[PixelRange, BeforeValidator(_black_and_white)] | None = None
    """The values of black and white in images of more than 8 bits. Guessed if it is not set."""
    accept_stray_bytes: bool = False
    """Accept a JPEG that has stray bytes before its end marker, which damage may also leave."""

    @property
    def decode_options(self) -> DecodeOptions:
        return DecodeOptions(self.pixel_range, self.accept_stray_bytes)


def with_guesses(table: pa.Table, assumed_max: Sequence[int | None]) -> pa.Table:
    """Append the column of guesses to a shard's sample table, unless there were none."""
    if not any(assumed_max):
        return table
    return table.append_column(ASSUMED_MAX, pa.array(assumed_max, pa.int32()))


def guess_warnings(splits: Mapping[str, SplitTable]) -> list[str]:
    """One warning that counts the guessed ranges in all splits, and names an image of each."""
    counts: dict[int, int] = {}
    examples: dict[int, str] = {}
    shards = all_shards(each for each in splits.values() if ASSUMED_MAX in each.schema.names)
    for table in (each for each in shards if ASSUMED_MAX in each.schema.names):
        for found in pc.value_counts(table[ASSUMED_MAX].drop_null()).to_pylist():
            white = found["values"]
            counts[white] = counts.get(white, 0) + found["counts"]
            examples.setdefault(white, table["key"][pc.index(table[ASSUMED_MAX], white).as_py()])
    if not counts:
        return []
    guesses = (
        f"0..{white} for {count:,}, such as '{examples[white]}'"
        for white, count in sorted(counts.items())
    )
    return [
        f"The range of images of more than 8 bits was guessed from each one's values: "
        f"{'; '.join(guesses)}. To give all one scale, set `pixel_range: [0, {max(counts)}]`, or "
        "the true range, in `params`."
    ]
