"""The results of a model. Those that a search finds are shown on the images they came from."""

from dataclasses import replace
from itertools import groupby

from shardyard_assets.previews import generic
from shardyard_assets.previews.contact_sheet import contact_sheet
from shardyard_assets.previews.content import Drawing
from shardyard_assets.previews.sampler import Sampler
from shardyard_assets.previews.tar_samples import locate
from shardyard_assets.releases.querying import Matches, find_keys
from shardyard_store.formats.records.fields import fields_from_json
from shardyard_store.formats.records.input_hashes import IMAGE
from shardyard_store.formats.tar.index import INDEX_FILE
from shardyard_store.releases.lineage import parent_of

_IMAGES = 15


def draw(sampler: Sampler) -> Drawing:
    manifest = sampler.release.manifest
    saw_images = not manifest.view and IMAGE in manifest.params.get("inputs", [IMAGE])
    if not (sampler.is_search and saw_images and (parent := parent_of(sampler.release))):
        return generic.draw(sampler)
    rows = sampler.table_rows(_IMAGES)
    matches: Matches = {}
    for split, found in groupby(rows, lambda row: row["split"]):
        matches |= find_keys(parent, [row["key"] for row in found], [split])
    images = Sampler(parent, sampler.split, matches)
    if not images.has_file(INDEX_FILE):
        return generic.draw(sampler)
    samples = locate(images, images.positions(_IMAGES))
    scalars = [name for name in fields_from_json(sampler.tables["fields"]) if name in rows[0]]
    for sample in samples:
        # Two splits may share a key. Both lists have the splits in the same order.
        row = rows.pop([each["key"] for each in rows].index(sample.key))
        sample.results = {name: row[name] for name in scalars}
    return replace(contact_sheet(images, samples, sampler), dataset_class="Records", arguments={})
