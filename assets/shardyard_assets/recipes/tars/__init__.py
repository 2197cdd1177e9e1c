"""The `tars` recipe: existing WebDataset tars, indexed and checked in place."""
