"""A legacy dump folder as a source. Its posteriors are stored unchanged, with no encoder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from shardyard_assets.inputs.listing import Listing
from shardyard_assets.inputs.source_cache import SourceCache
from shardyard_assets.inputs.walking import file_input, normalize_name, source_file, visible
from shardyard_assets.recipes.job import ShardJob
from shardyard_assets.recipes.model_step.samples import SampleSource
from shardyard_store.errors import SampleError
from shardyard_store.formats.posteriors import dump
from shardyard_store.formats.posteriors.record import Posterior
from shardyard_store.formats.posteriors.torch_files import as_json
from shardyard_store.io.source_files import unreadable_error
from shardyard_store.releases.arrays import hash_array

_VOTING_FILES = 15
"""This many files vote on the channel count. Files with another count are rejected."""


def list_dump(folder: Path, names: list[str], cache: SourceCache) -> Listing:
    inputs = [file_input(normalize_name(n).removesuffix(dump.SUFFIX), folder, n, {}) for n in names]
    voters = [each.file for each in inputs[:_VOTING_FILES] if each.file]
    votes = [cache.parsed(f, partial(_channels, Path(f.path)), "channels", 1) for f in voters]
    config = {}
    if (meta := folder / dump.META_FILE).exists():
        config = cache.parsed(
            source_file(meta), lambda: as_json(dump.read_config(folder)), "dump config", 1
        )
    others = [each.name for each in visible(folder) if each.suffix != dump.SUFFIX]
    facts = {"votes": [vote for vote in votes if vote], "config": config}
    return Listing(inputs, list(map(normalize_name, others)), facts)


def read_dump(job: ShardJob) -> Iterator[tuple[SampleSource, Posterior]]:
    expected = job.summary["channels"]
    for each in job.inputs():
        try:
            posterior = dump.decode_sample(job.read(each), each.key)
            if expected and (channels := posterior.latent.shape[1]) != expected:
                raise SampleError(dump.channel_mismatch(channels, expected))
            if not all(caption.text.strip() for caption in posterior.captions or ()):
                raise SampleError("its 'text' is empty")
        except SampleError as error:
            job.reject(each.key, each.source, str(error))
            continue
        # Copies of a clip never have the same bytes, since a file also holds its own name and a
        # random draw. So duplicates are found by the hash of the mean.
        media = hash_array(posterior.moments.mean if posterior.moments else posterior.latent)
        yield SampleSource(each.key, each.source, job.digest(each), media), posterior


def _channels(path: Path) -> int | None:
    try:
        return int(dump.decode_sample(path.read_bytes(), "").latent.shape[1])
    except OSError as error:
        raise unreadable_error(path, error) from error
    except SampleError:
        return None
