"""Readers for the forms in which image datasets come, one module for each form.

Each reader has `list_samples(request)`, and `forms` chooses the reader. A sample is an `Input`
whose `fields` may hold `label`, `labels` or `captions`. A listing's `facts` may hold the source's
own `classes`, `class_count` and `templates`; `has_other_splits`; and `division`, the number of rows
in each split; the `subset` that was read; and `columns`, the `Columns.params` of each table.
"""

from dataclasses import replace
from pathlib import Path

from shardyard_assets.inputs.listing import Listing, SplitSource
from shardyard_assets.inputs.patterns import match_many
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.recipes.images.sources.request import SourceOptions, SourceRequest
from shardyard_assets.recipes.source_text import SourceText
from shardyard_store.errors import SourceError

__all__ = ["SourceOptions", "list_source"]


def list_source(
    source: SplitSource, access: SourceAccess, options: SourceOptions, *, pick_split: bool = False
) -> Listing:
    """List one split's samples, in the source's own order.

    With `pick_split`, the source may be a folder of split folders, and the requested one is read.
    """
    # Imported here because workers import this package for its options, and need no readers.
    from shardyard_assets.recipes.images.sources import archives, doubts, forms, labels, subsets

    text = SourceText(access.cache, options.encoding)
    warnings: list[str] = []
    if form := forms.python_form(source.source):
        listing = form(SourceRequest(source, Path(), (), access, options, text))
    else:
        outer, member = archives.divided(source)
        if options.url_column and "://" not in outer.source:  # it is no list of files to mirror
            root, paths = match_many(outer.source, outer.base)
        elif remote := access.remote(outer):
            if remote.is_folder:
                folder, warnings = subsets.download(
                    remote.files, options.subset, access, source.location
                )
                root, paths = folder.parent, [folder]
            else:
                root = access.mirror(remote.files)
                paths = [root / file.name for file in remote.files]
        else:
            root, paths = match_many(outer.source, outer.base)
        listing = forms.list_files(
            SourceRequest(source, root, paths, access, options, text, pick_split, member=member)
        )
    if options.subset and "subset" not in listing.facts:
        raise SourceError(
            f"`subset` is '{options.subset}', but {source.location} has no subsets. Name the "
            "repository's folder as the `source`, or remove `subset`."
        )
    warnings += [*listing.warnings, *doubts.about_samples(source, options, listing)]
    listing = replace(
        listing, warnings=warnings, passed_over=doubts.each_kind_first(listing.passed_over)
    )
    return text.report(labels.with_vectors_resolved(listing))
