import gzip

import numpy as np
import pytest
import torch

from occamnets.data import biased_mnist
from occamnets.data.biased_digits import (
    _COLORS,
    FACTORS,
    PARENTS,
    Glyphs,
    biased_digits,
    draw_factors,
    mnist_glyphs,
)
from tests.helpers import SHARED, needs

DIGITS = np.arange(20_000) % 10
SQUARES = Glyphs(torch.full((10, 28, 28), 255, dtype=torch.uint8), torch.arange(10))


def factors(p_bias, without=()):
    return draw_factors(DIGITS, p_bias, np.random.default_rng(0), without)


@pytest.mark.parametrize("p_bias", [0.1, 0.75])
def test_each_factor_follows_its_parent_with_p_bias(p_bias):
    values = factors(p_bias) | {"digit": DIGITS}
    for name, parent in PARENTS.items():
        shares = np.bincount((values[name] - values[parent]) % 10) / 20_000
        assert shares == pytest.approx([p_bias] + [(1 - p_bias) / 9] * 9, abs=0.01)


def test_a_mapping_biases_only_the_factors_it_names():
    matches = {name: (v == DIGITS).mean() for name, v in factors({"texture": 0.9}).items()}
    assert matches == pytest.approx(dict.fromkeys(FACTORS, 0.1) | {"texture": 0.9}, abs=0.01)


def test_switching_a_factor_off_leaves_the_others_and_ties_its_child_to_the_digit():
    full, fewer = factors(0.75), factors(0.75, without=["texture", "digit_scale"])
    assert list(fewer) == ["digit_color", "digit_position", "letter", "letter_color"]
    assert (fewer["letter_color"] == full["letter_color"]).all()
    assert (fewer["digit_position"] == DIGITS).mean() == pytest.approx(0.75, abs=0.01)


def test_a_digit_has_its_colour_at_half_brightness_its_scale_and_its_mask():
    drawn = biased_digits(SQUARES, p_bias=1, size=160, seed=0)
    for digit, side in ((0, 32), (3, 64), (9, 128)):
        color = torch.from_numpy(_COLORS[digit] / 2)[:, None, None]
        painted = ((drawn.images[digit] - color).abs() < 1.5).all(0)
        assert painted.sum() == pytest.approx(side**2, rel=0.03)  # so no letter lies on it
        assert drawn.masks[digit].sum() == side**2
        assert painted[drawn.masks[digit]].all()


@pytest.mark.parametrize("factor", FACTORS)
def test_each_factor_alone_changes_the_picture_and_none_does_when_all_are_off(factor):
    def pictures(without):
        return biased_digits(SQUARES, p_bias=1, size=33, seed=0, without=without).images

    assert len(pictures(FACTORS).unique(dim=0)) == 1
    assert not pictures([factor]).equal(pictures([]))


def test_the_seed_and_the_split_decide_the_images():
    def draw(split="train", seed=0):
        return biased_mnist(None, split, p_bias=0.5, size=16, count=20, seed=seed).images

    assert torch.equal(draw(), draw())
    assert len(torch.stack([draw(), draw(seed=1), draw("val"), draw("test")]).unique(dim=0)) == 4


def test_only_training_images_are_biased_by_default():
    def share(split):
        majority = biased_mnist(None, split, size=16, count=300).majority
        return float(majority["digit_color"].double().mean())

    assert [share("train"), share("test")] == pytest.approx([0.95, 0.1], abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "dev"}, "train, val, test"),
        ({"p_bias": 95}, "from 0 to 1"),
        ({"without": ["colour"]}, "no factor 'colour'"),
        ({"without": "texture"}, "List some of"),
        ({"size": 8}, "size 16"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        biased_mnist(None, count=2, **arguments)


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
    with pytest.raises(ValueError, match=f"idx3-ubyte{suffix} is damaged"):
        mnist_glyphs(tmp_path, "train")


@needs("data/MNIST")
def test_real_mnist():
    glyphs = mnist_glyphs(SHARED / "data/MNIST/raw", "t10k")
    assert (glyphs.images.shape, glyphs.labels[:4].tolist()) == ((10_000, 28, 28), [7, 2, 1, 0])


@needs("data/MNIST")
def test_validation_digits_follow_the_training_ones_in_mnist():
    folder = SHARED / "data/MNIST/raw"
    drawn = biased_mnist(folder, "val", count=50, size=16)
    assert torch.equal(drawn.labels, mnist_glyphs(folder, "train").labels[50_000:50_050])
    with pytest.raises(ValueError, match="10,000 digits for the val split"):
        biased_mnist(folder, "val", count=10_001)
