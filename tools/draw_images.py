"""Fill an image cache with drawings under the names of parity.py's Commons images, for a demo with no network.

python -m tools.draw_images FOLDER
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageDraw

import parity

WIDTH, HEIGHT = 320, 224


def draw_image(name: str) -> Image.Image:
    dice = random.Random(name)
    image = Image.new("RGB", (WIDTH, HEIGHT), tuple(dice.randbytes(3)))
    canvas = ImageDraw.Draw(image)
    for _ in range(12):
        x, y, radius = dice.randrange(WIDTH), dice.randrange(HEIGHT), dice.randrange(10, 60)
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
            draw_image(name).save(folder / name)


if __name__ == "__main__":
    main()
