"""Thin adapters with the signatures and batch shapes that other projects expect."""
