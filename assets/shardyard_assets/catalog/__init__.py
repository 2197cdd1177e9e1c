"""The catalog: one YAML file that lists a team's datasets."""

from shardyard_assets.catalog.loading import Catalog, DatasetEntry, load_catalog

__all__ = ["Catalog", "DatasetEntry", "load_catalog"]
