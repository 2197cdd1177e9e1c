"""The `params` of the `scenes` recipe."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shardyard_assets.recipes.interface import Params
from shardyard_assets.settings import Count
from shardyard_store.formats.hoho.names import CACHE_VERSION, parse_version


class ScenesParams(Params):
    cache_version: Annotated[str, BeforeValidator(parse_version)] = CACHE_VERSION
    n_pts: Count = 8192
    k_verts: Count = 64
    use_depth: bool = True
    voxel_size_m: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    footprint_plane: Literal["xz", "xy"] = "xz"
    legacy: bool = False

    # `legacy` affects the shards and the version through the summary instead.
    not_in_version = frozenset({"legacy"})
