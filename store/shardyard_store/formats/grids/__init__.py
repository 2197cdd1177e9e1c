"""Gridded fields: their channels and times, Zarr and NetCDF sources, and the packed form.

A *field* is one channel at one time, (y, x). A *state* is all channels at one time, (channel, y,
x). Reading a release needs only `channels`, `grid`, `metadata`, `packed`, `statistics` and `times`,
which do not import xarray.
"""
