"""The `tars` recipe: existing WebDataset tars, indexed and checked where they lie."""
