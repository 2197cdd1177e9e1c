"""Samples in WebDataset tars: released, in place, or behind a URL."""
