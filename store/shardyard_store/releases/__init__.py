"""What a store holds: manifests, shards, pointers and leases, and the readers of a release."""
