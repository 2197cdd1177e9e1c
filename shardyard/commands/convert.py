"""`shardyard convert`"""

from argparse import Namespace
from pathlib import Path
from typing import Annotated

import typer

from shardyard.terminal import say, terminal_progress
from shardyard_store.errors import UsageError


def convert(
    dataset: Annotated[
        str,
        typer.Option(
            "--dataset",
            "-d",
            metavar="SOURCE",
            help="A folder, listing, table, archive or pattern; or a torchvision or "
            "CLIP_benchmark name.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    split: Annotated[
        str, typer.Option("--split", "-s", metavar="SPLIT", help="The split to convert.")
    ] = "test",
    dataset_root: Annotated[
        Path,
        typer.Option(
            "--dataset-root", "-r", metavar="DIR", help="Where a named dataset keeps its files."
        ),
    ] = Path("data"),
    retrieval: Annotated[bool, typer.Option("--retrieval", help="Samples have captions.")] = False,
    multilabel: Annotated[
        bool, typer.Option("--multilabel", help="Each sample has several labels.")
    ] = False,
    image_format: Annotated[
        str,
        typer.Option(
            metavar="FORMAT",
            help="webp (lossless), png, jpg, or keep, which is best for JPEGs.",
            autocompletion=lambda: ["webp", "png", "jpg", "keep"],
        ),
    ] = "webp",
    max_count: Annotated[
        int, typer.Option(min=1, metavar="N", help="The maximum number of samples in a shard.")
    ] = 10_000,
    max_size: Annotated[
        str, typer.Option(metavar="BYTES", help="End a shard at this size, such as 500MB.")
    ] = "1GB",
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The encoding of text that is not Unicode, such as cp1250."
        ),
    ] = None,
) -> None:
    """Convert one split of an image dataset for CLIP_benchmark, with no catalog.

    For example: shardyard convert -d data/pets -o out --image-format keep
    """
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
        max_size=_byte_count(max_size),
        encoding=encoding,
    )
    say(convert_source(flags, terminal_progress()))


def _byte_count(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from shardyard_assets.settings import ByteCount

    try:
        return int(TypeAdapter(ByteCount).validate_python(text))
    except ValidationError:
        raise UsageError(f"--max-size {text} should be a size, such as 500MB or 1000.") from None
