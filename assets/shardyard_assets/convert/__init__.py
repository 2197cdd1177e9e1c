"""One-off conversion to the layout that CLIP_benchmark reads, with no catalog and no Dagster.

The names, signatures and defaults are those of `clip_benchmark.webdataset_builder`.
"""

from shardyard_assets.convert.command import get_parser_args, main, run
from shardyard_assets.convert.from_python import convert_dataset, convert_retrieval_dataset
from shardyard_assets.convert.image_bytes import PIL_to_bytes, path_to_bytes

__all__ = [
    "PIL_to_bytes",
    "convert_dataset",
    "convert_retrieval_dataset",
    "get_parser_args",
    "main",
    "path_to_bytes",
    "run",
]
