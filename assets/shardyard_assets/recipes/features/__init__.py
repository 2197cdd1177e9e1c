"""The `features` recipe: what a model computes for each sample of a release."""
