"""The catalog's `webhook`. Its URL is a secret: no message, repr or traceback holds it."""

from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import yaml

from shardyard_assets.catalog.tree import Branch
from shardyard_store.errors import UsageError
from shardyard_store.io.locate import expand_variables


@dataclass(frozen=True)
class Webhook:
    where: str
    text: str = field(repr=False)
    """As it was typed. Only whoever calls the webhook needs its variables to be set."""

    def url(self) -> str:
        url = expand_variables(self.text, self.where).strip()
        with suppress(ValueError):
            parts = urlsplit(url)
            is_plain = all("!" <= letter <= "~" for letter in url)
            if is_plain and parts.scheme in ("http", "https") and parts.hostname:
                _ = parts.port  # raises if it is no number
                return url
        raise UsageError(
            f"{self.where}: this should be an http:// or https:// URL in ASCII with no spaces, "
            "or a ${VARIABLE} that holds one. It is not shown here, as it may be a secret."
        )


def read_webhook(branch: Branch) -> Webhook | None:
    node = branch.node
    if node is None or node.tag.endswith(":null"):
        return None
    webhook = Webhook(branch.where, node.value if isinstance(node, yaml.ScalarNode) else "")
    if "${" not in webhook.text:
        webhook.url()
    return webhook
