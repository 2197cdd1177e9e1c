"""The forms in which people hold image datasets. One module reads each.

A module offers `recognises` and `list_samples`, which both take a `Request`. Each sample is an
`Input` whose `fields` may hold `label`, `labels` or `captions`.
"""

from typing import Protocol

from shardyard_assets.inputs import Listing
from shardyard_assets.sources import class_folders, coco
from shardyard_assets.sources.request import Request
from shardyard_store.errors import SourceError

__all__ = ["Request", "list_samples"]


class Form(Protocol):
    def recognises(self, request: Request) -> bool: ...

    def list_samples(self, request: Request) -> Listing: ...


_FORMS: tuple[Form, ...] = (coco, class_folders)


def list_samples(request: Request) -> Listing:
    """List a source with the first form that recognises it."""
    for form in _FORMS:
        if form.recognises(request):
            return form.list_samples(request)
    raise SourceError(f"{request.path} is neither a folder of classes nor a COCO caption file.")
