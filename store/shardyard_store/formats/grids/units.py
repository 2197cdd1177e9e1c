"""Comparing the `units` attributes of two files, which may spell one unit in several ways."""

import re
from collections import Counter

_SYNONYMS = {
    "k": r"kelvins?|(deg|degrees?)_?k(elvin)?",
    "degc": r"celsius|(°|deg|degrees?)_?c(elsius)?",
    "hpa": r"mb|mbar|millibars?|hectopascals?",
    "pa": r"pascals?",
    "m": r"met(er|re)s?",
    "cm": r"centimet(er|re)s?",
    "s": r"sec|seconds?",
    "%": r"percent",
}


def same_units(one: str, other: str) -> bool:
    """Whether these may be the same, as `m s**-1` and `m/s` are. No units fit any."""
    return not one.strip() or not other.strip() or _powers(one) == _powers(other)


def is_pressure(units: str) -> bool:
    return _powers(units) in ({"hpa": 1}, {"pa": 1})


def is_length(units: str) -> bool:
    return _powers(units) in ({"m": 1}, {"cm": 1}, {"km": 1})


def _powers(units: str) -> dict[str, int]:
    powers: Counter[str] = Counter()
    text = re.sub(r"\*\*|\^", "", re.sub(r"\b(deg|degrees?) ", r"\1_", units.lower()))
    for index, part in enumerate(text.split("/")):
        for term in filter(None, re.split(r"[\s*]+|(?<=[a-z\d])\.(?=[a-z])", part)):
            match = re.fullmatch(r"([^\d-]+)(-?\d+)?", term)
            name, power = (match[1], int(match[2] or 1)) if match else (term, 1)
            name = next((k for k, other in _SYNONYMS.items() if re.fullmatch(other, name)), name)
            powers[name] += -power if index else power
    return {name: power for name, power in powers.items() if power and name != "1"}
