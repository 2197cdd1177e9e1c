"""What Dagster's page of a release shows."""

from typing import Any

import dagster as dg

from shardyard_assets.orchestration.markdown import as_markdown, markdown_table, python_block
from shardyard_assets.previews.assembly import make_preview
from shardyard_assets.previews.content import Section
from shardyard_assets.previews.encoding import data_url
from shardyard_store.releases.release import Release


def release_metadata(release: Release, previous: str | None) -> dict[str, Any]:
    """`previous` is the version that was `latest` when the build planned."""
    splits, preview = release.manifest.splits.values(), make_preview(release, previous)
    pages, problems = {}, list(preview.problems)
    if drawn := preview.drawn:
        pages["preview"] = _markdown(drawn.shown)
        try:
            if drawn.picture:
                pages["preview"] = f"![samples]({data_url(drawn.picture)})\n\n{pages['preview']}"
        except Exception as error:  # the release is published, whatever an encoder does
            problems.append(f"Cannot show the picture: {error!r}")
    if problems:
        pages["not shown"] = as_markdown("\n".join(problems))
    if preview.code:
        pages["load it"] = python_block(preview.code)
    pages |= {section.title: _markdown(section) for section in preview.facts}
    return {
        "ref": release.ref,
        "dagster/row_count": sum(split.samples for split in splits),
        "rejected": sum(split.rejected for split in splits),
        **{name: dg.MetadataValue.md(page) for name, page in pages.items()},
        "store": dg.MetadataValue.path(release.dataset.folder.location),
    }


def _markdown(section: Section) -> str:
    table = markdown_table(section.header, section.rows, section.left) if section.rows else ""
    return "\n\n".join(filter(None, [table, as_markdown("\n".join(section.notes))]))
