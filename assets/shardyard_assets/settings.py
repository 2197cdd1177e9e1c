"""The base class of catalog settings, and shared value types such as sizes and durations."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """A block of a catalog. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _parse_bytes(value: object) -> object:
    if not isinstance(value, str):
        return _reject_bool(value)
    match = re.fullmatch(r"(\d[\d_]*\.?\d*)\s*(?:([kmgt])(i?))?b?", value.strip().lower())
    if not match:
        raise ValueError("it should be a number of bytes, such as 500000000, 500MB or 1GiB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _parse_fraction(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d*\.?\d+)\s*%", value)):
        return float(Decimal(match[1]) / 100)  # in floats, 0.7 / 100 is less than 0.007
    return _reject_bool(value)


def _parse_seconds(value: object) -> int:
    # A bare number is refused: Slurm would read minutes where most people mean seconds.
    text = str(value).strip().lower()
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := re.fullmatch(r"(\d+)\s*([smhd])", text):
        return int(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    raise ValueError("it should be a span of time, such as 90s, 30m, 2h or 2:00:00")


Count = Annotated[int, Field(gt=0), BeforeValidator(_reject_bool)]
ByteCount = Annotated[int, Field(gt=0), BeforeValidator(_parse_bytes)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_fraction)]
Seconds = Annotated[int, Field(gt=0), BeforeValidator(_parse_seconds)]
Location = Annotated[str, Field(min_length=1)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""Annotates a list of text that may also be given as a single string."""


class SplitSettings(Settings):
    """The keys of one split. To add keys, a recipe sets its `Split` attribute to a subclass."""

    source: Location | None = None
