"""How the commands and the UI fare as a dataset's shards grow in number. The data is synthetic.

python -m benchmarks.many_shards [FOLDER] [--shards 1000 10000] [--rounds 0]
"""

import argparse
import io
import json
import math
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Target, figure, print_machine, print_table, print_targets

SAMPLES = 16
CATALOG = """\
datasets:
  words:
    recipe: records
    source: data
    params: {function: "counter:count"}
    schedule: "0 3 29 2 *"
"""
FUNCTION = "def count(sample, rng):\n    return {'words': len(sample['txt'].split())}\n"
SHARDYARD = ["-m", "shardyard"]
DEFINITIONS = "loading the definitions"
WORK = {
    "`plan`": [*SHARDYARD, "plan"],
    "`build --no-dagster`, nothing to do": [*SHARDYARD, "build", "--no-dagster"],
    "`build`, nothing to do": [*SHARDYARD, "build"],
    "`status`": [*SHARDYARD, "status"],
    DEFINITIONS: [
        "-c",
        "import shardyard.definitions as d; d.defs().get_repository_def().load_all_definitions()",
    ],
}
# Each page, and what it shows once its data has come.
PAGES = {
    "lineage": ("locations/shardyard/asset-groups/words", "100% filled"),
    "asset page": ("assets/words/shards", "dagster/partition_row_count"),
    "its partitions": ("assets/words/shards?view=partitions", "Materialized ("),
}
TIMEOUT_SECONDS = 60
NOISE = 1.2
"""The ratio of two times that still counts as the same time."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: float


def run(project: Path, arguments: Sequence[str]) -> Cost:
    """In a new process, as a user would."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=project, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed in {project}.")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu, usage.ru_maxrss * 1024)


def prepare(project: Path, count: int) -> Cost:
    """Build through Dagster, unless an earlier call has. Returns what that first build cost."""
    note = project / "first-build.json"
    if not note.exists():
        (project / "data").mkdir(parents=True, exist_ok=True)
        (project / "shardyard.yaml").write_text(CATALOG)
        (project / "counter.py").write_text(FUNCTION)
        for number in range(count):
            write_tar(project / f"data/{number:06d}.tar")
        for made in ("store", ".shardyard"):  # by a first build that was cut short
            shutil.rmtree(project / made, ignore_errors=True)
        note.write_text(json.dumps(vars(run(project, [*SHARDYARD, "build"]))))
    else:
        run(project, [*SHARDYARD, "build"])  # in case the code has changed since
    return Cost(**json.loads(note.read_text()))


def write_tar(path: Path) -> None:
    with tarfile.open(path, "w") as tar:
        for number in range(SAMPLES):
            text = f"sample {number} of tar {path.stem}".encode()
            member = tarfile.TarInfo(f"{path.stem}-{number:02d}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))


def open_pages(project: Path) -> dict[str, float]:
    """The seconds until each page first shows its data in Chromium. Pictures are kept."""
    from playwright.sync_api import TimeoutError, sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *SHARDYARD, "ui", "--port", str(port)]
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    seconds = dict.fromkeys(PAGES, math.inf)
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as ui:
        try:
            if not any(str(port) in line for line in ui.stdout):
                raise SystemExit("The UI did not start.")
            with sync_playwright() as playwright:
                chromium = shutil.which("chromium")
                browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
                page = browser.new_page(viewport={"width": 1500, "height": 900})
                page.set_default_timeout(TIMEOUT_SECONDS * 1000)
                page.goto(f"http://127.0.0.1:{port}/jobs")
                page.get_by_text("refresh_words").first.wait_for()
                for name, (path, text) in PAGES.items():
                    start = time.perf_counter()
                    page.goto(f"http://127.0.0.1:{port}/{path}")
                    with suppress(TimeoutError):
                        page.get_by_text(text).first.wait_for()
                        seconds[name] = time.perf_counter() - start
                    print(f"{name}, {project.name} shards: {seconds[name]:.1f} s", flush=True)
                    page.screenshot(path=project / f"{name.replace(' ', '-')}.png")
                browser.close()
        finally:
            ui.send_signal(signal.SIGTERM)
    return seconds


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*(vars(each).values() for each in costs), strict=True)))


def describe(cost: Cost) -> str:
    return f"{cost.seconds:.2f} s, {cost.cpu_seconds:.2f} CPU-s, {cost.peak_bytes / 1e6:,.0f} MB"


def compare(projects: Mapping[int, Path], rounds: int, *, with_ui: bool) -> None:
    few, many = projects
    heads = [f"{count:,} shards" for count in projects]
    builds, pages = [], []
    for count, project in projects.items():
        builds.append(describe(prepare(project, count)))
        print(f"first `build`, {count} shards: {builds[-1]}", flush=True)
        if with_ui:
            pages.append(open_pages(project))
    rows = [["first `build`", *builds]]
    targets = []
    for work, arguments in WORK.items() if rounds else ():
        costs = [[run(at, arguments) for at in projects.values()] for _ in range(rounds)]
        small, large = map(median, zip(*costs, strict=True))
        rows.append([work, describe(small), describe(large)])
        print(*rows[-1], sep="; ", flush=True)
        for what, unit, ours, baseline in (
            ("time", "s", large.seconds, small.seconds),
            ("memory", "MB", large.peak_bytes / 1e6, small.peak_bytes / 1e6),
        ):
            targets.append(
                Target(
                    f"{work}: {what} at {many:,} shards",
                    heads[0],
                    ours / baseline,
                    NOISE if work == DEFINITIONS else many / few,
                    at_most=True,
                    ours=f"{figure(ours)} {unit}",
                    baseline=f"{figure(baseline)} {unit}",
                )
            )
    print_table(["work", *heads], rows)
    if with_ui:
        first, second = pages
        rows = [[name, f"{first[name]:.1f} s", f"{second[name]:.1f} s"] for name in PAGES]
        print_table(["page", *heads], rows)
        targets.append(
            Target(
                f"the lineage view: time at {many:,} shards",
                heads[0],
                second["lineage"] / first["lineage"],
                2,
                at_most=True,
                ours=f"{figure(second['lineage'])} s",
                baseline=f"{figure(first['lineage'])} s",
            )
        )
    print_targets(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="keeps the stores for the next call")
    parser.add_argument("--shards", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=3, help="of the commands; 0 skips them")
    parser.add_argument("--no-ui", action="store_true")
    options = parser.parse_args()
    for name in ("DAGSTER_HOME", "SHARDYARD_CATALOG", "SHARDYARD_STORE"):
        os.environ.pop(name, None)
    print_machine("dagster", "pandera", "pyarrow")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        projects = {count: folder / str(count) for count in options.shards}
        compare(projects, options.rounds, with_ui=not options.no_ui)


if __name__ == "__main__":
    main()
