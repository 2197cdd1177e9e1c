"""Posteriors as records, and as legacy dumps."""
