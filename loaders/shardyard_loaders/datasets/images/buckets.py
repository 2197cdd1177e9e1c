"""Giving each image of a dataset its aspect ratio bucket."""

from collections.abc import Sequence
from typing import Any

from shardyard_loaders.datasets.reader import Buckets
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import Storage
from shardyard_loaders.storage.scanning import SIZE_COLUMNS, scan_sizes
from shardyard_store.errors import UsageError
from shardyard_store.formats.images.buckets import Bucket, bucket_name, nearest_buckets


class Bucketing:
    """The bucket of each image of a storage."""

    def __init__(
        self, storage: Storage[Any], sizes: Sequence[Bucket], image_name: str | None, exif: bool
    ) -> None:
        # A release's table has the upright size of the usual image.
        recorded = storage.split and image_name is None and exif
        table = storage.table(SIZE_COLUMNS) if recorded else None
        if table is None or "width" not in table.column_names or table["width"].null_count:
            table = scan_sizes(storage, image_name, bool(exif))
        ids = nearest_buckets(table["height"].to_numpy(), table["width"].to_numpy(), sizes)
        self.sizes = sizes
        self.buckets = Buckets(ids, list(map(bucket_name, sizes)))

    def size_of(self, indices: Indices) -> Bucket:
        """Return the bucket of a batch's images."""
        ids, names = self.buckets.ids[indices], self.buckets.names
        if (first := ids.min()) != (last := ids.max()):
            raise UsageError(
                f"One batch has images of the buckets {names[first]} and {names[last]}, which "
                "cannot be stacked. Read the dataset with Loader, which groups them."
            )
        return self.sizes[int(first)]
