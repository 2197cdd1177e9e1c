import numpy as np


def encoder():
    return lambda pixels: (pixels[:, :, ::4, ::4], pixels[:, :, ::4, ::4] * 0)


def letters():
    def model(batch):
        codes = [np.float32(list(text.encode()))[:, None] / 8 for text in batch["text"]]
        return {"hidden": codes, "length": list(map(len, codes))}

    return model


def names():
    return lambda batch: {"name": [key[-40:] for key in batch["key"]]}
