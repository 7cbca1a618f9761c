"""Builds the README's figure from the report of `make demo`: python -m experiments.demo_picture [REPORT]."""

import base64
import io
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

FIGURE_PATH = Path(__file__).parents[1] / "docs" / "demo.jpg"
TITLES = ("Image", "S-Net", "Rectified", "Retrained", "Ground truth")
# The report's first examples, in two rows of two.
EXAMPLES = 4


def main() -> None:
    page = Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/demo/report.html").read_text(encoding="utf-8")
    tiles = [tile for tile in re.findall(r'image/jpeg;base64,([^"]+)" alt="([^"]+)"', page) if tile[1] in TITLES]
    figure = Figure((11, 3.7), layout="constrained")
    for axes, (encoded, title) in zip(figure.subplots(2, EXAMPLES * len(TITLES) // 2).flat, tiles, strict=False):
        axes.imshow(Image.open(io.BytesIO(base64.b64decode(encoded))))
        axes.set_title(title, fontsize=9)
        axes.axis("off")
    figure.savefig(FIGURE_PATH, dpi=110, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    main()
