"""What a shard and a release must pass."""
