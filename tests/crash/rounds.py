"""The crash harness: inject a fault into a command, check the store, and rerun the command."""

import json
import os
import random
import shutil
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from unittest import mock

from tests.crash.judge import Snapshot, download, folder_of, indexed_tar, record_of, require
from tests.crash.places import BucketStore, DiskStore, small_disk
from tests.crash.sources import DERIVED, EDITIONS, NAMES
from tests.crash.victims import Blow, run_victim
from tests.servers.minio import client_environment, s3_client
from tests.servers.proxy import Proxy

COMMANDS = (
    *("build", "gc", "tag", "rollback", "copy") * 2,
    *("build",) * 4,
    *("gc", "dagster", "local"),
)
"""`dagster` and `local` are builds: through Dagster, and with worker processes."""

_INLINE = ("--no-dagster", "--engine", "inline")
_BUILDS = {
    "build": _INLINE,
    "dagster": ("--engine", "inline"),
    "local": ("--no-dagster", "--engine", "local", "--workers", "2"),
}
_FIRST_GUESSES = {"files": 12, "commits": 3, "requests": 5, "messages": 3, "seconds": 0.1}


@dataclass
class Expected:
    """The state that one dataset should have after the commands so far."""

    pointers: dict = field(default_factory=dict)
    published: list = field(default_factory=list)
    rolled_back: set = field(default_factory=set)
    last_built: str | None = None

    def point(self, tag, version):
        self.pointers = self.pointers | {tag: version}
        if tag == "latest":
            self.published.append(version)
            self.rolled_back.discard(version)

    @property
    def way_back(self):
        unfit = {self.pointers.get("latest"), *self.rolled_back}
        return next((each for each in reversed(self.published) if each not in unfit), None)


@contextmanager
def crash_rounds(sources, folder, seed, endpoint=None, names=NAMES, real_disk=True):
    """Yield a `Rounds` whose stores are on a disk, or in the S3 server at `endpoint`."""
    with ExitStack() as stack:
        disk = stack.enter_context(small_disk(folder / "disk", real_disk))
        environment = {"SHARDYARD_CACHE": str(disk.root / "cache")}
        environment["DAGSTER_HOME"] = str(folder / "dagster")
        stores, proxy = [DiskStore(disk.root / name) for name in ("store", "copy")], None
        if endpoint:
            environment |= client_environment(endpoint)
            stores = [BucketStore(s3_client(endpoint), uuid.uuid4().hex) for _ in range(2)]
            proxy = stack.enter_context(closing(Proxy(endpoint)))
        stack.enter_context(mock.patch.dict(os.environ, environment))
        yield Rounds(sources, names, folder, random.Random(seed), disk, proxy, *stores)


class Rounds:
    def __init__(self, sources, names, folder, draw, disk, proxy, store, target):
        self._sources, self._names, self._folder, self._draw = sources, names, folder, draw
        self.disk, self._proxy, self._store, self._target = disk, proxy, store, target
        self._project = sources.project("struck", store.url)
        self._expected = defaultdict(Expected)
        self._copied = defaultdict(dict)
        self._lengths = {}
        self._decks = defaultdict(list)
        self._fills, self._blow = False, None
        self.counts = Counter()
        """The number of faults injected, by kind of fault and command."""
        self.diary = []
        """Each command that ran, with the fault that was injected into it."""

    @property
    def kills(self):
        return sum(count for (harm, _), count in self.counts.items() if harm != "fill")

    def play(self, kills):
        """Run rounds until `kills` commands were killed. About one in five gets a full disk."""
        while self.kills < kills:
            command = self._deal("commands", COMMANDS)
            self.strike(command, fill=command != "local" and self._draw.random() < 0.2)

    def strike(self, command, name=None, *, fill=False, blow=None):
        """Repeat `command` until a fault hits it before it ends. Without `blow`, it is random."""
        self._fills, self._blow, before = fill, blow, self.counts.total()
        for _ in range(20):
            chosen = name or self._deal(command, self._names)
            if command in _BUILDS:
                self._build(chosen, command)
            else:
                getattr(self, f"_{command}")(chosen)
            if self.counts.total() > before:
                return
        raise RuntimeError(f"No blow lands on `{command}`.")

    def _build(self, name, command="build", *, unharmed=False):
        expected = self._expected[name]
        version = self._change(name)
        before = self._look(name)
        after = expected.pointers | ({} if version in expected.rolled_back else {"latest": version})
        arguments = ("build", name, *_BUILDS[command])
        if command == "dagster" and self._draw.random() < 0.3:  # Dagster must recreate its tables
            shutil.rmtree(self._folder / "dagster", ignore_errors=True)
        if not unharmed:
            self._harm(command, name, arguments)
            finished = self._judge(name, expected.pointers, after).records - before.records
            if self._draw.random() < 0.25:
                self._run("gc", "--keep", 0, "--grace", 0)
            before = self._look(name)
            require(finished <= before.records, "`gc` took the finished shards of a killed build")
        report = self._run(*(("build", name, *_INLINE) if command == "local" else arguments))[name]
        shards = self._unbroken(name).shards(version)
        unfinished = sum(record_of(shard) not in before.records for shard in shards)
        require(report["version"] == version, f"{report} is not the unbroken {version}")
        require(report["built"] == unfinished, f"{report}, but {unfinished} were unfinished")
        expected.last_built = version
        if version not in expected.rolled_back:
            expected.point("latest", version)
        self._judge(name, after, verify=False)

    def _gc(self, name):
        self._require_releases(name, 2)
        keep = self._draw.choice([0, 0, 2])
        arguments = ("gc", "--keep", keep, "--grace", 0)
        self._harm("gc", "", arguments)
        self._judge(name, self._expected[name].pointers)
        self._run(*arguments)
        files = self._judge(name, self._expected[name].pointers, verify=False).store
        parents = {ref for each in self._names for ref in Snapshot(files, each).parents()}
        for each, expected in self._expected.items():
            left = Snapshot(files, each)
            needed = {ref.partition("@")[2] for ref in parents if ref.startswith(f"{each}@")}
            require(needed <= set(left.versions), f"`gc` took a parent among {each}@{needed}")
            kept = {*expected.pointers.values(), expected.last_built} - {None}
            extra = set(left.versions) - kept - needed
            require(len(extra) <= keep, f"`gc` left {each}@{extra}")
            shards = [shard for version in left.versions for shard in left.shards(version)]
            shards += [left.document(record)["shard"] for record in left.records]
            folders = {"/".join(file.split("/")[:2]) for file in left.names("shards/*")}
            require(folders == set(map(folder_of, shards)), f"`gc` left shards of {each}")

    def _tag(self, name):
        expected = self._expected[name]
        versions = self._require_releases(name, 2)
        tag = self._draw.choice(["latest", "paper", "best"])
        if tag != "latest" and tag in expected.pointers:
            arguments, version = ("tag", name, tag, "--remove"), None
            after = {each: v for each, v in expected.pointers.items() if each != tag}
        else:
            version = self._draw.choice([v for v in versions if v != expected.pointers.get(tag)])
            arguments = ("tag", f"{name}@{version}", tag)
            after = expected.pointers | {tag: version}
        self._harm("tag", "", arguments)
        self._judge(name, expected.pointers, after)
        self._run(*arguments)
        expected.pointers = after
        if version:
            expected.point(tag, version)
        self._judge(name, after, verify=False)

    def _rollback(self, name):
        expected = self._expected[name]
        while expected.way_back not in self._look(name).versions:
            self._build(name, unharmed=True)
            if expected.last_built in expected.rolled_back:
                self._run("tag", f"{name}@{expected.last_built}", "latest")
                expected.point("latest", expected.last_built)
        after = expected.pointers | {"latest": expected.way_back}
        fate = self._harm("rollback", "", ("rollback", name))
        struck = self._judge(name, expected.pointers, after)
        # Rerunning a rollback that finished and reported its move would roll back further.
        if not fate.out or struck.newest_move["leaving"]:
            self._run("rollback", name)
        expected.rolled_back.add(expected.pointers["latest"])
        expected.point("latest", after["latest"])
        move = self._judge(name, after, verify=False).newest_move
        require(set(move["rolled_back"]) == expected.rolled_back, f"{move} forgets a rollback")

    def _copy(self, name):
        self._require_releases(name, 1)
        if name in self._copied and self._draw.random() < 0.7:
            self._target.clear()
            self._copied.clear()
        tag, version = self._draw.choice(sorted(self._expected[name].pointers.items()))
        before = self._copied[name]
        if tag != "latest" and before.get(tag, version) != version:  # which would be refused
            tag, version = "latest", self._expected[name].pointers["latest"]
        after = {"latest": version} | before | {tag: version}
        arguments = ("copy", f"{name}@{tag}", self._target.url)
        self._harm("copy", "", arguments)
        struck = self._judge_copy(name, before, before | {tag: version}, after)
        shards = self._unbroken(name).shards(version)
        wanted = self._unbroken(name).files_of(version)
        wanted |= set(map(download, filter(None, map(indexed_tar, shards))))
        sent, missing = self._run(*arguments)[name]["sent"], len(wanted - struck.store.keys())
        require(sent == missing, f"`copy` sent {sent} files, but {missing} were missing")
        self._copied[name] = after
        self._judge_copy(name, after)

    def _require_releases(self, name, count):
        while len(versions := self._look(name).versions) < count:
            self._build(name, unharmed=True)
        return versions

    def _change(self, name):
        if parent := DERIVED.get(name):
            if self._expected[name].pointers or not self._expected[parent].pointers:
                self._build(parent, unharmed=True)
            return self._sources.change(name, self._expected[parent].pointers["latest"])
        return self._sources.change(name, self._deal(name, range(EDITIONS)))

    def _harm(self, command, name, arguments):
        draw = self._draw
        countings = ["requests"] * 3 + ["files"] if self._proxy else ["commits"] * 3 + ["files"]
        harm = "fill" if self._fills else "kill"
        counting = draw.choice(countings + ["seconds"] * (harm == "kill"))
        if command == "local":
            harm, counting = self._deal("local harm", ["kill", "kill a worker"]), "messages"
        elif command == "dagster" and harm == "kill":
            counting = draw.choice([counting, "files", "seconds"])
        if counting == "files" and self._proxy and command in ("gc", "tag", "rollback"):
            counting = "requests"
        # A command's length is known only once a run completes, so the guess grows until then.
        key = command, name, counting
        guess = _FIRST_GUESSES[counting] * (3 if command in ("build", "dagster", "copy") else 1)
        length = self._lengths.get(key, guess)
        at = draw.random() * length
        blow = Blow(
            harm, counting, at if counting == "seconds" else int(at) + 1, draw.random() < 0.5
        )
        blow = self._blow or blow
        self.diary.append((*arguments, blow))
        line = (*arguments, "--json", "--catalog", self._project.catalog)
        fate = run_victim(line, blow, self.disk, self._proxy, self._folder)
        if not fate.struck:
            self._lengths[key] = fate.steps
        elif command != "local":
            self._lengths[key] = (length or 1) * 1.3
        excused = fate.struck and fate.status == 1 and "error:" in fate.err
        cause = {"fill": "space", "kill a worker": "was killed"}.get(harm, "no excuse")
        ended_well = fate.status in (0, -9) or (excused and cause in fate.err)
        require(ended_well and "Traceback" not in fate.err, f"it ended with {fate}")
        self.counts[harm, command] += fate.struck
        return fate

    def _run(self, *arguments):
        self.diary.append(arguments)
        result = self._project.run(*arguments, "--json")
        require(result.status == 0, f"{arguments} fails: {result.err}")
        return json.loads(result.out)["datasets"]

    def _judge(self, name, *allowed, verify=True):
        """Check every dataset's invariants. Only the pointers of `name` may have moved."""
        files, unbroken = self._store.files(), self._sources.unbroken_files
        for each in self._names:
            found = Snapshot(files, each)
            found.require_sound(Snapshot(unbroken, each))
            wanted = allowed if each == name else [self._expected[each].pointers]
            require(found.pointers in wanted, f"{each} points at {found.pointers}, not {wanted}")
        found = Snapshot(files, name)
        for tag, version in found.pointers.items() if verify else ():
            verified = self._run("verify", f"{name}@{tag}")[name]["version"]
            require(verified == version, f"{name}@{tag} resolves to {verified}")
        return found

    def _judge_copy(self, name, *allowed):
        found = Snapshot(self._target.files(), name)
        found.require_sound(self._unbroken(name))
        require(found.pointers in allowed, f"the copy points at {found.pointers}, not {allowed}")
        return found

    def _look(self, name):
        return Snapshot(self._store.files(), name)

    def _unbroken(self, name):
        return Snapshot(self._sources.unbroken_files, name)

    def _deal(self, deck, cards):
        """Draw from `cards` without replacement, and reshuffle when all are used."""
        if not self._decks[deck]:
            self._decks[deck] = self._draw.sample(cards, len(cards))
        return self._decks[deck].pop()
