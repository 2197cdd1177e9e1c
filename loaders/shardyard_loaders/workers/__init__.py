"""Running one job over many tasks: inline, in threads, or in processes."""
