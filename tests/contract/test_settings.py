"""What is particular to one cloud: its credentials, its addresses and its client's settings."""

import json
import sys
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

from shardyard_assets.inputs.downloads.filesystems import list_filesystem
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.io.opening import open_folder
from shardyard_store.io.secrets import without_secrets
from tests.servers import azurite
from tests.servers.minio import KEY, SECRET
from tests.servers.raw import PLAIN, answering, self_signed
from tests.servers.scripted import scripted_server


@pytest.fixture
def configure(monkeypatch):
    """Set a client's options in fsspec's configuration."""
    return lambda protocol, **options: monkeypatch.setitem(fsspec.config.conf, protocol, options)


@pytest.fixture
def profile(bucket, tmp_path, monkeypatch):
    """Writes the file that is the only source of AWS credentials."""
    path = tmp_path / "aws"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(path))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    return lambda **values: path.write_text(
        "[default]\n" + "".join(f"{name} = {value}\n" for name, value in values.items())
    )


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("new", "new.s3.eu-south-1.amazonaws.com/x/a"),
        ("with.dots", "s3.eu-south-1.amazonaws.com/with.dots/x/a"),
    ],
)
def test_aws_is_read_in_the_bucket_s_region(bucket, configure, monkeypatch, name, address):
    """Every request goes to a proxy on loopback, which answers in AWS's place."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    configure("s3", use_ssl=False)

    def head(request):
        request.send_response(200)
        request.send_header("x-amz-bucket-region", "eu-south-1")
        request.send_header("Content-Length", "0")
        request.end_headers()

    with scripted_server() as proxy:
        monkeypatch.setattr(proxy.RequestHandlerClass, "do_HEAD", head, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        assert open_folder(f"s3://{name}/x").read("a") is None
    [url] = proxy.requests
    assert url.startswith(f"http://{address}?")
    assert "/eu-south-1/s3/" in parse_qs(urlsplit(url).query)["X-Amz-Credential"][0]
    assert proxy.headers_seen[0]["Proxy-Authorization"] == "Basic bWU6cEBzcw=="  # me:p@ss


def test_renewed_aws_credentials_are_read_again(bucket, profile):
    import botocore.session

    sts = botocore.session.Session().create_client(
        "sts",
        "us-east-1",
        endpoint_url=bucket.endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )

    def renew():
        role = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="dummy")
        key, secret, token = map(
            role["Credentials"].get, ("AccessKeyId", "SecretAccessKey", "SessionToken")
        )
        valid[0] = key
        profile(aws_access_key_id=key, aws_secret_access_key=secret, aws_session_token=token)

    valid = [""]
    bucket.proxy.fault = lambda seen: None if valid[0] in seen.head else "400 ExpiredToken"
    folder = open_folder(bucket.url)
    renew()
    folder.write("a", b"1")
    assert folder.read("a") == b"1"
    renew()
    assert folder.read("a") == b"1"
    renew()
    folder.write("a", b"2")
    valid[0] = "renewed late"
    threading.Timer(0.5, renew).start()
    assert folder.read("a") == b"2"


def test_a_source_is_listed_with_renewed_credentials(s3, profile):
    s3.put("a.tar", b"1")
    profile(aws_access_key_id="revoked", aws_secret_access_key=SECRET)
    fsspec.filesystem("s3").connect()
    profile(aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    assert [file.name for file in list_filesystem(s3.url, {}).files] == ["a.tar"]
    assert "=revoked/" in s3.proxy.requests[0].head


def test_credentials_that_stay_expired_are_named(bucket, monkeypatch):
    monkeypatch.setenv("SHARDYARD_TIMEOUT", "0.2")
    bucket.proxy.fail_at_random(1, ["400 ExpiredToken"])
    with pytest.raises(StoreError, match=r"ExpiredToken.*AWS_PROFILE"):
        open_folder(bucket.url).read("a")


def test_a_credential_process_may_fail_once(bucket, profile, tmp_path):
    bucket.put("a", b"1")
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    script = tmp_path / "keys.sh"
    script.write_text(f"mkdir {tmp_path}/failed 2>/dev/null && exit 1\necho '{keys}'\n")
    profile(credential_process=f"sh {script}")
    assert open_folder(bucket.url).read("a") == b"1"
    assert (tmp_path / "failed").exists()


def test_the_requester_pays_for_s3(bucket, configure):
    configure("s3", requester_pays=True)
    bucket.proxy.fault = lambda seen: (
        None if "x-amz-request-payer: requester" in seen.head.lower() else "403 AccessDenied"
    )
    folder = open_folder(bucket.url)
    for name in "ab":
        folder.write(name, b"123")
        assert (folder.read(name), folder.read_range(name, 1, 1)) == (b"123", b"2")
    assert "SignedHeaders=host%3Bx-amz-request-payer" in bucket.proxy.requests[-1].head


@pytest.mark.parametrize("given", ["in the profile", "to s3fs", "nowhere"])
def test_s3_trusts_the_client_s_ca_bundle(bucket, profile, configure, tmp_path, monkeypatch, given):
    context, certificate = self_signed(tmp_path, "IP:127.0.0.1")
    bundle = {"ca_bundle": certificate} if given == "in the profile" else {}
    profile(aws_access_key_id=KEY, aws_secret_access_key=SECRET, **bundle)
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    if given == "to s3fs":
        configure("s3", client_kwargs={"verify": str(certificate)})
    with answering(PLAIN, context=context) as (url, _):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url.removesuffix("/file"))
        folder = open_folder("s3://bucket")
        if given != "nowhere":
            assert folder.read_range("a", 2, 4) == b"2345"
            return
        for use in (folder.read, folder.names):
            with pytest.raises(StoreError, match="is not trusted"):
                use("a")


def test_s3fs_itself_reads_when_it_has_settings_of_its_own(bucket, configure):
    configure("s3", s3_additional_kwargs={"ExpectedBucketOwner": "111122223333"})
    bucket.put("a", b"123")
    assert open_folder(bucket.url).read_range("a", 1, 1) == b"2"
    assert all("111122223333" in seen.head for seen in bucket.proxy.requests)


def test_a_google_token_that_is_revoked_is_replaced(google, google_server):
    folder = open_folder(google.url)
    folder.write("a", b"1")
    assert folder.read("a") == b"1"
    google_server.tokens.clear()
    assert folder.read("a") == b"1"


def test_the_requester_pays_for_google(google, google_server, configure):
    google_server.requester_pays.update(google_server.buckets)
    with pytest.raises(StoreError, match="refuses the request"):
        open_folder(google.url).read("a")
    configure("gs", requester_pays="dummy")
    folder = open_folder(google.url)
    folder.write("a", b"1")
    assert folder.read("a") == b"1"


def test_azure_is_read_with_a_shared_access_signature(azure, container, monkeypatch):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    arguments = azurite.ACCOUNT, container.container_name, azurite.KEY
    signature = generate_container_sas(*arguments, permission="rwl", expiry=expiry)
    text = azurite.connection_string(azure.proxy.url, f"SharedAccessSignature={signature}")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    folder = open_folder(azure.url)
    folder.write("a/b", b"1")
    assert (folder.read("a/b"), folder.names("a")) == (b"1", ["b"])
    with pytest.raises(StoreError, match="refuses the request") as raised:
        folder.remove(["a/b"])
    assert "sig=" not in str(raised.value)


def test_azure_is_read_with_the_token_of_an_identity(configure, tmp_path, monkeypatch):
    asked = []

    class Identity:
        async def get_token(self, scope, **_):
            asked.append(scope)
            return SimpleNamespace(token="dummy", expires_on=sys.maxsize)

    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    context, certificate = self_signed(tmp_path, "IP:127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with scripted_server(context) as server:
        server.answers["/box/x/a"] = b"1"
        host = urlsplit(server.url).netloc
        configure("abfs", account_name="dummy", account_host=host, credential=Identity())
        assert open_folder("az://box/x").read("a") == b"1"
    assert asked == ["https://storage.azure.com/.default"]
    assert server.headers_seen[0]["Authorization"] == "Bearer dummy"
    assert server.headers_seen[0]["x-ms-version"] >= "2017-11-09"  # the first to take tokens


def test_the_folders_of_azure_s_hierarchical_namespace_are_no_files(azure, container):
    container.upload_blob("a/b", b"", metadata={"hdi_isfolder": "true"})
    azure.put("a/b/c", b"")
    folder = open_folder(azure.url)
    assert ([each.name for each in folder.walk("a")], folder.names("a")) == (["a/b/c"], ["b"])
    assert (folder.size("a/b"), folder.size("a/b/c")) == (None, 0)


def test_an_azure_container_is_no_login():
    url = "abfss://box@dummy.dfs.core.windows.net/x"
    assert without_secrets(f"at {url}?sig=hush") == f"at {url}"
    assert without_secrets("abfs://box:hush@dummy/x https://hush@host") == (
        "abfs://dummy/x https://host"
    )
    with pytest.raises(UsageError, match="holds credentials"):
        open_folder(f"{url}?sig=hush")
