"""Holding more rows than fit in memory.

`containers` holds Python objects, in order or by key, such as the inputs of a listing. `partitions`
groups the rows of Arrow tables, such as those of a release's samples, without converting them.
"""
