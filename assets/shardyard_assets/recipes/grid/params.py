"""The `params` of the `grid` recipe, and the settings of its splits."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from shardyard_assets.recipes.interface import Params
from shardyard_assets.settings import Count, Settings, SplitSettings
from shardyard_store.formats.grids.selection import parse_select
from shardyard_store.formats.grids.times import parse_date, parse_frequency


def _checked_date(text: str) -> str:
    parse_date(text)  # whether the day exists depends on the source's calendar
    return text


Date = Annotated[str, AfterValidator(_checked_date)]


class DateRange(Settings):
    start: Date | None = None
    end: Date | None = None
    """The end is exclusive."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.start and self.end and parse_date(self.start) >= parse_date(self.end):
            raise ValueError("`start` must come before `end`")
        return self


class GridSplit(DateRange, SplitSettings):
    pass


class GridParams(Params):
    # These files' content enters the summary, so their paths need not affect the version.
    not_in_version = frozenset({"means", "stds", "mask"})
    # These reach a shard only through its times and the summary.
    not_in_fingerprint = frozenset({"max_count", "static", "frequency", "gaps", "statistics"})

    prognostic: list[str] | str | None = None
    boundary: list[str] | str | None = None
    means: str | None = None
    stds: str | None = None
    mask: str | None = None
    """The name of a variable in the source, or the path of a file."""
    max_count: Count | None = None
    """The maximum number of times in a span."""
    static: list[str] | str | None = None
    select: Annotated[
        dict[str, str | int | float | list[float]], BeforeValidator(parse_select)
    ] = {}
    frequency: Annotated[str | int, BeforeValidator(parse_frequency)] | None = None
    gaps: Literal["error", "skip"] = "error"
    statistics: DateRange | None = None
    """The times of the split `train` that give statistics, climatology and an inferred mask."""
    dtype: Literal["float32", "float16"] = "float32"

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.means is None) != (self.stds is None):
            raise ValueError("`means` and `stds` go together, so give both or neither")
        return self
