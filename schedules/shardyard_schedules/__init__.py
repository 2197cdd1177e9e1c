"""When datasets are looked at and built."""
