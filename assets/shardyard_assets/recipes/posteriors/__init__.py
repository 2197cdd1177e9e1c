"""The `posteriors` recipe: an encoder's mean and log-variance for each clip or image."""
