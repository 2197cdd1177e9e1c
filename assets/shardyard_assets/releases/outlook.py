"""Predicting the outcome of a build, from its plan and from the last build's outcome."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shardyard_assets.checks.user_checks import code_of_checks
from shardyard_assets.planning.plan import Plan
from shardyard_assets.recipes.interface import ANNOTATIONS
from shardyard_assets.recipes.registry import code_of
from shardyard_assets.releases.diff import changed_values
from shardyard_store.hashing import hash_json
from shardyard_store.releases.documents import DamagedError
from shardyard_store.releases.manifest import LastBuild
from shardyard_store.releases.shards import ShardRecord
from shardyard_store.releases.store import StoredDataset


@dataclass(frozen=True)
class Outlook:
    """Whether a dataset needs a build."""

    state: Literal["stale", "changed", "unpublished", "current", "rolled_back", "failed"]
    reason: str
    """A full sentence that explains the state."""

    @property
    def needs_build(self) -> bool:
        return self.state in ("stale", "changed", "unpublished")


def basis_of(plan: Plan, records: Mapping[str, ShardRecord]) -> dict[str, str]:
    """Hash everything that determines a release and its checks. Every shard must have a record."""
    dataset = plan.dataset
    shards = (records[planned.part.id].shard for planned in plan.shards)
    summary = dict(plan.summary)
    annotations = summary.pop(ANNOTATIONS, None)
    parts: dict[str, Any] = {
        "set of shards": [[shard.id, shard.fingerprint, shard.checksum] for shard in shards],
        # All parameters, since one that does not affect the version may be a check's threshold.
        "params": dataset.recipe.params.model_dump(mode="json", exclude_defaults=True),
        "code": code_of(dataset.recipe_name, dataset.recipe),
        "summary of the source": summary,
        "location of the source": [[s.split, plan.parent or s.location] for s in dataset.splits],
        "settings of the checks": dataset.checks.model_dump(mode="json"),
        "code of the checks": code_of_checks(dataset.checks.custom, dataset.recipe.base),
    }
    if plan.view or plan.joins:
        parts["links to its parents"] = [plan.view and plan.view.model_dump(), plan.joins]
    if annotations:
        parts["annotations"] = annotations
    return {name: hash_json(value)[:16] for name, value in parts.items()}


def outlook(plan: Plan, stored: StoredDataset) -> Outlook:
    """Predict a build's outcome. This reads a few small files, and writes none."""
    if stale := plan.stale:
        share = f"{len(stale):,} of {len(plan.shards):,} shards"
        return Outlook("stale", f"{share} must be built; {stale[0].part.id}: {stale[0].reason}.")
    if plan.repairs:
        return Outlook("stale", f"{plan.repairs[0]} is missing or damaged.")
    last = None
    with suppress(DamagedError):  # the next build replaces it
        last = stored.last_build()
    if last is None or not last.basis:
        return Outlook("unpublished", "Every shard is built, but their release is not checked.")
    basis = basis_of(plan, {s.part.id: s.record for s in plan.shards if s.record})
    if "annotations" not in last.basis:  # gaining them alone is no reason to build
        basis.pop("annotations", None)
    if changed := changed_values(last.basis, basis):
        return Outlook("changed", f"Changed since the last build: the {', the '.join(changed)}.")
    if last.version is None:
        return _after_failure(plan, last)
    return _after_success(plan, stored, last.version)


def _after_failure(plan: Plan, last: LastBuild) -> Outlook:
    if last.planned_on != plan.latest:  # checks may compare a release with `latest`
        return Outlook("changed", "`latest` has moved since the last build failed its checks.")
    failed = [check for check in last.checks if check.outcome == "failed"]
    cause = " ".join(" ".join(check.message.splitlines()[:2]) for check in failed[:1])
    return Outlook(
        "failed",
        "The last build of these same inputs and settings failed "
        f"{', '.join(check.name for check in failed)}. {' '.join(cause.split()).rstrip('.')}. "
        f"`shardyard status {plan.dataset.name}` says more.",
    )


def _after_success(plan: Plan, stored: StoredDataset, version: str) -> Outlook:
    pointers = stored.pointers.read()
    if version in pointers.rolled_back:
        return Outlook("rolled_back", rolled_back_note(stored.name, version))
    if version != pointers.latest:
        return Outlook("unpublished", f"The source makes {version}, which is not `latest`.")
    with suppress(DamagedError):
        if plan.released and stored.rejects(version):  # it is empty if the manifest is damaged
            return Outlook("current", f"{stored.name}@{version} is current.")
    return Outlook("stale", f"The manifest or the rejects of {version} must be written again.")


def rolled_back_note(name: str, version: str) -> str:
    return (
        f"The source still makes {version}, which was rolled back, so `latest` stays where it is. "
        f"To publish it after all, run `shardyard tag {name}@{version} latest`."
    )
