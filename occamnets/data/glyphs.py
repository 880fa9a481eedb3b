"""White-on-black 28 px digits and letters: drawn from fonts, or read from MNIST's files."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.datasets.mnist import read_image_file, read_label_file
from torchvision.datasets.utils import extract_archive

from occamnets._common.files import reporting_damage

_SIZE = 28
# All ship with matplotlib.
_FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSansMono-BoldOblique",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralBol",
    "STIXGeneralBolIta",
    "cmb10",
    "cmss10",
    "cmtt10",
)


class Glyphs(NamedTuple):
    images: Tensor  # (N, H, W) uint8
    labels: Tensor  # (N,)

    def first(self, count: int) -> Glyphs:
        return Glyphs(self.images[:count], self.labels[:count])


def draw_character(character: str, font: str = _FONTS[1]) -> Tensor:
    """`(28, 28)` in 0..1, fitted to a centred 20 px box as in MNIST."""
    import matplotlib  # in the `cli` extra

    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")
    page = Image.new("L", (160, 160))
    ImageDraw.Draw(page).text((80, 80), character, 255, ImageFont.truetype(path, 80), anchor="mm")
    left, top, right, bottom = page.getbbox() or (0, 0, 1, 1)
    x, y, half = (left + right) / 2, (top + bottom) / 2, 0.7 * max(right - left, bottom - top)
    glyph = page.crop((x - half, y - half, x + half, y + half)).resize((_SIZE, _SIZE))
    return torch.from_numpy(np.array(glyph)) / 255


def font_glyphs(characters: str, count: int, seed: int) -> Glyphs:
    """Characters in many fonts, each bent differently to stand in for handwriting."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.stack(
        [torch.stack([draw_character(each, font) for font in _FONTS]) for each in characters]
    )
    labels = torch.arange(count) % len(characters)
    images = drawn[labels, torch.randint(len(_FONTS), (count,), generator=generator), None]

    affine = torch.eye(2, 3) + 0.12 * torch.randn(count, 2, 3, generator=generator).clamp(-2, 2)
    affine[:, :, 2] *= 0.3
    wobble = 0.07 * torch.randn(count, 2, 4, 4, generator=generator)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    grid += F.interpolate(wobble, _SIZE, mode="bicubic").permute(0, 2, 3, 1)
    images = F.grid_sample(images, grid, align_corners=False)[:, 0]
    return Glyphs((images * 255).round().byte(), labels)


def mnist_glyphs(folder: Path, part: Literal["train", "t10k"]) -> Glyphs:
    images = _read(folder / f"{part}-images-idx3-ubyte", read_image_file)
    labels = _read(folder / f"{part}-labels-idx1-ubyte", read_label_file)
    if len(images) != len(labels) or labels.unique().tolist() != list(range(10)):
        raise ValueError(
            f"The {part} files in {folder} do not give one label to each image, using all the "
            "digits 0 to 9. Download them again."
        )
    return Glyphs(images, labels)


def _read(file: Path, reader: Callable[[str], Tensor]) -> Tensor:
    if file.is_file():
        with reporting_damage(file):
            return reader(str(file))
    if not (packed := file.with_suffix(".gz")).is_file():
        raise FileNotFoundError(
            f"{file.parent} has no {file.name}. Give the folder that directly holds MNIST's four "
            "files; torchvision keeps them in MNIST/raw."
        )
    with TemporaryDirectory() as scratch, reporting_damage(packed):
        extract_archive(packed, scratch)
        return reader(str(Path(scratch, file.name)))
