"""The catalog keys of a view."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from shardyard_assets.recipes.interface import Params
from shardyard_assets.settings import Fraction, Location, OneOrMany, Settings, SplitSettings
from shardyard_store.releases.store import NAME_PATTERN
from shardyard_store.releases.views import ROLE_MEMBERS

EXACT = "content_hash"
DEFAULT_DISTANCE = 31
SAMPLES = "samples"
"""The name of the parent's sample table in SQL."""

_FIXED_COLUMNS = ("key", "split", "source", "content_hash", "media_hash", "fields")
_REF = re.compile(rf"{NAME_PATTERN.pattern}(@[\w.-]+)?")


def names_dataset(location: str) -> bool:
    """Whether a value of `join` is a REF. A file's name has a suffix, which a dataset's cannot."""
    return bool(_REF.fullmatch(location))


def _checked_identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            "a name in SQL is made of letters, digits and '_', and starts with no digit"
        )
    return name


def _checked_ref(ref: str) -> str:
    if not names_dataset(ref):
        raise ValueError("it should name a dataset of the catalog")
    return ref


Sql = Annotated[str, Field(min_length=1)]
Identifier = Annotated[str, AfterValidator(_checked_identifier)]
Ref = Annotated[str, AfterValidator(_checked_ref)]


class Dedupe(Settings):
    by: Sql
    distance: Annotated[int, Field(ge=0, le=64, strict=True)] | None = None
    similarity: Annotated[Fraction, Field(gt=0)] | None = None
    against: Annotated[list[Ref], Field(max_length=100), OneOrMany] = []

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        measures = [each for each in (self.distance, self.similarity) if each is not None]
        if len(measures) > 1:
            raise ValueError(
                "give `distance` for a hash or `similarity` for an embedding, not both"
            )
        if measures and self.by == EXACT:
            raise ValueError(f"{EXACT} is compared exactly, so it takes no distance or similarity")
        return self


class ViewParams(Params):
    join: dict[Identifier, Location] = {}
    where: Sql | None = None
    columns: dict[Identifier, Sql] = {}
    dedupe: Dedupe | None = None

    # What the joins give is in each shard's fingerprint, so a joined file may move.
    not_in_version = frozenset({"join"})

    @field_validator("join", "columns")
    @classmethod
    def _distinct_in_sql(cls, named: dict[str, str]) -> dict[str, str]:
        if len({name.lower() for name in named}) < len(named):
            raise ValueError("two of its names differ only in case, which SQL ignores")
        return named

    @field_validator("join")
    @classmethod
    def _no_alias_is_samples(cls, join: dict[str, str]) -> dict[str, str]:
        if SAMPLES in map(str.lower, join):
            raise ValueError(f"'{SAMPLES}' is the parent's table. Choose another alias")
        return join

    @field_validator("columns")
    @classmethod
    def _may_be_replaced(cls, columns: dict[str, str]) -> dict[str, str]:
        for name in columns:
            if name.lower() in _FIXED_COLUMNS:
                raise ValueError(f"a view cannot replace '{name}'. Choose another name")
            if name != name.lower() in ROLE_MEMBERS:
                raise ValueError(f"write '{name}' as '{name.lower()}'")
        return columns


class ViewSplit(SplitSettings):
    parent_split: Annotated[Location | None, Field(alias="from")] = None
    where: Sql | None = None
    share: Annotated[Fraction, Field(gt=0)] | None = None
    group_by: Sql | None = None
