"""The catalog: one YAML file that lists a team's datasets."""

from shardyard_assets.catalog.loading import Catalog, Dataset, load_catalog

__all__ = ["Catalog", "Dataset", "load_catalog"]
