"""Where Dagster's history is kept. Finding it does not import Dagster, which takes seconds."""

import os
from pathlib import Path


def dagster_home(catalog: Path) -> Path:
    """Return `DAGSTER_HOME` if it is set, else a folder beside the catalog."""
    given = os.environ.get("DAGSTER_HOME")
    return Path(given).expanduser().absolute() if given else catalog.parent / ".shardyard/dagster"
