"""The shared reader of a released shard, against what the `webdataset` library reads."""

import io

import numpy as np
import pytest
from PIL import Image

from shardyard_store.errors import SampleError, SourceError
from shardyard_store.formats.tar.captions import decode_captions
from shardyard_store.formats.tar.index import TAR_FILE
from shardyard_store.formats.tar.members import decode_label
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.tar_shards import TarContents
from tests.tar_samples import write_samples


class InMemory(TarReader):
    def __init__(self, shard):
        location = shard.locate_tar()
        super().__init__("memory", shard.tar_index(lambda f: f.folder.table(f.name)), verify=True)
        self.data = location.folder.read(location.name)

    def fetch(self, member, offset, size):
        return self.data[offset : offset + size]


def opened(project, ref):
    release = project.release(ref)
    split = release.split("train")
    shards = shards_of(release, "train")
    return TarContents.of(release.manifest.tables, split.shards), shards


@pytest.mark.parametrize("image_format", ["png", "raw"])
def test_it_gives_the_members_images_and_labels_of_our_own_tars(project, image_format):
    project.with_pets(each=3, params={"max_count": 4, "image_format": image_format}).build()
    expected = project.samples()
    contents, shards = opened(project, "pets")
    assert (contents.roles, contents.classes) == ({"label": "cls"}, ["cat", "dog"])
    for shard in shards:
        with shard.open() as samples:
            for key, sample in ((each.key, each.tar) for each in samples):
                members = expected.pop(key)
                assert {name: sample.get(name) for name in sample.names()} == members
                assert contents.classes[decode_label(sample.get("cls"))] == key[:3]
                load = Image.open if image_format == "png" else np.load
                pixels = np.asarray(load(io.BytesIO(members[sample.image_name()])))
                assert np.array_equal(sample.image().decode(), pixels)
    assert not expected


def test_it_finds_a_source_tar_and_notices_that_it_changed(project):
    members = {"txt": b"\xef\xbb\xbfone\ntwo\n", "npy": b"an embedding"}
    tar = write_samples(project.data / "0.tar", {"a": members})
    project.write_catalog(web={"recipe": "tars", "source": "data"})
    project.build()
    contents, [shard] = opened(project, "web")
    assert (contents.roles, TAR_FILE in shard.shard.files) == ({"text": "txt"}, False)
    sample = InMemory(shard).sample(0)
    assert decode_captions(sample.get("txt"), contents.from_images_recipe) == ["one\ntwo"]
    assert (sample.head("npy", 2), sample.size("npy"), sample.get("cls")) == (b"an", 12, None)
    with pytest.raises(SampleError, match="no image member"):
        sample.image()

    tar.write_bytes(tar.read_bytes().replace(b"two", b"owt"))
    with pytest.raises(SourceError, match=r"has changed.*'a\.txt'"):
        InMemory(shard).sample(0).get("txt")
    with pytest.raises(WrongBytesError, match=r"0\.tar does not match"), shard.open():
        pass
