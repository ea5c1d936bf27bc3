"""Fill an image cache with drawings under the names of parity.py's Commons images, for a demo with no network.

python -m tools.draw_images FOLDER
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

import parity

# The thumbnails' sizes, so that a drawing costs a server as many tokens as the real image. A name gives its format.
SIZES = {
    "cat-on-snow.jpg": (500, 333),
    "golden-gate.jpg": (500, 375),
    "starry-night.jpg": (500, 396),
    "minard.png": (500, 238),
    "origin-of-species-500px.jpg": (500, 803),
}


def draw_image(name: str, size: tuple[int, int] = (500, 375)) -> Image.Image:
    dice = random.Random(name)
    image = Image.new("RGB", size, tuple(dice.randbytes(3)))
    canvas = ImageDraw.Draw(image)
    for _ in range(12):
        x, y, radius = dice.randrange(image.width), dice.randrange(image.height), dice.randrange(15, 90)
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(dice.randbytes(3)))
    canvas.text((8, 8), f"Drawn in place of {name}", fill="white", stroke_width=2, stroke_fill="black")
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in parity.IMAGES:
        if not (folder / name).exists():
            draw_image(name, SIZES[name]).save(folder / name)


if __name__ == "__main__":
    main()
