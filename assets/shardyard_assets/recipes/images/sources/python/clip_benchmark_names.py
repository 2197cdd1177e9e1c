"""`clip_benchmark:NAME`: a dataset from CLIP_benchmark's builder, with classes and templates."""

from typing import Any

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.recipes.images.sources.python.datasets import leave_files_unread, list_dataset
from shardyard_assets.recipes.images.sources.request import SourceRequest
from shardyard_store.errors import SourceError, needs_extra


def list_samples(request: SourceRequest) -> Listing:
    return list_dataset(
        request, lambda: leave_files_unread(_make(request)), again=not request.access.offline
    )


def _make(request: SourceRequest) -> Any:
    if request.access.offline:  # for many names, its builder ignores `download=False`
        raise SourceError(
            f"{request.source.source} has not been fetched, and CLIP_benchmark may download "
            "whenever it runs. Run `shardyard fetch` first, or leave out --offline."
        )
    with needs_extra("clip-benchmark", "A CLIP_benchmark dataset"):
        from clip_benchmark.datasets.builder import build_dataset, get_dataset_default_task

    name = request.source.source.removeprefix("clip_benchmark:")
    root = request.located(request.options.dataset_root)
    # For classification the builder requires class names, which caption datasets lack. A `wds/`
    # folder may be of either kind, and supplies its own class names whatever the task.
    task = "zeroshot_retrieval" if name.startswith("wds/") else get_dataset_default_task(name)
    return build_dataset(name, root=str(root), split=request.split, task=task, download=True)
