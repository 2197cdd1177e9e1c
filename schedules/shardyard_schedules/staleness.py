"""Deciding whether a schedule's tick has anything to build."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.catalog import DatasetEntry
from shardyard_schedules.surveys import Surveyor


@dataclass(frozen=True)
class Decision:
    run: bool
    reason: str


def check_staleness(
    catalog: Path, family: Sequence[DatasetEntry], since: float, deadline: float
) -> Decision | None:
    """Plan every dataset, since a child that failed is stale even if its parent is current.

    Plans that started after `since` are reused. Returns None if one goes on after `deadline`.
    """
    blocked: dict[str, str] = {}
    others = []
    for dataset in family:
        name = dataset.name
        if waits_for := sorted(blocked.keys() & dataset.parents):
            blocked[name] = f"{name} waits for {waits_for[0]}."
            continue
        if not (survey := Surveyor(catalog, name, probe=True).survey(deadline, since)):
            return None
        if survey.state == "blocked":
            blocked[name] = f"{name} is blocked. {survey.reason}"
        elif survey.state == "current":
            others.append(survey.reason)
        else:  # the run downloads a pending source; any other error fails it, and is reported
            return Decision(True, f"{name}: {survey.reason}")
    return Decision(False, " ".join([*(blocked.values() or ["Nothing is stale."]), *others]))
