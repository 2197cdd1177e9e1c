"""SHA-256 in hexadecimal, which is used for all checksums, fingerprints and versions."""

import hashlib
import json
import os


def hash_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    # hashlib.file_digest allocates 256 kB a call, which doubles the time for a small image.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, 1 << 18):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def hash_json(value: object) -> str:
    """Hash a JSON value in a canonical form: sorted keys, no spaces, ASCII."""
    return hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
