"""`python -m tests.crash`: a long run of the crash harness, with kills and full disks."""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import tests.conftest  # noqa: F401 (it keeps every client on loopback, and telemetry off)
from tests.crash.rounds import crash_rounds
from tests.crash.sources import Sources
from tests.servers.minio import find_minio, running_minio


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.crash", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["disk", "s3"], default="disk")
    options = parser.parse_args()
    if options.store == "s3" and not find_minio():
        parser.error("--store s3 needs `minio` on the PATH")
    with tempfile.TemporaryDirectory(prefix="crash-") as name:
        folder = Path(name)
        server = running_minio(folder / "minio") if options.store == "s3" else nullcontext()
        sources = Sources(folder / "project")
        with server as endpoint, crash_rounds(sources, folder, options.seed, endpoint) as rounds:
            try:
                while rounds.kills < options.kills:
                    rounds.play(min(options.kills, rounds.kills + 20))
                    print(f"{rounds.kills} kills", flush=True)
            except BaseException:
                print("The last commands:", *rounds.diary[-12:], sep="\n  ")
                raise
            finally:
                for (harm, command), count in sorted(rounds.counts.items()):
                    print(f"{harm:14}{command:10}{count:5}")
    print(f"Nothing was lost. The full disks were {'real' if rounds.disk.real else 'injected'}.")


if __name__ == "__main__":
    main()
