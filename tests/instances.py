"""Dagster instances for tests. Creating the tables takes a second, so that is done once."""

import shutil

from shardyard_assets.orchestration.instance import dagster_home, open_instance


def new_instance(project, tmp_path_factory):
    """Open the Dagster instance that the project's commands will use, as a context manager."""
    empty = tmp_path_factory.getbasetemp() / "empty-dagster/shardyard.yaml"
    if not dagster_home(empty).exists():
        with open_instance(empty):
            pass
    shutil.copytree(dagster_home(empty), dagster_home(project.catalog))
    return open_instance(project.catalog)
