"""Stand in for the web: serve synthetic pictures on this machine, and list them in data/urls.csv.

As on the web, some are blurred, some are tiny, some are copies, and some URLs are dead.
"""

import csv
import io
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZES = [(96, 96), (128, 72), (72, 128)]
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6}
COLOURS = ["red", "green", "blue", "dark orange"]
FILES: dict[str, bytes] = {}


def draw(number: int) -> tuple[Image.Image, str]:
    rng = np.random.default_rng(number)
    shape, colour = str(rng.choice(list(SHAPES))), str(rng.choice(COLOURS))
    width, height = SIZES[number % len(SIZES)]
    clouds = Image.fromarray(rng.integers(170, 256, (12, 12), dtype=np.uint8))
    image = clouds.resize((width, height)).convert("RGB")
    x, y, radius, turn = rng.integers([28, 28, 18, 0], [width - 28, height - 28, 28, 360]).tolist()
    pen = ImageDraw.Draw(image)
    pen.regular_polygon((x, y, radius), SHAPES[shape], turn, colour.replace(" ", ""), "black", 2)
    return image, f"a {colour} {shape}"


def write_table(path: Path, site: str) -> None:
    rows = [("key", "url", "caption")]
    for number in range(200):
        flaw = {0: "dead", 1: "blurred", 2: "tiny", 4: "copy"}.get(number % 20)
        image, caption = draw(number - 1 if flaw == "copy" else number)
        if flaw == "blurred":
            image = image.filter(ImageFilter.GaussianBlur(6))
        if flaw == "tiny":
            image = image.reduce(4)
        if flaw != "dead":
            image.save(file := io.BytesIO(), "JPEG", quality=60 if flaw == "copy" else 90)
            FILES[f"/{number}.jpg"] = file.getvalue()
        rows.append((f"{number:03d}", f"{site}/{number}.jpg", caption))
    path.parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as table:
        csv.writer(table).writerows(rows)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = FILES.get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: object) -> None:
        """Keep the terminal quiet."""


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # a build opens many connections at once


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Handler) as server:
        write_table(Path("data/urls.csv"), site := f"http://127.0.0.1:{server.server_port}")
        print(f"Serving the pictures of data/urls.csv at {site}", flush=True)
        server.serve_forever()
