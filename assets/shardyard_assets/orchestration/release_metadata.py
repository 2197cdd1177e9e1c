"""The metadata that Dagster's UI shows for a release: its counts, columns and preview."""

import math
from collections.abc import Mapping
from typing import Any

import dagster as dg

from shardyard_assets.orchestration.markdown import as_markdown, markdown_table, python_block
from shardyard_assets.previews.assembly import make_preview
from shardyard_assets.previews.content import Section
from shardyard_assets.previews.encoding import data_url
from shardyard_store.errors.messages import one_line
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import shards_of
from shardyard_store.releases.sample_table import common_schema

_COLUMNS = "dagster/column_schema"
_SHARDS_FOR_COLUMNS = 8  # of each split; a bucket's tables must be fetched


def release_metadata(
    release: Release, previous: str | None, last_shown: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Describe a release. `previous` is the version that was `latest` when it was planned.

    `last_shown` is the metadata of the asset's last materialisation. If the build changed nothing
    and that preview was complete, it is used again, which saves importing matplotlib and drawing.
    """
    identity = {
        "ref": dg.MetadataValue.text(release.ref),
        "store": dg.MetadataValue.path(release.dataset.folder.location),
    }
    if (
        last_shown
        and previous == release.manifest.version
        and all(last_shown.get(name) == value for name, value in identity.items())
        and "not shown" not in last_shown
        and _COLUMNS in last_shown
    ):
        return dict(last_shown)
    preview = make_preview(release, previous)
    pages, problems = {}, list(preview.problems)
    if drawing := preview.drawing:
        pages["preview"] = _markdown(drawing.table)
        try:
            if drawing.picture:
                pages["preview"] = f"![samples]({data_url(drawing.picture)})\n\n{pages['preview']}"
        except Exception as error:  # the release is already published, so the step must not fail
            problems.append(f"Cannot show the picture: {error!r}")
    columns = {}
    try:
        columns[_COLUMNS] = _column_schema(release)
    except Exception as error:
        problems.append(f"Cannot show the columns: {error!r}")
    if problems:
        pages["not shown"] = as_markdown("\n".join(problems))
    if preview.code:
        pages["load it"] = python_block(preview.code)
    pages |= {section.title: _markdown(section) for section in preview.facts}
    return {
        "ref": identity["ref"],
        **_counts(release),
        **{name: dg.MetadataValue.md(page) for name, page in pages.items()},
        **columns,
        "store": identity["store"],
    }


def _counts(release: Release) -> dict[str, int]:
    """Plain numbers, which Dagster plots from release to release."""
    splits = release.manifest.splits
    by_split = {f"samples in {name}": split.samples for name, split in splits.items()}
    return {
        "dagster/row_count": sum(by_split.values()),
        **(by_split if len(splits) > 1 else {}),
        "rejected": sum(split.rejected for split in splits.values()),
        "shards": sum(len(split.shards) for split in splits.values()),
        "bytes": sum(split.size for split in splits.values()),
    }


def _column_schema(release: Release) -> dg.TableSchema:
    """The sample table's columns, as found in a few shards spread over each split."""
    schemas = []
    for split in release.manifest.splits:
        shards = [each for each in shards_of(release, split) if each.shard.samples]
        step = max(1, math.ceil(len(shards) / _SHARDS_FOR_COLUMNS))
        schemas += [each.schema() for each in shards[::step]]
    columns = [dg.TableColumn(one_line(x.name), str(x.type)) for x in common_schema(schemas)]
    return dg.TableSchema([*columns[:1], dg.TableColumn("split", "string"), *columns[1:]])


def _markdown(section: Section) -> str:
    header, rows = section.header, section.rows
    table = markdown_table(header, rows, section.text_columns) if rows else ""
    return "\n\n".join(filter(None, [table, as_markdown("\n".join(section.notes))]))
