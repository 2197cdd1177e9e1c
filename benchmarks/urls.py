"""A table of URLs from a server on loopback that waits 50 ms, against img2dataset.

Both keep the JPEGs as they are, and write WebDataset tars. img2dataset needs an environment of its
own: pass its program as `--img2dataset`.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import yaml

from benchmarks import harness, photos

_DELAY = 0.05
_CONNECTIONS = 256
_QUIET = {"WANDB_MODE": "disabled", "NO_ALBUMENTATIONS_UPDATE": "1", "no_proxy": "127.0.0.1"}


def serve(listener: socket.socket, jpegs: list[bytes]) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(_DELAY)
                body = jpegs[int(request.split()[1][1:]) % len(jpegs)]
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def run() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(run())


def ours(table: Path, count: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        params = {"url_column": "url", "allow_private_urls": True, "max_count": count // 4}
        params |= {"connections": _CONNECTIONS, "connections_per_host": _CONNECTIONS}
        entry = {"recipe": "images", "source": str(table), "params": params}
        entry["checks"] = {"duplicates": "off"}
        Path(folder, "shardyard.yaml").write_text(yaml.safe_dump({"datasets": {"web": entry}}))
        command = [sys.executable, "-m", "shardyard", "build", "--no-dagster"]
        subprocess.run(
            command, cwd=folder, env=os.environ | _QUIET, check=True, capture_output=True
        )
    return count


def theirs(program: str, table: Path, count: int) -> int:
    processes = os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "url_list": table,
            "input_format": "parquet",
            "caption_col": "caption",
            "output_format": "webdataset",
            "output_folder": folder,
            "processes_count": processes,
            "thread_count": _CONNECTIONS // processes,
            "number_sample_per_shard": count // (2 * processes),
            "resize_mode": "no",
            "skip_reencode": True,
        }
        command = [program, *(f"--{name}={value}" for name, value in options.items())]
        subprocess.run(command, env=os.environ | _QUIET, check=True, capture_output=True)
        tables = map(pa.parquet.read_table, Path(folder).glob("*.parquet"))
        return sum(each["status"].to_pylist().count("success") for each in tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--img2dataset", required=True)
    parser.add_argument("--urls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    jpegs = list(map(photos.as_jpeg, photos.crops(64, 500, 375)))
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as top:
        server = multiprocessing.Process(target=serve, args=(listener, jpegs), daemon=True)
        server.start()
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/{n}" for n in range(given.urls)]
        table = Path(top, "urls.parquet")
        pa.parquet.write_table(pa.table({"url": urls, "caption": ["a photo"] * len(urls)}), table)
        contenders = {
            "Shardyard": lambda: ours(table, given.urls),
            "img2dataset": lambda: theirs(given.img2dataset, table, given.urls),
        }
        runs = harness.alternate(contenders, given.rounds)
        server.terminate()
    harness.print_rates(f"{given.urls:,} JPEGs of 500x375", runs)
    work = "a table of URLs, 50 ms a request"
    harness.print_targets(
        [harness.Target.of_rates(work, "img2dataset", *runs.values(), 1, wall=True)]
    )


if __name__ == "__main__":
    main()
