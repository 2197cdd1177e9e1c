"""A small `records` dataset whose function can be told to misbehave, and tars to feed it."""

import io
import json
import random
import tarfile

FUNCTION = """
import os, signal, time
from pathlib import Path

def count(sample, rng):
    text = sample["txt"].decode()
    order = Path(__file__).with_name(f"on-{text.split()[0]}")
    if order.exists():
        order.with_name(f"started-{os.getpid()}").touch()
        exec(order.read_text())
    return {"words": len(text.split()), "noise": rng.random()}
"""


def tar_bytes(name, words=3, padding=0):
    """Two samples, NAMEa and NAMEb. `padding` adds that many random bytes."""
    buffer = io.BytesIO()
    members = {f"{name}{s}.txt": f"{name}{s}{' word' * (words - 1)}".encode() for s in "ab"}
    members[f"{name}b.bin"] = random.Random(words).randbytes(padding)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tars(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number:03d}.tar").write_bytes(tar_bytes(number))


def set_words(project, source="data", **keys):
    (project.root / "counter.py").write_text(FUNCTION)
    entry = {"recipe": "records", "source": source, "params": {"function": "counter:count"}}
    project.write_catalog(words=json.loads(json.dumps(entry | keys)))
    return project


def on_sample(project, key, code):
    """Run `code` when the function meets that sample. It is no part of the fingerprint."""
    order = project.root / f"on-{key}"
    order.write_text(code)
    return order


def word_counts(project):
    """By key, read with pyarrow alone."""
    import pyarrow as pa

    counts = {}
    for path in project.shard_files("words", name="records.arrow"):
        table = pa.ipc.open_file(path).read_all()
        counts |= dict(zip(table["key"].to_pylist(), table["words"].to_pylist(), strict=True))
    return counts
