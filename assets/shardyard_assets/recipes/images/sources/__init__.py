"""The forms in which people hold image datasets. One module reads each.

Each offers `list_samples(request)`, and `forms` picks among them. A sample is an `Input` whose
`fields` may hold `label`, `labels` or `captions`. A listing's `facts` may hold the source's own
`classes`, `class_count` and `templates`, whether it `has_other_splits`, and the `division` of its
rows among them.
"""

from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.listing import Listing, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.source_text import SourceText

__all__ = ["SourceOptions", "list_source"]


def list_source(
    source: SplitSource, access: SourceAccess, options: SourceOptions, *, pick_split: bool = False
) -> Listing:
    """One split's samples, in the source's own order.

    With `pick_split`, a folder of splits stands for the one of them that is asked for.
    """
    # Workers import this package for its options, and need none of its readers.
    from shardyard_assets.recipes.images.sources import forms, labels

    text = SourceText(access.cache, options.encoding)
    if form := forms.python_form(source.source):
        listing = form(SourceRequest(source, Path(), (), access, options, text))
    else:
        root, paths = access.paths(source)
        listing = forms.list_files(
            SourceRequest(source, root, tuple(paths), access, options, text, pick_split)
        )
    return replace(labels.with_vectors_resolved(listing), assumed_encodings=text.assumed)
