import pytest

from shardyard_loaders import Images
from tests.loaders.data import write_tars


@pytest.fixture(scope="session")
def tars(tmp_path_factory):
    """21 labelled PNGs of 12x8 in three tars. No test may change them."""
    return write_tars(tmp_path_factory.mktemp("tars"), [7, 1, 13])


@pytest.fixture(scope="session")
def images(tars):
    return Images(tars)


@pytest.fixture(scope="session")
def others(tmp_path_factory):
    """Ten more, whose keys start with `b`."""
    return Images(write_tars(tmp_path_factory.mktemp("others"), [10], prefix="b"))
