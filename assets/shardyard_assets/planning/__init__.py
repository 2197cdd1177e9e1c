"""Dividing a source into shards, and finding which of them are stale."""
