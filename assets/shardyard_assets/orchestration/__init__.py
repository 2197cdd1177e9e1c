"""The Dagster adapter, and the only subpackage that imports Dagster.

It runs builds and reports their results. All decisions are made by the layers below it.
"""
