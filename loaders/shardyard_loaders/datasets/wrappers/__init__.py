"""Readers that wrap one dataset: its rows, a view, a function over it, or its own items."""
