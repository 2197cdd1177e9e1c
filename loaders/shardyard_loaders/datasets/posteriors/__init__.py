"""The dataset of latents, and its resampling."""
