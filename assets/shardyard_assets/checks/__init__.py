"""The checks that a shard and a release must pass."""
