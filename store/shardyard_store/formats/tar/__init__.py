"""WebDataset tars and their indexes."""
