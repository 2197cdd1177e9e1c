import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.loopback import sitecustomize
from tests.servers.bucket import own_bucket
from tests.servers.minio import find_minio, running_minio
from tests.slow import slow_tests

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Set at import, so that fixtures of every scope and their subprocesses stay on this machine.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    DAGSTER_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",  # idle threads spin, and slow the tests beside them
    HF_HUB_DISABLE_TELEMETRY="1",
    PYTHONPATH=str(Path(sitecustomize.__file__).parent),
    HF_ENDPOINT="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # it calls gRPC, which the audit hook cannot see
)
for name in ("SHARDYARD_STORE", "SHARDYARD_CATALOG", "DAGSTER_HOME", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)


# A shell starts background jobs with Ctrl-C ignored, and our subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def node_cache(tmp_path_factory):
    os.environ["SHARDYARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public samples that the repository is not allowed to ship."""
    folder = os.environ.get("SHARDYARD_TEST_DATA")
    if not folder:
        pytest.skip("SHARDYARD_TEST_DATA names no folder of real samples")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if not find_minio():
        pytest.skip("it needs an S3 server: put `minio` on the PATH")
    with running_minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint):
    with own_bucket(s3_endpoint) as bucket:
        yield bucket


def pytest_configure(config):
    """Hide GPUs except under `-m gpu`, since tests start more ranks than there are GPUs."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the markers
def pytest_collection_modifyitems(items):
    """Run first the files that mostly wait, so that their waiting overlaps other tests."""
    slow = slow_tests()
    for item in items:
        if item.nodeid.partition("[")[0] in slow:
            item.add_marker("slow")
    waiting = {item.path for item in items if item.get_closest_marker("waits")}
    items.sort(key=lambda item: item.path not in waiting)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With SHARDYARD_TEST_ALL set, a skipped test fails, unless it needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("SHARDYARD_TEST_ALL"):
        reason = report.longrepr[2]
        if "GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"This test must run here. {reason}"
    return report


@pytest.fixture
def project(tmp_path):
    from tests.helpers import Project

    return Project(tmp_path / "project")
