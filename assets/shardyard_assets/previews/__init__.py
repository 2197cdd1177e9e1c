"""A look at a release: a picture of some samples, and the facts beside it."""
