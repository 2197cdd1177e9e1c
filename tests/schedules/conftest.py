import shutil

import pytest

from shardyard_assets.orchestration.instance import dagster_home, open_instance


@pytest.fixture(scope="package")
def empty_home(tmp_path_factory):
    """Dagster takes a second to create its tables."""
    catalog = tmp_path_factory.mktemp("empty") / "shardyard.yaml"
    with open_instance(catalog):
        return dagster_home(catalog)


@pytest.fixture
def instance(project, empty_home):
    shutil.copytree(empty_home, dagster_home(project.catalog))
    with open_instance(project.catalog) as opened:
        yield opened
