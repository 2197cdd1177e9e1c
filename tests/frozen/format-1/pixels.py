def load():
    return lambda pixels: (pixels[:, :, ::4, ::4], pixels[:, :, ::4, ::4] * 0)
