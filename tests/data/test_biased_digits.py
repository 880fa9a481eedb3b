import gzip

import numpy as np
import pytest
import torch

from occamnets.data.biased_digits import _COLORS, _PARENTS, biased_digits, draw_factors
from occamnets.data.glyphs import Glyphs, font_glyphs, mnist_glyphs
from tests.helpers import SHARED, needs


@pytest.mark.parametrize("p_bias", [0.1, 0.75])
def test_each_factor_follows_its_parent_with_p_bias(p_bias):
    factors = draw_factors(torch.arange(20_000) % 10, p_bias, np.random.default_rng(0))
    for name, parent in _PARENTS.items():
        shares = np.bincount((factors[name] - factors[parent]) % 10) / 20_000
        assert shares == pytest.approx([p_bias] + [(1 - p_bias) / 9] * 9, abs=0.01)


def test_a_digit_has_its_colour_at_half_brightness_and_its_scale():
    squares = Glyphs(torch.full((10, 28, 28), 255, dtype=torch.uint8), torch.arange(10))
    drawn = biased_digits(squares, p_bias=1, size=160, seed=0)
    for digit, side in ((0, 32), (3, 64), (9, 128)):
        color = torch.from_numpy(_COLORS[digit] / 2)[:, None, None]
        painted = ((drawn[digit] - color).abs() < 1.5).all(0)
        assert painted.sum() == pytest.approx(side**2, rel=0.03)  # so no letter lies on it


def test_the_seed_decides_the_images():
    def draw(seed):
        return biased_digits(font_glyphs("0123456789", 20, seed), p_bias=0.5, size=64, seed=seed)

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))


@pytest.mark.parametrize(("suffix", "encode"), [("", bytes), (".gz", gzip.compress)])
def test_mnist_files(suffix, encode, tmp_path):
    pixels = np.array([0x803, 10, 2, 2], ">u4").tobytes() + bytes(range(40))
    labels = np.array([0x801, 10], ">u4").tobytes() + bytes(range(10))
    with pytest.raises(FileNotFoundError, match="has no train-images-idx3-ubyte"):
        mnist_glyphs(tmp_path, "train")
    (tmp_path / f"train-labels-idx1-ubyte{suffix}").write_bytes(encode(labels))
    (tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(encode(pixels))
    glyphs = mnist_glyphs(tmp_path, "train")
    assert (glyphs.images[9].tolist(), glyphs.labels[9]) == ([[36, 37], [38, 39]], 9)
    (tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(encode(pixels)[:-9])
    with pytest.raises(ValueError, match="is not an MNIST file"):
        mnist_glyphs(tmp_path, "train")


@needs("data/MNIST")
def test_real_mnist():
    glyphs = mnist_glyphs(SHARED / "data/MNIST/raw", "t10k")
    assert (glyphs.images.shape, glyphs.labels[:4].tolist()) == ((10_000, 28, 28), [7, 2, 1, 0])
