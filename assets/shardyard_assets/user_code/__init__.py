"""The user's own code: loading it, and hashing it."""
