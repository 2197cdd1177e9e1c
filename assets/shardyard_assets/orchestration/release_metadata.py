"""The metadata that Dagster's UI shows for a release: its counts and its preview."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from shardyard_assets.orchestration.markdown import as_markdown, markdown_table, python_block
from shardyard_assets.previews.assembly import make_preview
from shardyard_assets.previews.content import Section
from shardyard_assets.previews.encoding import data_url
from shardyard_store.releases.release import Release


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
    ):
        return dict(last_shown)
    splits, preview = release.manifest.splits.values(), make_preview(release, previous)
    pages, problems = {}, list(preview.problems)
    if drawing := preview.drawing:
        pages["preview"] = _markdown(drawing.table)
        try:
            if drawing.picture:
                pages["preview"] = f"![samples]({data_url(drawing.picture)})\n\n{pages['preview']}"
        except Exception as error:  # the release is already published, so the step must not fail
            problems.append(f"Cannot show the picture: {error!r}")
    if problems:
        pages["not shown"] = as_markdown("\n".join(problems))
    if preview.code:
        pages["load it"] = python_block(preview.code)
    pages |= {section.title: _markdown(section) for section in preview.facts}
    return {
        "ref": identity["ref"],
        "dagster/row_count": sum(split.samples for split in splits),
        "rejected": sum(split.rejected for split in splits),
        **{name: dg.MetadataValue.md(page) for name, page in pages.items()},
        "store": identity["store"],
    }


def _markdown(section: Section) -> str:
    header, rows = section.header, section.rows
    table = markdown_table(header, rows, section.text_columns) if rows else ""
    return "\n\n".join(filter(None, [table, as_markdown("\n".join(section.notes))]))
