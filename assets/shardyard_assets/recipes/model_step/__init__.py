"""Running a model over samples in batches, which `features` and `posteriors` share."""
