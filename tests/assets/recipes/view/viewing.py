"""Small synthetic parents for views, and reading what a view holds."""

import json

from shardyard_store.releases.released_shards import shards_of
from tests.loaders.data import write_tar

AS_RECORD = """
import json
import numpy as np

def fields(sample, rng):
    found = json.loads(sample["json"])
    return {k: np.array(v, "f4") if isinstance(v, list) else v for k, v in found.items()}
"""


def write_records(project, name, rows, per_tar=10, split=""):
    """Write `rows`, a dict of fields by key, as tars. Returns a `records` entry for them."""
    (project.root / "as_record.py").write_text(AS_RECORD)
    folder = project.data / name / split
    folder.mkdir(parents=True, exist_ok=True)
    members = [(f"{key}.json", json.dumps(fields).encode()) for key, fields in rows.items()]
    for start in range(0, len(members), per_tar):
        write_tar(folder / f"{start:06d}.tar", dict(members[start : start + per_tar]))
    source = f"data/{name}/{{split}}" if split else f"data/{name}"
    return {"recipe": "records", "source": source, "params": {"function": "as_record:fields"}}


def view(parent="base", splits=None, **params):
    entry = {"recipe": "view", "from": parent, "params": params}
    return entry | ({"splits": splits} if splits else {})


def build(project, *names):
    result = project.try_build(*names)
    assert result.status == 0, result.err
    return result.json


def rows(project, ref="view", split="train"):
    shards = shards_of(project.release(ref), split)
    return [row for shard in shards for row in shard.table().to_pylist()]


def keys(project, ref="view", split="train"):
    return [row["key"] for row in rows(project, ref, split)]


def left_out(project, ref="view"):
    """The cause for each key that is left out, with the key of its original if it has one."""
    release = project.release(ref)
    tables = (s.left_out() for split in release.manifest.splits for s in shards_of(release, split))
    found = [row for table in tables if table is not None for row in table.to_pylist()]
    assert len({row["key"] for row in found}) == len(found)
    return {
        row["key"]: " ".join(filter(None, [row["cause"], row.get("duplicate_of")])) for row in found
    }


def refusal(project, name="view"):
    """Build a dataset that must fail with one message, and publish nothing."""
    result = project.try_build(name)
    assert result.status, result.out
    assert name in result.err
    assert "Traceback" not in result.err
    assert not list(project.store.glob(f"datasets/{name}/releases/*"))
    return " ".join(result.err.split())
