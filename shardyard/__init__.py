"""Shardyard's front door: the command line, `build`, the Dagster definitions and the demo."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["build"]


def build(
    catalog: str | os.PathLike[str] | Mapping[str, Any], names: str | Sequence[str] | None = None
) -> dict[str, Any]:
    """Build the named datasets, or all of them. Return what `shardyard build --json` prints.

    `catalog` is a catalog's path, or its content as a dict, in which paths are relative to the
    working folder. Raises ShardyardError if a dataset could not be published.
    """
    from shardyard.building import build_catalog  # every command imports this package

    return build_catalog(catalog, [names] if isinstance(names, str) else names)
