"""Check a store against the invariants of docs/reference/store.md, without importing Shardyard."""

import hashlib
import json
from fnmatch import fnmatchcase
from pathlib import Path


class Broken(AssertionError):
    """An invariant of the store was violated."""


def require(holds, complaint):
    if not holds:
        raise Broken(complaint)


class Snapshot:
    """One dataset's files in a store, as they were at one moment."""

    def __init__(self, files, name):
        self.store = files
        self.name = name
        top = f"datasets/{name}/"
        self.files = {n.removeprefix(top): data for n, data in files.items() if n.startswith(top)}

    def document(self, name):
        require(name in self.files, f"{self.name}: {name} is missing")
        try:
            return json.loads(self.files[name])
        except ValueError:
            raise Broken(f"{self.name}: {name} is half written") from None

    def names(self, pattern):
        return sorted(name for name in self.files if fnmatchcase(name, pattern))

    @property
    def newest_move(self):
        moves = self.names("pointers/0*.json")
        numbers = [int(Path(name).stem) for name in moves]
        require(numbers == list(range(1, len(moves) + 1)), f"{self.name}: its moves have a gap")
        return self.document(moves[-1]) if moves else {}

    @property
    def pointers(self):
        """The versions by tag, `latest` included."""
        move = self.newest_move
        return move.get("tags", {}) | ({"latest": move["latest"]} if move.get("latest") else {})

    @property
    def versions(self):
        return [Path(name).stem for name in self.names("releases/*.json")]

    @property
    def records(self):
        return set(self.names("records/*/*.json"))

    def shards(self, version):
        splits = self.document(f"releases/{version}.json")["splits"].values()
        return [shard for split in splits for shard in split["shards"]]

    def parents(self):
        """The REFs that this dataset's manifests name as their source."""
        manifests = (self.document(f"releases/{version}.json") for version in self.versions)
        return {split["source"] for each in manifests for split in each["splits"].values()}

    def files_of(self, version):
        """The names in the store of a release's shard files, and of those it reads of a base."""
        names = set()
        view = self.document(f"releases/{version}.json").get("view")
        for shard in self.shards(version):
            names |= {f"datasets/{self.name}/{folder_of(shard)}/{file}" for file in shard["files"]}
            if view:
                base, owner = shard["details"]["base"], view["base"].partition("@")[0]
                read = base["files"] if shard["samples"] else ["samples.arrow"]
                names |= {f"datasets/{owner}/{folder_of(base)}/{file}" for file in read}
        return names

    def require_sound(self, unbroken):
        """Check the invariants. `unbroken` is the same dataset in a store that had no faults."""
        for tag, version in self.pointers.items():
            require(version in self.versions, f"{self.name}@{tag} names no manifest")
        for version in self.versions:
            require(version in unbroken.versions, f"no unbroken build made {self.name}@{version}")
            self._require_release(version, unbroken)
        for name in self.records:
            self._require_shard(self.document(name)["shard"], f"the record {name}")

    def _require_release(self, version, unbroken):
        what = f"{self.name}@{version}"
        manifest, expected = (s.document(f"releases/{version}.json") for s in (self, unbroken))
        same = all(manifest[part] == expected[part] for part in ("splits", "tables", "params"))
        require(same, f"{what} is not what an unbroken build wrote")
        self.document(f"rejects/{version}.json")
        for table in manifest["tables"].values():
            if isinstance(table, dict) and "$array" in table:
                name = f"arrays/{table['$array']}.arrow"
                require(self.files.get(name) == unbroken.files[name], f"{what} lacks {name}")
        for split in manifest["splits"].values():
            for shard in split["shards"]:
                self._require_shard(shard, what)
                if "view" in manifest and shard["samples"]:
                    base = Snapshot(self.store, manifest["view"]["base"].partition("@")[0])
                    base._require_shard(shard["details"]["base"], what)
                if digest := indexed_tar(shard):
                    data = self.store.get(download(digest))
                    if data is None and "://" not in split["source"]:
                        data = Path(split["source"], shard["details"]["tar"]).read_bytes()
                    require(_hash(data) == digest, f"{what} lacks the tar of {shard['id']}")

    def _require_shard(self, shard, owner):
        for name, file in shard["files"].items():
            data = self.files.get(f"{folder_of(shard)}/{name}")
            require(_hash(data) == file["sha256"], f"{owner} lacks {name} of {shard['id']}")


def folder_of(shard):
    return f"shards/{shard['id']}.{shard['checksum'][:16]}"


def record_of(shard):
    return f"records/{shard['id']}/{shard['fingerprint']}.json"


def indexed_tar(shard):
    owned = "tar" not in shard["details"] or "data.tar" in shard["files"]
    return None if owned else shard["details"]["sha256"]


def download(digest):
    return f"downloads/files/{digest[:2]}/{digest}"


def _hash(data):
    return None if data is None else hashlib.sha256(data).hexdigest()
