"""Previews of a release: a picture of some samples, and tables that summarise it."""
