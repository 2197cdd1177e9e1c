"""Making a small source take the path of a large one."""

from unittest.mock import patch

from shardyard_assets.spilling import containers


def spilling_after(rows, merged_runs=3):
    limits = {"_IN_MEMORY": rows, "_CHUNK": max(2, rows // 16), "_MERGED_RUNS": merged_runs}
    return patch.multiple(containers, **limits)
