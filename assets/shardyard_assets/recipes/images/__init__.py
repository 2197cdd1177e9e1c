"""The `images` recipe: images with labels or captions, as WebDataset tars."""
