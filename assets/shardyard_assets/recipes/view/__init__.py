"""The `view` recipe: rows and columns of a release, chosen with SQL, with no sample copied."""
