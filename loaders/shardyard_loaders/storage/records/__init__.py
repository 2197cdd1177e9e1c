"""Records in Arrow files: released, in place, or packed from legacy files."""
