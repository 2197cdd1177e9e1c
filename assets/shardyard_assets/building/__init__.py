"""Building a plan's stale shards, and publishing the release."""
