"""Shardyard's front door: the command line, the Dagster definitions and the demo."""
