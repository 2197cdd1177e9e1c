"""Opening a dataset again from what a saved state records about it, for `trace`."""

import binascii
import zlib

from shardyard_loaders.datasets import KINDS
from shardyard_loaders.datasets.base import reader_of
from shardyard_loaders.datasets.join import joined
from shardyard_loaders.datasets.reader import BatchReader, Identity
from shardyard_loaders.datasets.wrappers.by_item import FOREIGN, Numbered
from shardyard_loaders.datasets.wrappers.selection import saved_rows, selected
from shardyard_loaders.storage.opening import Location
from shardyard_store.errors import UsageError


def reopen(identity: Identity, version: str, length: int, store: Location | None) -> BatchReader:
    """Return a reader that describes the same samples. It may lack options that change values."""
    if identity.kind.startswith(FOREIGN):
        return Numbered(identity.kind, version, length)
    try:
        return _reopen(identity, store)
    except (TypeError, KeyError, binascii.Error, zlib.error) as error:
        raise UsageError(f"The loader state is damaged: {error}.") from error


def _reopen(identity: Identity, store: Location | None) -> BatchReader:
    kind, arguments = identity
    if kind == "Join":
        parts = {name: _reopen(Identity(**each), store) for name, each in arguments["parts"]}
        return joined(parts, arguments["missing"])
    if kind == "select":
        if "rows" not in arguments:
            raise UsageError(
                "The state's dataset is a `select` of too many scattered rows to keep in a state. "
                "Make the selection a view in the catalog, which can be opened by its name."
            )
        return selected(_reopen(Identity(**arguments["of"]), store), saved_rows(arguments))
    if kind not in KINDS or "data" not in arguments:
        raise UsageError(
            f"The state does not say how to open its dataset, a {kind}: "
            "it has a class of your own, or was given as a long list of files."
        )
    return reader_of(KINDS[kind](**arguments, store=store))
