import pytest

from tests.instances import new_instance


@pytest.fixture
def instance(project, tmp_path_factory):
    with new_instance(project, tmp_path_factory) as opened:
        yield opened
