"""Signing S3 URLs quickly, with one URL that the S3 client has signed as the template.

The client takes 2 ms for each URL, and a forked process must first create its own client and look
up credentials again. A `Signer` takes a hundredth of that time, and still works after a fork.
"""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, quote, urlsplit

_SIGNATURE = "&X-Amz-Signature="


@dataclass(frozen=True, repr=False)
class Signer:
    """Signs URLs that expire when the template does. The signer and its URLs are secrets."""

    origin: str
    folder: str
    query: str
    date_and_scope: str
    key: bytes
    headers: Mapping[str, str]
    """The headers that are signed besides Host, by lower-case name."""

    @classmethod
    def from_url(
        cls, url: str, name: str, secret: str, headers: Mapping[str, str] = {}
    ) -> Self | None:
        """Make a signer from the signed URL of `name`. None if it cannot reproduce that URL."""
        parts = urlsplit(url)
        query = parts.query.partition(_SIGNATURE)[0]
        values = {key: value for key, [value, *_] in parse_qs(query).items()}
        scope = values.get("X-Amz-Credential", "").split("/")[-4:]
        key = f"AWS4{secret}".encode()
        for part in scope:
            key = hmac.digest(key, part.encode(), "sha256")
        signer = cls(
            f"{parts.scheme}://{parts.netloc}",
            parts.path.removesuffix(quote(name)),
            query,
            f"{values.get('X-Amz-Date')}\n{'/'.join(scope)}",
            key,
            headers,
        )
        return signer if signer.sign(name) == url else None

    def sign(self, name: str) -> str:
        """Return a URL for a GET of `name`, signed with AWS Signature Version 4."""
        path, host = self.folder + quote(name), self.origin.partition("://")[2]
        query = "&".join(sorted(self.query.split("&")))
        headers = dict(sorted({"host": host, **self.headers}.items()))
        lines = "".join(f"{header}:{value}\n" for header, value in headers.items())
        request = f"GET\n{path}\n{query}\n{lines}\n{';'.join(headers)}\nUNSIGNED-PAYLOAD"
        digest = hashlib.sha256(request.encode()).hexdigest()
        text = f"AWS4-HMAC-SHA256\n{self.date_and_scope}\n{digest}"
        signature = hmac.digest(self.key, text.encode(), "sha256").hex()
        return f"{self.origin}{path}?{self.query}{_SIGNATURE}{signature}"
