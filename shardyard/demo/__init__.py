"""The demo: its catalog, the sources that it writes, and its training script."""
