"""A real S3 server on loopback, with dummy keys, and with no console or update check."""

import os
import shutil
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.servers.ports import free_port
from tests.servers.programs import start_program

KEY, SECRET = "dummy-key", "dummy-secret-7c1f"
BUCKET = "shardyard"


def find_minio():
    return shutil.which("minio")


def client_environment(endpoint):
    """All that an S3 client would otherwise look up elsewhere."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def s3_client(endpoint):
    """botocore itself, to see the bucket apart from the code under test."""
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


@contextmanager
def running_minio(folder, host="127.0.0.1"):
    """Yields the endpoint of a server that has one empty bucket."""
    address = f"{host}:{free_port()}"
    (folder / "data").mkdir(parents=True, exist_ok=True)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_API_ODIRECT": "off",
        "MINIO_API_REQUESTS_MAX": "1000",
        "MINIO_CI_CD": "on",  # which lets it use the root disk
    }
    command = [find_minio(), "server", "--quiet", "--address", address, str(folder / "data")]
    server = start_program(command, folder / "log", env=environment)
    try:
        _wait_until_ready(f"http://{address}", server, folder / "log")
        with suppress(
            (client := s3_client(f"http://{address}")).exceptions.BucketAlreadyOwnedByYou
        ):
            client.create_bucket(Bucket=BUCKET)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(endpoint, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{endpoint}/minio/health/cluster"):
            return
        time.sleep(0.05)
    raise RuntimeError(f"minio did not start: {log.read_text()}")
