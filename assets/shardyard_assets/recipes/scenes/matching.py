"""Matching a scene's views to the images of its COLMAP model, by name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from shardyard_store.errors import SampleError
from shardyard_store.formats.hoho.colmap import PosedImage


def match_views(
    views: Sequence[str], order_id: str, images: Mapping[int, PosedImage]
) -> dict[str, int]:
    """Map each view's id to that of the COLMAP image whose name contains it, ignoring case.

    The closest kind of match wins, and an image that one view has taken is not offered to another.
    Raises SampleError if two images fit a view equally well.
    """
    matched = match_exactly(views, order_id, images)
    # The order id is cut out of the names, because it may contain a short view id by chance.
    free = {
        number: image.name.lower().replace(f"order_{order_id.lower()}", "")
        for number, image in images.items()
        if number not in matched.values()
    }
    longest_first = sorted(views, key=lambda view: (-len(view), view))
    for patterns in zip(*map(_patterns, longest_first), strict=True):
        for view, pattern in zip(longest_first, patterns, strict=True):
            if view in matched:
                continue
            found = [number for number, name in free.items() if _fits(pattern, name)]
            if len(found) > 1:
                names = " and ".join(sorted(f"'{images[number].name}'" for number in found)[:2])
                raise SampleError(f"the view '{view}' fits both of COLMAP's images {names}")
            if found:
                matched[view] = found[0]
                del free[found[0]]
    return matched


def match_exactly(
    views: Sequence[str], order_id: str, images: Mapping[int, PosedImage]
) -> dict[str, int]:
    """Match the views whose images have one of the three names that the organisers document."""
    numbers = {image.name.lower(): number for number, image in images.items()}
    return {
        view: numbers[name]
        for view in views
        # Of several, the last one stays.
        for name in map(str.lower, (f"image_{view}_order_{order_id}.jpg", view, f"{view}.jpg"))
        if name in numbers
    }


def _patterns(view: str) -> Iterator[str]:
    """Patterns for a view's id in a name, from the closest kind of match to the loosest."""
    text = re.escape(view.lower())
    yield rf"(?:^|/){text}$"
    yield rf"(?<![a-z0-9]){text}(?![a-z0-9])"
    # The view 1 may be `img001`, but is never `img12`.
    yield rf"(?<![0-9])0*{text}(?![0-9])" if view.isdigit() else text


def _fits(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, name.removesuffix(PurePosixPath(name).suffix)))
