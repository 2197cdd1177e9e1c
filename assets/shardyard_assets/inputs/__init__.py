"""Reaching a source, and remembering what was read from it."""
