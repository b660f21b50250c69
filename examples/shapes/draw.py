"""Draws a folder of images for each of three shapes, under shapes/train and shapes/test."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDES = {"triangle": 3, "square": 4, "circle": 60}
rng = random.Random(0)
for split, count in (("train", 12), ("test", 4)):
    for shape, sides in SIDES.items():
        folder = Path("shapes", split, shape)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.new("RGB", (128, 128), tuple(rng.choices(range(160, 256), k=3)))
            circle = rng.randint(50, 78), rng.randint(50, 78), rng.randint(25, 40)
            colour = tuple(rng.choices(range(120), k=3))
            ImageDraw.Draw(image).regular_polygon(circle, sides, rng.randint(0, 30), colour)
            image.save(folder / f"{number}.png")
