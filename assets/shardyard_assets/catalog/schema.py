"""Models of the catalog's keys. Recipes and engines define the models of their own settings."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from shardyard_assets.catalog.traits import Traits
from shardyard_assets.engines import EngineSettings
from shardyard_assets.settings import Fraction, Location, OneOrMany, Settings
from shardyard_assets.user_code.references import Reference
from shardyard_store.io.locate import DEFAULT_STORE
from shardyard_store.releases.store import NAME_PATTERN


def checked_name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name):
        raise ValueError("a name is made of letters, digits, '_' and '-', and starts with neither")
    return name


Name = Annotated[str, AfterValidator(checked_name)]
Strictness = Literal["warn", "error", "off"]


class CheckSettings(Settings):
    max_rejected: Fraction = 0
    leakage: Strictness = "warn"
    duplicates: Strictness = "warn"
    max_shrink: Fraction = 0.5
    custom: Annotated[list[Reference], OneOrMany] = []

    @field_validator("custom")
    @classmethod
    def _distinct(cls, custom: list[str]) -> list[str]:
        if len(set(map(check_label, custom))) < len(custom):
            raise ValueError("it names a check twice, or two whose names are too much alike")
        return custom


def check_label(name: str) -> str:
    """Convert a check's name to the characters that Dagster allows.

    The ':' of a custom check becomes '__', which no built-in check's name contains.
    """
    return re.sub(r"\W", "_", name.replace(":", "__"), flags=re.ASCII)


class DatasetSettings(Traits):
    recipe: str
    source: Location | None = None
    splits: Annotated[dict[Name, dict[str, Any]], Field(min_length=1)] = {"train": {}}
    parent: Annotated[Location | None, Field(alias="from")] = None
    storage_options: dict[str, Any] = {}
    params: dict[str, Any] = {}
    checks: CheckSettings = CheckSettings()
    revision: int | str = 0
    engine: EngineSettings | None = None

    @field_validator("splits", mode="before")
    @classmethod
    def _as_mapping(cls, splits: object) -> object:
        if isinstance(splits, dict):
            return {name: split or {} for name, split in splits.items()}
        names = splits if isinstance(splits, list) else [splits]
        if not all(isinstance(name, str) for name in names):
            raise ValueError("it should be a list of names, in quotes if they are numbers")
        if len(set(names)) < len(names):
            raise ValueError("it names a split twice")
        return {name: {} for name in names}


class CatalogSettings(Settings):
    store: Location = DEFAULT_STORE
    engine: EngineSettings = EngineSettings()
    webhook: Any = None
    datasets: dict[str, Any] = {}
