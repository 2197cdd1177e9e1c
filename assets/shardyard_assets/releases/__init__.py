"""Managing releases: verifying, comparing, copying, tagging, rolling back and collecting."""
