from contextlib import closing

import pytest

from tests.assets.inputs.downloads.server import Server


@pytest.fixture
def server():
    with closing(Server()) as started:
        yield started
