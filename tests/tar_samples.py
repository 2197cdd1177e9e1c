"""Tars of samples, written by the standard library."""

import io
import tarfile


def write_samples(path, samples, mode="w"):
    """`samples` maps each key to its members, by suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for key, members in samples.items():
            for suffix, data in members.items():
                info = tarfile.TarInfo(f"{key}.{suffix}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return path
