"""`hf://datasets/ID[@REVISION]/PATH`: the files of one commit of a Hugging Face dataset."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from shardyard_assets.inputs.downloads.http import READ_TIMEOUT, HttpTransport
from shardyard_assets.inputs.patterns import select_names
from shardyard_assets.inputs.remote_file import DeniedError, RemoteFile, RemoteListing, retry_source
from shardyard_store.errors import SourceError, UsageError, needs_extra
from shardyard_store.hashing import hash_json
from shardyard_store.io.retry import TransientError, is_transient

_URL = re.compile(
    r"hf://datasets/(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)


def list_hub(url: str, options: Mapping[str, Any]) -> RemoteListing:
    """List a dataset's files with huggingface_hub, which finds the token, commit and checksums.

    The files go through our own download cache, since the library's would keep a second copy.
    """
    if not (match := _URL.fullmatch(url)):
        raise UsageError(f"{url} should be hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    with needs_extra("build", "An hf:// source"):
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    token, endpoint = options.get("token"), options.get("endpoint")
    api = hub.HfApi(endpoint=endpoint, token=token)
    repo, revision = match["id"], match["revision"] and unquote(match["revision"])

    def list_commit() -> tuple[str, dict[str, Any]]:
        try:
            commit = str(api.dataset_info(repo, revision=revision, timeout=READ_TIMEOUT).sha)
            tree = api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            return commit, {each.path: each for each in tree if hasattr(each, "blob_id")}
        except Exception as error:
            raise _translate_error(error, url) from None

    commit, entries = retry_source(list_commit)
    selection = select_names(match["path"] or "", entries, url)
    headers = build_hf_headers(token=token)
    files = []
    for name, path in selection.names.items():
        entry = entries[path]
        checksum = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"git:{entry.blob_id}"
        file_url = hub.hf_hub_url(
            repo, path, repo_type="dataset", revision=commit, endpoint=api.endpoint
        )
        shown = f"hf://datasets/{repo}@{commit}/{path}"
        transport = HttpTransport(file_url, headers)
        files.append(RemoteFile(name, shown, hash_json(checksum), checksum, entry.size, transport))
    return RemoteListing(files, selection.is_folder)


def _translate_error(error: Exception, url: str) -> Exception:
    """Translate an error of huggingface_hub, whose own message may quote the request's headers."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if status in (401, 403):
        return DeniedError.of(url, status)
    if status == 404:
        return SourceError(f"{url}: there is no such dataset or revision, or it needs a token.")
    if response is None:
        return TransientError(f"Cannot reach Hugging Face for {url} ({type(error).__name__})")
    if is_transient(response.status_code):
        return TransientError.from_status(url, response.status_code, response.headers)
    return SourceError(f"{url} answers {status}.")
