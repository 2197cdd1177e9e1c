"""`shardyard convert`"""

from argparse import Namespace
from pathlib import Path
from typing import Annotated

import typer

from shardyard.terminal import say, terminal_progress


def convert(
    dataset: Annotated[
        str,
        typer.Option(
            "--dataset",
            "-d",
            help="Any source of the `images` recipe, or a torchvision or CLIP_benchmark name.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    split: Annotated[str, typer.Option("--split", "-s", help="The split to convert.")] = "test",
    dataset_root: Annotated[
        Path, typer.Option("--dataset-root", "-r", help="Where a named dataset keeps its files.")
    ] = Path("data"),
    retrieval: Annotated[bool, typer.Option("--retrieval", help="Samples have captions.")] = False,
    multilabel: Annotated[
        bool, typer.Option("--multilabel", help="Samples have several labels each.")
    ] = False,
    image_format: Annotated[str, typer.Option(help="webp (lossless), png, jpg or keep.")] = "webp",
    max_count: Annotated[int, typer.Option(min=1, help="Samples that fill a shard.")] = 10_000,
    max_size: Annotated[int, typer.Option(min=1, help="Bytes that fill a shard.")] = 1_000_000_000,
) -> None:
    """Convert one split of an image dataset for CLIP_benchmark, with no catalog."""
    from shardyard_assets.convert.command import convert_source

    flags = Namespace(
        dataset=dataset,
        output=output,
        split=split,
        dataset_root=dataset_root,
        retrieval=retrieval,
        multilabel=multilabel,
        image_format=image_format,
        max_count=max_count,
        max_size=max_size,
    )
    say(convert_source(flags, terminal_progress()))
