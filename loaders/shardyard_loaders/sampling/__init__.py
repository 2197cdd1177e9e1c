"""Which samples make each batch: pure functions of the seed and a position."""
