"""The catalog's `webhook` setting. Its URL is a secret, kept out of messages and tracebacks."""

from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import yaml

from shardyard_assets.catalog.yaml_tree import Branch
from shardyard_store.errors import UsageError
from shardyard_store.io.locate import expand_variables


@dataclass(frozen=True)
class Webhook:
    where: str
    text: str = field(repr=False)
    """The URL with its variables unexpanded, so only the process that calls it needs them."""

    def url(self) -> str:
        url = expand_variables(self.text, self.where).strip()
        with suppress(ValueError):
            parts = urlsplit(url)
            is_plain = all("!" <= letter <= "~" for letter in url)
            if is_plain and parts.scheme in ("http", "https") and parts.hostname:
                _ = parts.port  # raises if the port is not a number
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
