"""Load and hash the user's own code."""
