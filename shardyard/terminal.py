"""What commands print. Results go to standard output; progress and errors to standard error."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from shardyard_assets.progress import Advance, LineProgress, Progress, describe


def say(text: str = "") -> None:
    print(_printable(text, sys.stdout.encoding), flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]], indent: str = "  ") -> None:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        say(indent + "  ".join([first.ljust(widths[0]), *cells]))


def complain(text: str, label: str = "error") -> None:
    style = "bold red" if label == "error" else "yellow"
    message = Text.assemble((f"{label}: ", style), _printable(text, sys.stderr.encoding))
    Console(stderr=True, soft_wrap=True).print(message)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def terminal_progress() -> Progress:
    if sys.stderr.isatty():
        return _BarProgress()
    return LineProgress(lambda line: print(line, file=sys.stderr, flush=True))


def _printable(text: str, encoding: str | None) -> str:
    """File names and captions may hold control codes, or letters that the terminal lacks."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


class _Figures(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(describe(task.completed, task.total, task.fields["unit"], task.elapsed or 0))


class _BarProgress(Progress):
    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(24),
            _Figures(),
        )
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as shown:
            task = shown.add_task(title, total=total, unit=unit)
            yield lambda count: shown.advance(task, count)
