"""Writes synthetic logs of three sensors into data/."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
for name in ("train/monday", "train/tuesday", "test/wednesday"):
    path = Path(f"data/{name}.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rng.normal(size=(64, 3)).cumsum(axis=0), "%.4f", delimiter=",")
