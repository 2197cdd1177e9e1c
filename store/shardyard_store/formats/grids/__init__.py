"""Gridded fields: their channels and times, their sources, and the packed form.

Only `source` and the modules that it imports need xarray.
"""
