"""Export a release in the layout that another tool reads. Each layout has a module."""
