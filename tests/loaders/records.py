"""A release of ten records whose values follow from their keys."""

from tests.helpers import Project
from tests.tar_samples import write_samples

FUNCTION = """
import numpy as np

def make(sample, rng):
    n = int(sample["key"])
    return {
        "number": n,
        "half": np.float16(n / 2),
        "even": n % 2 == 0,
        "fixed": np.full((64, 80), n, np.float32),
        "ragged": np.ones((min(n, 4), 2), bool),
        "text": "é" * n,
        "texts": ["a"] * n,
        "blob": sample["bin"],
    }
"""


def build_records(folder):
    """`ragged` varies in the first shard only."""
    project = Project(folder)
    for name, numbers in (("a.tar", range(6)), ("b.tar", range(6, 10))):
        write_samples(project.data / name, {str(n): {"bin": bytes(n)} for n in numbers})
    (project.root / "things.py").write_text(FUNCTION, encoding="utf-8")
    params = {"function": "things:make"}
    project.write_catalog(things={"recipe": "records", "source": "data", "params": params})
    project.build()
    return project
