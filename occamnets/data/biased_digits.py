"""Images in the style of Biased MNISTv2: a digit among seven cues that usually give it away."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets.data.glyphs import Glyphs, draw_character, font_glyphs

UNBIASED = 0.1

_CELLS = 5
_VALUES = 10
# Each factor, and the one that it is tied to.
_PARENTS = {
    "digit_color": "digit",
    "digit_scale": "digit",
    "digit_position": "digit_scale",
    "texture": "digit",
    "texture_color": "texture",
    "letter": "digit",
    "letter_color": "letter",
}
_COLORS = np.array(
    [
        (255, 0, 0),
        (0, 255, 0),
        (64, 96, 255),
        (255, 255, 0),
        (255, 0, 255),
        (0, 255, 255),
        (255, 140, 0),
        (160, 64, 255),
        (255, 170, 190),
        (255, 255, 255),
    ],
    dtype=np.float32,
)
_DIGIT_BRIGHTNESS, _TEXTURE_BRIGHTNESS = 1 / 2, 2 / 3
_DIGIT_CELLS = np.linspace(1, 4, _VALUES)
# Down and across, as shares of the room that the digit has to move in.
_POSITIONS = [(down, across) for down in (0, 0.5, 1) for across in (0, 0.5, 1)] + [(0.25, 0.75)]
_TEXTURES = " +x/\\=o^*|"
_TILES = np.linspace(6, 17, _VALUES).round().astype(int)
_LETTERS = "acefhkmnrw"
_LETTER_COPIES = 3


def draw_factors(digits: Tensor, p_bias: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each factor takes its parent's value with probability `p_bias`, else one of the others."""
    factors = {"digit": digits.numpy()}
    for name, parent in _PARENTS.items():
        shift = rng.integers(1, _VALUES, len(digits)) * (rng.random(len(digits)) >= p_bias)
        factors[name] = (factors[parent] + shift) % _VALUES
    return factors


def biased_digits(digits: Glyphs, *, p_bias: float, size: int, seed: int) -> Tensor:
    """One `(3, size, size)` uint8 image for each digit."""
    rng = np.random.default_rng(seed)
    factors = draw_factors(digits.labels, p_bias, rng)
    cell = size / _CELLS
    textures = [
        _texture(glyph, tiles, size) for glyph, tiles in zip(_TEXTURES, _TILES, strict=True)
    ]
    letters = _resize(font_glyphs(_LETTERS, 200 * _VALUES, seed).images / 255, int(cell * 7 / 8))
    letters = letters.reshape(-1, _VALUES, *letters.shape[1:])

    images = np.empty((len(digits.labels), 3, size, size), np.uint8)
    for i, glyph in enumerate(digits.images):
        value = {name: values[i] for name, values in factors.items()}
        color = _COLORS[value["texture_color"]] * _TEXTURE_BRIGHTNESS
        image = color[:, None, None] * textures[value["texture"]]

        span = _DIGIT_CELLS[value["digit_scale"]]
        covered = math.ceil(span - 1e-9)
        row, column = (round(s * (_CELLS - covered)) for s in _POSITIONS[value["digit_position"]])
        mask = _resize(glyph[None] / 255, int(span * cell))[0]
        color = _COLORS[value["digit_color"]] * _DIGIT_BRIGHTNESS
        _paint(image, mask, color, int(row * cell), int(column * cell))

        clear = np.ones((_CELLS, _CELLS), bool)
        clear[row : row + covered, column : column + covered] = False
        for row, column in rng.permutation(np.argwhere(clear))[:_LETTER_COPIES]:
            mask = letters[rng.integers(len(letters)), value["letter"]]
            _paint(image, mask, _COLORS[value["letter_color"]], int(row * cell), int(column * cell))
        images[i] = image
    return torch.from_numpy(images)


def _texture(character: str, tiles: int, size: int) -> np.ndarray:
    tile = F.pad(draw_character(character), (8, 8, 8, 8))
    return _resize(tile.repeat(tiles, tiles)[None], size)[0]


def _resize(masks: Tensor, size: int) -> np.ndarray:
    return F.interpolate(masks[:, None], size, mode="bilinear", antialias=True)[:, 0].numpy()


def _paint(image: np.ndarray, mask: np.ndarray, color: np.ndarray, top: int, left: int) -> None:
    patch = image[:, top : top + len(mask), left : left + len(mask)]
    patch += mask * (color[:, None, None] - patch)
