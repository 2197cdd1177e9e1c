"""A shard's fingerprint: a hash of exactly those things that determine its bytes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardyard_assets.inputs.listing import Input
from shardyard_assets.spilling.containers import column
from shardyard_store.hashing import hash_json


@dataclass(frozen=True)
class Method:
    """How a shard is made: every part of its fingerprint but the inputs."""

    recipe: str
    recipe_revision: int
    revision: int | str
    params: Mapping[str, Any]
    code: Mapping[str, str]
    summary: Mapping[str, Any]

    def made_from(self, inputs: Sequence[Input], digests: Iterable[str]) -> dict[str, Any]:
        """The fingerprint's parts, hashed separately so that a plan can tell which one changed."""
        return {
            "recipe": [self.recipe, self.recipe_revision],
            "revision": self.revision,
            "params": dict(self.params),
            "code": dict(self.code),
            "summary": {name: hash_json(value) for name, value in self.summary.items()},
            "count": len(inputs),
            "names": hash_json(_pairs(inputs, "key", "source")),
            "content": hash_json(list(digests)),
            "fields": hash_json(_pairs(inputs, "fields", "problem")),
        }


def _pairs(inputs: Sequence[Input], first: str, second: str) -> list[tuple[Any, Any]]:
    return list(zip(column(inputs, first), column(inputs, second), strict=True))


def fingerprint(made_from: Mapping[str, Any]) -> str:
    return hash_json(made_from)[:32]


def what_changed(old: Mapping[str, Any], new: Mapping[str, Any], unit: str) -> str:
    """Describe how two results of `Method.made_from` differ, as the reason a shard is stale."""
    gained = sorted(new["summary"].keys() - old["summary"].keys())
    reasons = [f"it gains {name}" for name in gained]
    if old["recipe"] != new["recipe"]:
        reasons.append("the recipe changed")
    if old["revision"] != new["revision"]:
        reasons.append(f"revision went from {old['revision']} to {new['revision']}")
    for name in _differing(old["params"], new["params"]):
        before, after = (each["params"].get(name, "its default") for each in (old, new))
        reasons.append(f"params.{name} went from {before} to {after}")
    if modules := _differing(old["code"], new["code"]):
        reasons.append(f"the code of {', '.join(modules)} changed")
    if old["count"] != new["count"]:
        reasons.append(f"its {unit} went from {old['count']:,} to {new['count']:,}")
    elif old["names"] != new["names"]:
        reasons.append(f"some of its {unit} were renamed or replaced")
    else:
        if old["content"] != new["content"]:
            reasons.append("the content of its source changed")
        if old["fields"] != new["fields"]:
            reasons.append("its labels, captions or other fields changed")
    if old["names"] == new["names"] and old["fields"] == new["fields"]:
        changed = _differing(old["summary"], new["summary"])
        reasons += [f"the dataset's {name} changed" for name in changed if name not in gained]
    return "; ".join(reasons)


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
