"""`hf://datasets/ID[@REVISION]/PATH`: the files of one commit of a Hugging Face dataset."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from shardyard_assets.inputs.downloads.http import TIMEOUT, HttpTransport
from shardyard_assets.inputs.downloads.retries import with_retries
from shardyard_assets.inputs.patterns import select_names
from shardyard_assets.inputs.remote_file import DeniedError, PassingError, RemoteFile, RemoteListing
from shardyard_store.errors import SourceError, UsageError, needs_extra
from shardyard_store.hashing import hash_json
from shardyard_store.io.retry import retry_after

_URL = re.compile(
    r"hf://datasets/(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


def list_hub(url: str, options: Mapping[str, Any]) -> RemoteListing:
    """huggingface_hub finds the token, the commit and the checksums.

    The bytes come through our own download, since the library's would keep a second copy.
    """
    if not (match := _URL.fullmatch(url)):
        raise UsageError(f"{url} should be hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    with needs_extra("build", "An hf:// source"):
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    token, endpoint = options.get("token"), options.get("endpoint")
    api = hub.HfApi(endpoint=endpoint, token=token)
    repo, revision = match["id"], match["revision"] and unquote(match["revision"])

    def ask() -> tuple[str, dict[str, Any]]:
        try:
            commit = str(api.dataset_info(repo, revision=revision, timeout=TIMEOUT[1]).sha)
            tree = api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            return commit, {each.path: each for each in tree if hasattr(each, "blob_id")}
        except Exception as error:
            raise _explained(error, url) from None

    commit, entries = with_retries(ask)
    selection = select_names(match["path"] or "", entries, url)
    headers = build_hf_headers(token=token)
    files = []
    for name, path in selection.names.items():
        entry = entries[path]
        checksum = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"git:{entry.blob_id}"
        at = hub.hf_hub_url(repo, path, repo_type="dataset", revision=commit, endpoint=api.endpoint)
        shown = f"hf://datasets/{repo}@{commit}/{path}"
        transport = HttpTransport(at, headers)
        files.append(RemoteFile(name, shown, hash_json(checksum), checksum, entry.size, transport))
    return RemoteListing(files, selection.is_folder)


def _explained(error: Exception, url: str) -> SourceError:
    """The library's own message may quote the request's headers."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if status in (401, 403):
        return DeniedError.of(url, status)
    if status == 404:
        return SourceError(f"{url}: there is no such dataset or revision, or it needs a token.")
    if response is not None:
        return PassingError(f"{url} answers {status}.", retry_after(response.headers))
    return PassingError(f"Cannot reach Hugging Face for {url} ({type(error).__name__}).")
