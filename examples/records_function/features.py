"""A function for the `records` recipe. Editing this file makes the shards stale."""

from collections import Counter
from typing import Any

import numpy as np


def count_words(
    sample: dict[str, Any], rng: np.random.Generator, *, lower: bool = False
) -> dict[str, Any] | None:
    text = sample["txt"].decode()
    words = (text.lower() if lower else text).split()
    if not words:
        return None
    counts = Counter(words)
    return {
        "count": len(words),  # a number: stacked
        "by_length": np.bincount([min(len(word), 7) for word in words], minlength=8),  # stacked
        "frequencies": np.array([*counts.values()], np.int32),  # ragged: a list of tensors
        "vocabulary": [*counts],  # a list of texts
        "probe": words[rng.integers(len(words))],  # the same word in every build
    }
