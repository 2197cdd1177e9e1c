"""The keys of a dataset that only Dagster reads: when it runs, who owns it, how it is shown.

None of them enters a fingerprint or a version. Their values are checked here, by Dagster's rules,
because one that Dagster refused would hide every dataset of the catalog.
"""

import re
from collections.abc import Callable
from typing import Annotated, Self

from pydantic import AfterValidator, field_validator, model_validator

from shardyard_assets.catalog.cron import checked_cron, checked_timezone
from shardyard_assets.settings import Seconds, Settings

_LABEL = "[A-Za-z0-9_.-]"
_LABEL_RULE = "up to 63 ASCII letters, digits, '_', '-' and '.'"


def _matching(pattern: str, rule: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return checked


def _a_minute_or_more(seconds: int) -> int:
    if not 60 <= seconds <= 36500 * 86400:
        raise ValueError("it should be from a minute to a hundred years")
    return seconds


_owner = _matching(
    r"team:\S(.*\S)?|[A-Za-z0-9_][A-Za-z0-9._%+-]*@[A-Za-z0-9.-]+\.[A-Za-z]{2,7}",
    "an owner is an email address, or a team such as team:vision",
)
_tag_name = _matching(
    rf"(?!\.?dagster/)({_LABEL}{{1,63}}/)?{_LABEL}{{1,63}}",
    f"a tag's name has {_LABEL_RULE}, and may follow a prefix of your own and '/'",
)
_tag_value = _matching(f"{_LABEL}{{0,63}}", f"a tag's value has {_LABEL_RULE}")
_pool = _matching(r"\S+", "a pool's name is one word")
Age = Annotated[Seconds, AfterValidator(_a_minute_or_more)]


class Timing(Settings):
    """When a schedule runs. A plain string is taken as the cron line."""

    cron: Annotated[str, AfterValidator(checked_cron)]
    timezone: Annotated[str, AfterValidator(checked_timezone)] = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _from_line(cls, given: object) -> object:
        return given if isinstance(given, dict) else {"cron": checked_cron(str(given))}


class Freshness(Settings):
    """The ages at which a release is overdue, in seconds. A plain span is taken as `fail`."""

    fail: Age
    warn: Age | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_span(cls, given: object) -> object:
        return given if isinstance(given, dict) else {"fail": given}

    @model_validator(mode="after")
    def _warns_first(self) -> Self:
        if self.warn and self.warn >= self.fail:
            raise ValueError("`warn` should be shorter than `fail`")
        return self


class Traits(Settings):
    """Validated apart from the entry's other keys, so a bad one does not break derived datasets."""

    schedule: Timing | None = None
    verify: Timing | None = None
    auto: bool = False
    description: str | None = None
    owners: list[Annotated[str, AfterValidator(_owner)]] = []
    tags: dict[
        Annotated[str, AfterValidator(_tag_name)], Annotated[str, AfterValidator(_tag_value)]
    ] = {}
    freshness: Freshness | None = None
    pool: Annotated[str, AfterValidator(_pool)] | None = None

    @field_validator("owners", mode="before")
    @classmethod
    def _owners_as_list(cls, owners: object) -> object:
        listed = owners if isinstance(owners, list) else [owners]
        if any(isinstance(each, dict) for each in listed):
            raise ValueError("write a team as team:vision, with no space after the colon")
        return listed

    @field_validator("tags", mode="before")
    @classmethod
    def _tags_as_mapping(cls, tags: object) -> object:
        if isinstance(tags, dict):
            return {name: "" if value is None else value for name, value in tags.items()}
        names = tags if isinstance(tags, list) else [tags]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(
                "it should be `name: value` lines or a list of names, with numbers in quotes"
            )
        return dict.fromkeys(names, "")
