"""The `grid` recipe: packs Zarr or NetCDF into shards that each hold one span of times."""
