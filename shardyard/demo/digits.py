"""scikit-learn's handwritten digits, as class folders.

They are the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak,
from the UCI Machine Learning Repository: 1,797 images of 8 by 8 pixels, with values up to 16.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def write_digits(folder: Path) -> None:
    """Write the images as class folders, every fifth under `test`. Existing files are kept."""
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if index % 5 else "test") / str(label) / f"{index:04d}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(".draft.png")
            Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)).save(draft)
            draft.replace(path)
