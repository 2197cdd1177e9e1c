"""Latent posteriors, stored as records or as legacy dump folders of `.pt` files."""
