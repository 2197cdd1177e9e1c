"""The keys of a catalog. A recipe's `params` and an engine's keys stand with their owners."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from shardyard_assets.engines import EngineSettings
from shardyard_assets.settings import Fraction, Location, Settings
from shardyard_store.locate import DEFAULT_STORE
from shardyard_store.store import NAME_PATTERN


def checked_name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name):
        raise ValueError("a name is made of letters, digits, '_' and '-', and starts with neither")
    return name


Name = Annotated[str, AfterValidator(checked_name)]


class CheckSettings(Settings):
    max_rejected: Fraction = 0
    leakage: Literal["warn", "error", "off"] = "warn"


class DatasetSettings(Settings):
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
    datasets: dict[str, Any] = {}
