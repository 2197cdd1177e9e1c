"""Writes two small tars of synthetic text into data/."""

import io
import tarfile
from pathlib import Path

TARS = [
    ["The roof has two slopes", "A ridge joins the slopes", "The eave is the lower edge"],
    ["A hip slopes outward", "", "A valley slopes inward"],
]

Path("data").mkdir(exist_ok=True)
for number, texts in enumerate(TARS):
    with tarfile.open(f"data/{number:03d}.tar", "w") as tar:
        for line, text in enumerate(texts):
            member = tarfile.TarInfo(f"page{number}-line{line}.txt")
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
