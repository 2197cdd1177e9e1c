"""Terminal output. Results go to standard output; progress and errors to standard error."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from shardyard_assets.progress import Advance, LineProgress, Progress, describe
from shardyard_store.errors.messages import displayed, one_line


def say(text: str = "") -> None:
    """Print a result, as one line unless it is `Lines`."""
    print(_printable(text, sys.stdout.encoding), flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]], indent: str = "  ", left: int = 1) -> None:
    """Print a table whose first `left` columns are left-aligned, and the rest right-aligned."""
    rows = [[_printable(one_line(c), sys.stdout.encoding) for c in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            row[column_index] + gap if column_index < left else gap + row[column_index]
            for column_index, gap in enumerate(gaps)
        )
        say((indent + "  ".join(cells)).rstrip())


def say_error(text: str, label: str = "error") -> None:
    """Print an error to standard error, or a warning if `label` is "warning"."""
    style = "bold red" if label == "error" else "yellow"
    message = Text.assemble((f"{label}: ", style), _printable(text, sys.stderr.encoding))
    Console(stderr=True, soft_wrap=True).print(message)


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 shard" or "1,200 shards"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def terminal_progress() -> Progress:
    """A progress bar on a terminal, and occasional log lines elsewhere."""
    if sys.stderr.isatty():
        return _BarProgress()
    return LineProgress(lambda line: print(line, file=sys.stderr, flush=True))


def _printable(text: str, encoding: str | None) -> str:
    """Escape control characters, and characters that the terminal's encoding lacks."""
    encoding = encoding or "utf-8"
    return displayed(text).encode(encoding, "backslashreplace").decode(encoding)


class _RateColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(describe(task.completed, task.total, task.fields["unit"], task.elapsed or 0))


class _BarProgress(Progress):
    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(24),
            _RateColumn(),
        )
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:
            task = display.add_task(one_line(title), total=total, unit=unit)
            yield lambda count: display.advance(task, count)
