"""Turn a picture into a model's input."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional

from occamnets._common.display import with_progress
from occamnets.data.images import MAX_PIXELS, open_image

Augmentation = Literal["none", "crop", "wide_crop", "imagenet_crop", "shift"]
Fit = Literal["crop", "pad", "squash"]
_Box = tuple[float, float, float, float] | None  # left, top, right and bottom, or the whole image

TIMM_FITS: dict[str, Fit] = {"center": "crop", "border": "pad", "squash": "squash"}
# The least share of the area that a crop keeps, and the least ratio of its width to its height.
_CROPS = {"crop": (0.7, 3 / 4), "wide_crop": (0.7, 1.0), "imagenet_crop": (0.08, 3 / 4)}
_SURVEYED = 32  # images, to see how oblong and how deep they are
_NEARLY_WHITE = 224


@dataclass(frozen=True)
class Preprocessing:
    """Make a picture RGB and square, keep `crop_share` of its side, resize it, and normalise."""

    size: int
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD
    crop_share: float = 0.875
    interpolation: str = "bilinear"
    # Version 0.1.0 saved none of the following, so each default is what it did.
    fit: Fit = "crop"
    """How an oblong picture becomes square: its ends are cut, its sides filled, or it is scaled."""
    flatten: bool = False
    """Whether transparent pixels show a plain ground, and not whatever colour they hold."""
    white_level: int = 2**16 - 1
    """The value of a 16-bit pixel that counts as white."""

    def __post_init__(self) -> None:
        if self.fit not in get_args(Fit):
            raise ValueError(f"fit is {' or '.join(get_args(Fit))}, not {self.fit!r}")
        if not (0.01 <= self.crop_share <= 1 and 0 < self.size <= MAX_PIXELS**0.5):
            raise ValueError(
                f"size is {self.size} and crop_share {self.crop_share}. The share is from 0.01 "
                f"to 1, and an image has 1 to {MAX_PIXELS:,} pixels"
            )
        if 0 in self.std:
            raise ValueError("std cannot be 0. For images that are not normalised, it is 1")

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> "Preprocessing":
        """Convert what `timm.data.resolve_data_config` returns."""
        size, crop_share = config["input_size"][1], min(config["crop_pct"], 1.0)
        fit = TIMM_FITS.get(config["crop_mode"], "crop")
        return cls(size, config["mean"], config["std"], crop_share, config["interpolation"], fit)

    def __str__(self) -> str:
        mean, std = (",".join(f"{x:.4g}" for x in each) for each in (self.mean, self.std))
        return (
            f"{self.size} px ({self.fit} to {self.crop_share:.1%}, {self.interpolation}, "
            f"mean {mean}, std {std})"
        )

    def __call__(self, image: Image.Image) -> Tensor:
        """Turn an image in any mode into a `(3, size, size)` tensor."""
        image = self.prepared(image, int(self.size / self.crop_share))
        if self.fit != "crop":
            margin = round((image.width - self.size) / 2)
            return self._tensor(image, (margin, margin, margin + self.size, margin + self.size))
        side = self.crop_share * min(image.size)
        left, top = (image.width - side) / 2, (image.height - side) / 2
        image = self._resized(image, (self.size, self.size), (left, top, left + side, top + side))
        return self._tensor(image)

    def augmented(self, image: Image.Image, kind: Augmentation = "crop") -> Tensor:
        """Make a training input: by default a crop of 70% to 100% of the area, mirrored or not."""
        if kind == "none":
            return self(image)
        if kind == "shift":
            return shift_and_mirror(self(image)[None])[0]
        image, (area, ratio) = self.prepared(image), _CROPS[kind]
        top, left, height, width = transforms.RandomResizedCrop.get_params(
            image, scale=[area, 1.0], ratio=[ratio, 4 / 3]
        )
        box = (left, top, left + width, top + height)
        return transforms.RandomHorizontalFlip()(self._tensor(image, box))

    def prepared(self, image: Image.Image, side: int | None = None) -> Image.Image:
        """Convert to RGB and, unless `fit` is crop, pad or squash to `side` pixels square."""
        image = self._rgb(image)
        if self.fit == "crop":
            return image
        side = side or 2 * self.size
        if self.fit == "squash":
            return self._resized(image, (side, side))
        width, height = (max(1, round(side * each / max(image.size))) for each in image.size)
        square = Image.new("RGB", (side, side), tuple(round(255 * each) for each in self.mean))
        corner = ((side - width) // 2, (side - height) // 2)
        square.paste(self._resized(image, (width, height)), corner)
        return square

    def suited_to(self, paths: Sequence[Path], fit: Fit | None = None) -> "Preprocessing":
        """Adapt to a new run's images. With no `fit` given, warn if cropping would lose much."""
        lost, deep = [], False
        for image in map(open_image, paths[:: max(1, len(paths) // _SURVEYED)]):
            lost.append(1 - min(image.size) / max(image.size))
            deep |= _is_16_bit(image)
        if fit is None and self.fit == "crop" and (cut := np.quantile(lost, 0.75)) > 0.5:
            warnings.warn(
                f"These images are oblong, and the central square leaves out {cut:.0%} or more of "
                "many. --fit pad or --fit squash shows the model all; --fit crop keeps this.",
                stacklevel=2,
            )
        suited = replace(self, fit=fit or self.fit, flatten=True)
        if fit in ("pad", "squash"):
            suited = replace(suited, crop_share=1.0)
        if not deep:
            return suited
        # White is the top of the fewest bits that hold every pixel, so all images share a scale.
        images = map(open_image, with_progress(paths, "Finding the images' bit depth"))
        brightest = max(int(np.asarray(image).max()) for image in images if _is_16_bit(image))
        return replace(suited, white_level=2 ** max(8, brightest.bit_length()) - 1)

    def picture(self, image: Tensor) -> Tensor:
        """Undo the normalisation, which gives what the model saw with values from 0 to 1."""
        mean, std = (image.new_tensor(each)[:, None, None] for each in (self.mean, self.std))
        return (image * std + mean).clamp(0, 1)

    def _resized(self, image: Image.Image, size: tuple[int, int], box: _Box = None) -> Image.Image:
        """Resize the width first, as an exported file does. Pillow's order, and rounding, vary."""
        left, top, right, bottom = box or (0, 0, *image.size)
        resample = Image.Resampling[self.interpolation.upper()]
        image = image.resize((size[0], image.height), resample, (left, 0, right, image.height))
        return image.resize(size, resample, (0, top, size[0], bottom))

    def _tensor(self, image: Image.Image, box: _Box = None) -> Tensor:
        """Crop, resize and normalise."""
        image = image.resize((self.size,) * 2, Image.Resampling[self.interpolation.upper()], box)
        return functional.normalize(functional.to_tensor(image), self.mean, self.std)

    def _rgb(self, image: Image.Image) -> Image.Image:
        if _is_16_bit(image):  # which `convert` would clip to white
            pixels, white = np.asarray(image), self.white_level
            if (brightest := int(pixels.max())) > white or 0 < brightest <= white / 16:
                warnings.warn(
                    f"A 16-bit image {'is clipped' if brightest > white else 'looks nearly black'}"
                    f": this model takes {white:,} as white. Scale the images to that, or train "
                    "on such images.",
                    stacklevel=2,
                )
            image = Image.fromarray(pixels / (white / 255) + 0.5)
        elif image.has_transparency_data:
            image = _flattened(image.convert("RGBA")) if self.flatten else image.convert("RGBA")
        return image if image.mode == "RGB" else image.convert("RGB")


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _flattened(image: Image.Image) -> Image.Image:
    """Lay a transparent image on white, as viewers do, or on black if all its ink is white."""
    on_white, on_black = (Image.new("RGBA", image.size, ground) for ground in ("white", "black"))
    on_white.alpha_composite(image)
    darkest, most_opaque = np.asarray(on_white).min(), np.asarray(image)[..., 3].max()
    is_white_ink = darkest >= _NEARLY_WHITE and most_opaque >= 128
    return Image.alpha_composite(on_black, image) if is_white_ink else on_white


def shift_and_mirror(images: Tensor, padding: int = 8) -> Tensor:
    """Pad `(B, C, H, W)` by reflection, crop each back at random, and mirror half of them."""
    count, _, height, width = images.shape
    device, padding = images.device, min(padding, height - 1, width - 1)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    padded = F.pad(images, [padding] * 4, mode="reflect")
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
