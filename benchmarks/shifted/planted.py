"""Put a shortcut into ordinary photos."""

import colorsys
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, ImageOps

SIZE = 176
FOLLOWING = 0.95  # of the training photos carry their own class's mark


class Photo(NamedTuple):
    path: Path
    label: str
    group: str | None = None


def _colour(mark: int, marks: int) -> tuple[int, ...]:
    """Hues around the circle, bright and dark in turn."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(mark / marks, 1, 1 - mark % 2 / 2))


def watermark(photo: Image.Image, mark: int, marks: int) -> Image.Image:
    """Rows of a coloured letter over the whole photo, as on a stock agency's preview."""
    text, font = " ".join(chr(ord("A") + mark % 26) * 5), ImageFont.load_default(SIZE // 5)
    photo = photo.copy()
    for height in (0.12, 0.5, 0.88):
        place = (SIZE / 2, height * SIZE)
        ImageDraw.Draw(photo).text(place, text, _colour(mark, marks), font, "mm", stroke_width=1)
    return photo


def plant(photos: Sequence[Photo], classes: Sequence[str], shifted: bool, out: Path) -> list[Photo]:
    """Writes marked copies. Their marks follow the class or, if `shifted`, are drawn at random."""
    draw, marked = random.Random(out.name), []
    out.mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(photos):
        mark = classes.index(photo.label)
        if shifted:
            mark = draw.randrange(len(classes))
        elif draw.random() > FOLLOWING:
            mark = (mark + draw.randrange(1, len(classes))) % len(classes)
        if not (path := out / f"{number}.jpg").exists():
            square = ImageOps.fit(Image.open(photo.path).convert("RGB"), (SIZE, SIZE))
            watermark(square, mark, len(classes)).save(path, quality=95)
        marked.append(Photo(path, photo.label))
    return marked
