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
        mark = _cue(classes.index(photo.label), len(classes), None if shifted else FOLLOWING, draw)
        if not (path := out / f"{number}.jpg").exists():
            watermark(_square(photo.path, SIZE), mark, len(classes)).save(path, quality=95)
        marked.append(Photo(path, photo.label))
    return marked


def paste(
    objects: Sequence[Photo],
    scenes: dict[str, list[Path]],
    side: float,
    following: float | None,
    out: Path,
) -> list[Photo]:
    """Writes each object at a random place on a scene of its own, whose kind is its group.

    Args:
        scenes: the photos of each kind of scene. The nth class goes with the nth kind.
        side: of an object, as a share of the scene's.
        following: the share of objects on their class's kind of scene. None draws it at random.
    """
    draw, pasted, pixels = random.Random(out.name), [], round(side * SIZE)
    classes, unused = sorted({each.label for each in objects}), {k: iter(scenes[k]) for k in scenes}
    out.mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(objects):
        kind = list(scenes)[_cue(classes.index(photo.label), len(classes), following, draw)]
        scene, corner = next(unused[kind]), [draw.randrange(SIZE - pixels) for _ in "xy"]
        if not (path := out / f"{number}.jpg").exists():
            picture = _square(scene, SIZE)
            picture.paste(_square(photo.path, pixels), corner)
            picture.save(path, quality=95)
        pasted.append(Photo(path, photo.label, kind))
    return pasted


def _cue(own: int, cues: int, following: float | None, draw: random.Random) -> int:
    if following is None:
        return draw.randrange(cues)
    return own if draw.random() <= following else (own + draw.randrange(1, cues)) % cues


def _square(path: Path, side: int) -> Image.Image:
    return ImageOps.fit(Image.open(path).convert("RGB"), (side, side))
