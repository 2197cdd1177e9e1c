"""Which shards a source makes, and which of them are stale."""
