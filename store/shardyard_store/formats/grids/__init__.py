"""Gridded fields: their channels and times, Zarr and NetCDF sources, and the packed form.

A *field* is one channel at one time, (lat, lon). A *state* is all channels at one time, (channel,
lat, lon). Only `source`, `grid_file`, `layouts`, `masks` and `variables` need xarray.
"""
