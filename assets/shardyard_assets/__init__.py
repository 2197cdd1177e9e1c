"""Build datasets: the catalog, inputs, recipes, planning, checks, engines and releases."""
