"""Stores on a disk or in a bucket, read without Shardyard, and a disk that can be filled."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.servers.minio import BUCKET

_PASSING = ("scratch/", "leases/")


class DiskStore:
    def __init__(self, root):
        self.root = root
        self.url = str(root)

    def files(self):
        names = (p.relative_to(self.root).as_posix() for p in self.root.rglob("*") if p.is_file())
        return {n: (self.root / n).read_bytes() for n in names if not n.startswith(_PASSING)}

    def clear(self):
        shutil.rmtree(self.root, ignore_errors=True)


class BucketStore:
    def __init__(self, client, prefix):
        self._client = client
        self._prefix = prefix
        self._turn = 0
        self._by_etag = {}

    @property
    def url(self):
        return f"s3://{BUCKET}/{self._prefix}-{self._turn}"

    def files(self):
        top = f"{self._prefix}-{self._turn}/"
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=top)
        found = {}
        for each in (each for page in pages for each in page.get("Contents", ())):
            if not (name := each["Key"].removeprefix(top)).startswith(_PASSING):
                if each["ETag"] not in self._by_etag:
                    body = self._client.get_object(Bucket=BUCKET, Key=each["Key"])["Body"]
                    self._by_etag[each["ETag"]] = body.read()
                found[name] = self._by_etag[each["ETag"]]
        return found

    def clear(self):
        self._turn += 1


class Disk:
    """A folder that can be filled up. Unless it is `real`, the disk-full errors are injected."""

    def __init__(self, root, real):
        self.root = root
        self.real = real
        self._pretending = False

    def fill(self, pages_left):
        if not self.real:
            self._pretending = True
            return
        room = os.statvfs(self.root)
        with open(self.root / "filler", "wb") as file:
            size = max(1, room.f_bavail - pages_left) * room.f_frsize
            os.posix_fallocate(file.fileno(), 0, size)

    def refuse_if_full(self, event, path):
        if self._pretending and event in ("open", "os.mkdir") and not os.path.exists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    def free(self):
        (self.root / "filler").unlink(missing_ok=True)


@contextmanager
def small_disk(folder, real=True):
    """Yield a 64 MB tmpfs in a helper process's mount namespace, or else a simulated disk."""
    folder.mkdir(parents=True)
    script = 'exec unshare -rm sh -c \'mount -t tmpfs -o size=64m none "$0" && echo && cat\' "$0"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", script if real else "", folder], **pipes) as holder:
        inside = Path(f"/proc/{holder.pid}/root{folder}")
        mounted = bool(holder.stdout.readline()) and os.access(inside, os.W_OK)
        yield Disk(inside if mounted else folder, real=mounted)
