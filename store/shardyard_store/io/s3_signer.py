"""Signing further URLs after the pattern of one that the S3 client has signed.

The client takes 2 ms for each, and a forked process must first make its own and find its
credentials again. A signer takes a hundredth of that, and is still good after a fork.
"""

import hashlib
import hmac
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, quote, urlsplit

_SIGNATURE = "&X-Amz-Signature="


@dataclass(frozen=True, repr=False)
class Signer:
    """Its URLs expire with the pattern. It is a secret, as they are."""

    origin: str
    folder: str
    query: str
    date_and_scope: str
    key: bytes

    @classmethod
    def like(cls, url: str, name: str, secret: str) -> Self | None:
        """From the URL of `name`. None unless it would make that very URL itself."""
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
        )
        return signer if signer.sign(name) == url else None

    def sign(self, name: str) -> str:
        """AWS Signature Version 4, for a GET."""
        path, host = self.folder + quote(name), self.origin.partition("://")[2]
        query = "&".join(sorted(self.query.split("&")))
        request = f"GET\n{path}\n{query}\nhost:{host}\n\nhost\nUNSIGNED-PAYLOAD"
        digest = hashlib.sha256(request.encode()).hexdigest()
        text = f"AWS4-HMAC-SHA256\n{self.date_and_scope}\n{digest}"
        signature = hmac.digest(self.key, text.encode(), "sha256").hex()
        return f"{self.origin}{path}?{self.query}{_SIGNATURE}{signature}"
