"""What makes two samples of a tar the same sample."""

from collections.abc import Mapping

from shardyard_store.formats.tar.index import IMAGE_SUFFIXES
from shardyard_store.hashing import hash_bytes, hash_json

MEDIA_HASH = "media_hash"
"""An optional column of a sample table. Leakage and duplicates go by it, not by `content_hash`."""

_SOUND_AND_FILM = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "mp4", "webm", "mkv", "avi", "mov")
_MEDIA = tuple(f".{suffix}" for suffix in (*IMAGE_SUFFIXES, *_SOUND_AND_FILM))


def hash_members(members: Mapping[str, bytes]) -> tuple[str, str]:
    """The content hash, of all members, and the media hash, which leaves out their annotations.

    A sample's JSON usually holds its key or URL, which would hide every copy of its image.
    """
    digests = {suffix: hash_bytes(data) for suffix, data in members.items()}
    media = sorted(d for suffix, d in digests.items() if f".{suffix.lower()}".endswith(_MEDIA))
    content = hash_json(digests)
    return content, hash_json(media) if media else content
