"""Generate Biased MNISTv2: a digit among seven cues that usually give it away."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets.mnist import read_image_file, read_label_file
from torchvision.datasets.utils import extract_archive

from occamnets._common.files import reporting_damage

Bias = float | Mapping[str, float]  # for every factor, or for each one named

SPLIT_SIZES = {"train": 50_000, "val": 10_000, "test": 10_000}
MIN_SIZE = 16
UNBIASED = 0.1
VALUES = 10
# Each factor, and the one that it is tied to.
PARENTS = {
    "digit_color": "digit",
    "digit_scale": "digit",
    "digit_position": "digit_scale",
    "texture": "digit",
    "texture_color": "texture",
    "letter": "digit",
    "letter_color": "letter",
}
FACTORS = tuple(PARENTS)
_GO_WITH_THEIR_PARENT = ("texture_color", "letter_color")

_CELLS = 5
_COLOR_NAMES = "red lime #4060ff yellow magenta cyan darkorange #a040ff #ffaabe white"
_COLORS = np.array([ImageColor.getrgb(name) for name in _COLOR_NAMES.split()], np.float32)
_DIGIT_BRIGHTNESS, _TEXTURE_BRIGHTNESS = 1 / 2, 2 / 3
_DIGIT_CELLS = np.linspace(1, 4, VALUES)
# Down and across, as shares of the room that the digit has to move in.
_POSITIONS = [(down, across) for down in (0, 0.5, 1) for across in (0, 0.5, 1)] + [(0.25, 0.75)]
_TEXTURES = " +x/\\=o^*|"
_TILES = np.linspace(6, 17, VALUES).round().astype(int)
_LETTERS = "acefhkmnrw"
_LETTER_COPIES = 3
# What is drawn for a factor that is switched off: white, three cells wide, central, no texture.
_NEUTRAL = {
    "digit_color": 9,
    "digit_scale": 6,
    "digit_position": 4,
    "texture": 0,
    "texture_color": 9,
    "letter_color": 9,
}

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


@dataclass(frozen=True)
class BiasedDigits(Dataset[tuple[Tensor, Tensor]]):
    """A data set of biased digits. It gives `(image, label)`, with pixels from 0 to 1."""

    images: Tensor
    """The `(N, 3, size, size)` uint8 images."""
    labels: Tensor
    factors: dict[str, Tensor]
    """Each factor's value, 0 to 9, in each image. The value tied to a digit is its number."""
    masks: Tensor
    """`(N, size, size)` masks of the digits' strokes."""

    @property
    def majority(self) -> dict[str, Tensor]:
        """For each factor, which images have the value that is tied to their digit."""
        return {name: values == self.labels for name, values in self.factors.items()}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index] / 255, self.labels[index]


class Glyphs(NamedTuple):
    """Grey pictures of characters, such as MNIST's digits."""

    images: Tensor  # (N, H, W) uint8
    labels: Tensor  # (N,)

    def take(self, start: int, stop: int | None) -> "Glyphs":
        return Glyphs(self.images[start:stop], self.labels[start:stop])


def biased_mnist(
    mnist: str | os.PathLike[str] | None,
    split: Literal["train", "val", "test"] = "train",
    *,
    p_bias: Bias | None = None,
    size: int = 160,
    without: Collection[str] = (),
    count: int | None = None,
    seed: int = 0,
) -> BiasedDigits:
    """Generate one split of Biased MNISTv2: digits among seven factors that correlate with them.

    Examples:
        >>> digits = biased_mnist(None, count=20, size=40, p_bias=1, without=["letter"])
        >>> digits.images.shape, bool(digits.majority["texture"].all())
        (torch.Size([20, 3, 40, 40]), True)

    Args:
        mnist: The folder of MNIST's four files. With `None`, the digits are drawn from fonts.
        split: Which split to generate. No handwritten digit is in two splits.
        p_bias: The probability that a factor has its usual value. By default 0.95 for training, and
            otherwise 0.1, which is no bias. A mapping biases only the factors that it names.
        size: The side of an image in pixels.
        without: Factors to leave out. Leaving out `texture` or `letter` removes its colour too.
        count: The number of images. By default 50,000 for training, and otherwise 10,000.
        seed: The random seed.
    """
    if split not in SPLIT_SIZES:
        raise ValueError(f"There is no split {split!r}. Choose from: {', '.join(SPLIT_SIZES)}.")
    count = SPLIT_SIZES[split] if count is None else count
    if count < 1 or size < MIN_SIZE:
        raise ValueError(f"count must be at least 1 and size {MIN_SIZE}, not {count} and {size}.")
    if p_bias is None:
        p_bias = 0.95 if split == "train" else UNBIASED
    seed = len(SPLIT_SIZES) * seed + list(SPLIT_SIZES).index(split)
    if mnist is None:
        digits = font_glyphs("0123456789", count, seed)
    else:
        digits = mnist_glyphs(Path(mnist), "t10k" if split == "test" else "train")
        boundary = SPLIT_SIZES["train"]
        digits = digits.take(boundary, None) if split == "val" else digits.take(0, boundary)
        if count > len(digits.labels):
            raise ValueError(
                f"{Path(mnist)} has {len(digits.labels):,} digits for the {split} split, not "
                f"{count:,}. Ask for fewer, or draw the digits from fonts."
            )
    return biased_digits(digits.take(0, count), p_bias, size, seed, without)


def biased_digits(
    digits: Glyphs, p_bias: Bias, size: int, seed: int, without: Collection[str] = ()
) -> BiasedDigits:
    """Draw a biased image around each of the `digits`."""
    rng = np.random.default_rng(seed)
    factors = draw_factors(digits.labels.numpy(), p_bias, rng, without)
    cell = size / _CELLS
    tiles = (F.pad(draw_character(character), (8, 8, 8, 8)) for character in _TEXTURES)
    sheets = (tile.repeat(1, count, count) for tile, count in zip(tiles, _TILES, strict=True))
    textures = np.concatenate([_resize(sheet, size) for sheet in sheets])
    grounds = (_COLORS * _TEXTURE_BRIGHTNESS)[:, :, None, None] * textures[:, None, None]
    letters = _resize(font_glyphs(_LETTERS, 200 * VALUES, seed).images / 255, int(cell * 7 / 8))
    letters = letters.reshape(-1, VALUES, *letters.shape[1:])

    images = np.empty((len(digits.labels), 3, size, size), np.uint8)
    masks = np.zeros((len(digits.labels), size, size), bool)
    for i, glyph in enumerate(digits.images):
        value = _NEUTRAL | {name: values[i] for name, values in factors.items()}
        image = grounds[value["texture"], value["texture_color"]].copy()

        span = _DIGIT_CELLS[value["digit_scale"]]
        covered = math.ceil(span - 1e-9)
        row, column = (round(s * (_CELLS - covered)) for s in _POSITIONS[value["digit_position"]])
        ink = _resize(glyph[None] / 255, int(span * cell))[0]
        color = _COLORS[value["digit_color"]] * _DIGIT_BRIGHTNESS
        _paint(image, ink, row * cell, column * cell, color)
        _under(ink, masks[i], row * cell, column * cell)[:] = ink >= ink.max() / 2

        clear = np.full((_CELLS, _CELLS), "letter" in factors)
        clear[row : row + covered, column : column + covered] = False
        for row, column in rng.permutation(np.argwhere(clear))[:_LETTER_COPIES]:
            ink = letters[rng.integers(len(letters)), value["letter"]]
            _paint(image, ink, row * cell, column * cell, _COLORS[value["letter_color"]])
        images[i] = image
    values = {name: torch.from_numpy(each) for name, each in factors.items()}
    return BiasedDigits(torch.from_numpy(images), digits.labels, values, torch.from_numpy(masks))


def draw_factors(
    digits: np.ndarray, p_bias: Bias, rng: np.random.Generator, without: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Each factor takes its parent's value with probability `p_bias`, else one of the others."""
    chances = p_bias if isinstance(p_bias, Mapping) else dict.fromkeys(FACTORS, p_bias)
    for name in (*chances, *without):
        if name not in FACTORS:
            raise ValueError(f"There is no factor {name!r}. List some of: {', '.join(FACTORS)}.")
    for chance in chances.values():
        if not 0 <= chance <= 1:
            raise ValueError(f"p_bias is a probability, from 0 to 1, not {chance}.")
    values = {"digit": digits}
    for name, parent in PARENTS.items():
        # Drawn even for an absent factor, so that switching one off changes no other's draws.
        shift = rng.integers(1, VALUES, len(digits))
        shift *= rng.random(len(digits)) >= chances.get(name, UNBIASED)
        values[name] = (values[parent] + shift * (name not in without)) % VALUES
    absent = {*without, *(name for name in _GO_WITH_THEIR_PARENT if PARENTS[name] in without)}
    return {name: values[name] for name in FACTORS if name not in absent}


def _resize(inks: Tensor, size: int) -> np.ndarray:
    return F.interpolate(inks[:, None], size, mode="bilinear", antialias=True)[:, 0].numpy()


def _under(ink: np.ndarray, page: np.ndarray, top: float, left: float) -> np.ndarray:
    return page[..., int(top) : int(top) + len(ink), int(left) : int(left) + len(ink)]


def _paint(page: np.ndarray, ink: np.ndarray, top: float, left: float, color: np.ndarray) -> None:
    patch = _under(ink, page, top, left)
    patch += ink * (color[:, None, None] - patch)


def draw_character(character: str, font: str = _FONTS[1]) -> Tensor:
    """Draw a character as `(28, 28)` values from 0 to 1, in a centred 20 px box as in MNIST."""
    import matplotlib  # in the `cli` extra

    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")
    page = Image.new("L", (160, 160))
    ImageDraw.Draw(page).text((80, 80), character, 255, ImageFont.truetype(path, 80), anchor="mm")
    left, top, right, bottom = page.getbbox() or (0, 0, 1, 1)
    x, y, half = (left + right) / 2, (top + bottom) / 2, 0.7 * max(right - left, bottom - top)
    glyph = page.crop((x - half, y - half, x + half, y + half)).resize((_SIZE, _SIZE))
    return torch.from_numpy(np.array(glyph)) / 255


def font_glyphs(characters: str, count: int, seed: int) -> Glyphs:
    """Draw characters in many fonts, each bent differently to stand in for handwriting."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.stack([torch.stack([draw_character(c, f) for f in _FONTS]) for c in characters])
    labels = torch.arange(count) % len(characters)
    images = drawn[labels, torch.randint(len(_FONTS), (count,), generator=generator), None]

    affine = torch.eye(2, 3) + 0.12 * torch.randn(count, 2, 3, generator=generator).clamp(-2, 2)
    affine[:, :, 2] *= 0.3
    wobble = 0.07 * torch.randn(count, 2, 4, 4, generator=generator)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    grid += F.interpolate(wobble, _SIZE, mode="bicubic").permute(0, 2, 3, 1)
    images = F.grid_sample(images, grid, align_corners=False)[:, 0]
    return Glyphs((images * 255).round().byte(), labels)


def mnist_glyphs(folder: Path, part: str) -> Glyphs:
    """Read MNIST's "train" or "t10k" files, packed or not."""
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
