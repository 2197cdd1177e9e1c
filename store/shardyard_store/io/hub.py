"""A folder of a Hugging Face dataset. Its own client makes several limited calls for each read."""

import os
from typing import Any

from shardyard_store.errors import MissingError
from shardyard_store.io.http import RefusedError
from shardyard_store.io.object_store import ObjectFolder
from shardyard_store.io.redirects import KeptRedirects
from shardyard_store.io.remote import FileRange, RemoteFolder, Stat


class HubFolder(ObjectFolder):
    denied_fix = "Check HF_TOKEN, and that the dataset's licence has been accepted."

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._redirects = KeptRedirects(expected=True)
        self._requests: dict[str, tuple[str, dict[str, str]]] = {}

    def stat(self, name: str) -> Stat | None:
        return RemoteFolder.stat(self, name)

    def _get(self, name: str, offset: int, size: int | None) -> FileRange:
        if name not in self._requests:
            path = self._path(name)
            self._requests[name] = self._call(lambda client: _request_for(client, path))
        url, headers = self._requests[name]
        try:
            return self._redirects.get_range(url, offset, size, headers)
        except RefusedError as refusal:
            if refusal.status == 404:
                raise MissingError(self.where(name)) from None
            raise self._refused_error(refusal.status, refusal.code) from None

    def _settings(self) -> tuple[object, ...]:
        return self.location, os.environ.get("HF_ENDPOINT")


def _request_for(client: Any, path: str) -> tuple[str, dict[str, str]]:
    """A file's URL, and the header with the user's token if there is one."""
    from huggingface_hub import get_token, hf_hub_url

    file = client.resolve_path(path)
    options = {"repo_type": "dataset", "revision": file.revision, "endpoint": client.endpoint}
    headers = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    return hf_hub_url(file.repo_id, file.path_in_repo, **options), headers
