"""Records in Arrow files, and their indexes."""
