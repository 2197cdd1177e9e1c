"""Dividing one split of the parent among a view's splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardyard_assets.inputs.listing import SplitSource
from shardyard_assets.recipes.view.params import ViewSplit

NO_SPLIT = -1
_DRAW = "$draw"
_DRAW_DIGITS = 13
"""How many hexadecimal digits of a hash make a draw."""


@dataclass(frozen=True)
class Rule:
    """Which samples a split takes, of those that no earlier rule has taken."""

    split: str
    where: str | None
    draws: tuple[int, int] | None
    """The range of draws that is the split's share."""


@dataclass(frozen=True)
class Division:
    """The rules for one split of the parent, in the order in which they apply."""

    parent_split: str
    rules: tuple[Rule, ...]
    group_by: str | None

    @classmethod
    def of(cls, parent_split: str, splits: Mapping[str, ViewSplit]) -> "Division":
        """Raises ValueError if the splits contradict each other."""
        _require_consistent(parent_split, splits)
        rules, start = [], Fraction(0)
        for name, split in splits.items():
            end = start + _exact_share(split)
            draws = (int(start * 16**_DRAW_DIGITS), int(end * 16**_DRAW_DIGITS))
            rules.append(Rule(name, split.where, draws if split.share else None))
            start = end
        # A condition comes before a share alone, and the split that takes the rest is last.
        rules.sort(key=lambda rule: (rule.where is None, rule.where is None and not rule.draws))
        group_by = next((split.group_by for split in splits.values() if split.share), None)
        return cls(parent_split, tuple(rules), group_by)

    @property
    def splits(self) -> list[str]:
        return [rule.split for rule in self.rules]

    @property
    def draws_shares(self) -> bool:
        return any(rule.draws for rule in self.rules)

    def expressions(self, earlier_draws: int) -> dict[str, str]:
        """Return the SQL of each column that `assign` needs.

        `earlier_draws` is how often the parent's samples have been divided by shares before. It
        is hashed too, or else a share of what remains after another share could be empty.
        """
        found = {f"$if{n}": rule.where for n, rule in enumerate(self.rules) if rule.where}
        if self.draws_shares:
            group = "key"
            if self.group_by:
                # 7.0 is drawn as 7, since one new row can turn a column's integers into floats.
                text = f"CAST(({self.group_by}\n) AS VARCHAR)"
                group = rf"coalesce(regexp_replace({text}, '^(-?\d+)\.0+$', '\1'), key)"
            digits = f"left(md5('{earlier_draws}:' || {group}), {_DRAW_DIGITS})"
            found[_DRAW] = f"CAST('0x' || {digits} AS BIGINT)"
        return found

    def assign(self, evaluated: pa.Table) -> NDArray[np.int16]:
        """Return the number of each sample's rule, or NO_SPLIT."""
        assigned = np.full(len(evaluated), NO_SPLIT, np.int16)
        for number, rule in enumerate(self.rules):
            takes = assigned == NO_SPLIT
            if rule.where:
                takes &= evaluated[f"$if{number}"].fill_null(False).to_numpy()
            if rule.draws:
                draws = evaluated[_DRAW].to_numpy()
                takes &= (rule.draws[0] <= draws) & (draws < rule.draws[1])
            assigned[takes] = number
        return assigned


def parent_split_of(source: SplitSource) -> str:
    assert isinstance(source.settings, ViewSplit)
    return source.settings.parent_split or source.split


def divisions_of(sources: Sequence[SplitSource]) -> list[Division]:
    """Group a view's splits by the parent's split. Raises ValueError for a contradiction."""
    by_parent: dict[str, dict[str, ViewSplit]] = {}
    for source in sources:
        assert isinstance(source.settings, ViewSplit)
        by_parent.setdefault(parent_split_of(source), {})[source.split] = source.settings
    return [Division.of(name, splits) for name, splits in by_parent.items()]


def _exact_share(split: ViewSplit) -> Fraction:
    """The share as it was typed, so that 0.7, 0.2 and 0.1 add up to exactly 1."""
    return Fraction(str(split.share or 0))


def _require_consistent(parent_split: str, splits: Mapping[str, ViewSplit]) -> None:
    shared = {name: split for name, split in splits.items() if split.share}
    if (total := sum(map(_exact_share, shared.values()))) > 1:
        raise ValueError(
            f"the shares of {', '.join(shared)} add up to {float(total):g} of the parent's "
            f"'{parent_split}', which is above 1. Lower them"
        )
    rest = [name for name, split in splits.items() if not split.share and not split.where]
    if len(rest) > 1:
        raise ValueError(
            f"the splits '{rest[0]}' and '{rest[1]}' both take the rest of the parent's "
            f"'{parent_split}', so they would have the same samples. Give one a `share` or `where`"
        )
    groupings = {split.group_by for split in splits.values() if split.share or split.group_by}
    if groupings and not shared:
        raise ValueError("`group_by` says how a `share` is drawn. Add a share, or remove it")
    if len(groupings) > 1:
        raise ValueError(
            f"the shares of the parent's '{parent_split}' differ in `group_by`, which would put a "
            "group into several splits. Give each split that has a share the same `group_by`"
        )
