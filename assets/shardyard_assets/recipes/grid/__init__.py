"""The `grid` recipe: from Zarr or NetCDF to the packed form, one span of time to a shard."""
