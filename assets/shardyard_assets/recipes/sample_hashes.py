"""The hashes by which samples of a tar are compared."""

from collections.abc import Mapping

from shardyard_store.formats.tar.index import IMAGE_SUFFIXES
from shardyard_store.hashing import hash_bytes, hash_json

MEDIA_HASH = "media_hash"
"""An optional sample table column. Leakage and duplicate checks prefer it to `content_hash`."""

_AUDIO_VIDEO = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "mp4", "webm", "mkv", "avi", "mov")
_MEDIA = tuple(f".{suffix}" for suffix in (*IMAGE_SUFFIXES, *_AUDIO_VIDEO))


def hash_members(members: Mapping[str, bytes]) -> tuple[str, str]:
    """Return a sample's content hash, of all members, and media hash, of images, audio and video.

    The media hash leaves out annotations because a sample's JSON usually holds its key or URL,
    which would make every copy of an image look different.
    """
    digests = {suffix: hash_bytes(data) for suffix, data in members.items()}
    media = sorted(d for suffix, d in digests.items() if f".{suffix.lower()}".endswith(_MEDIA))
    content = hash_json(digests)
    return content, hash_json(media) if media else content
