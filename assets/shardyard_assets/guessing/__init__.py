"""Guessing a catalog entry from its source and trying it, for `shardyard init`."""
