"""How datasets are built: the catalog, sources, recipes, the plan, checks and engines."""
