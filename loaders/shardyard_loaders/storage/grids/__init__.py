"""The states of a grid: released, in place, or behind a URL."""
