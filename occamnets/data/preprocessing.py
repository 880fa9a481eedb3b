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
_PROBE_SIZE = (768, 512)
_TOLERANCE = 0.02  # of the range of a pixel


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a model's input. Call it on a `PIL.Image`.

    Examples:
        `Resize(256), CenterCrop(224), ToTensor(), Normalize(0.5, 0.25)` is:

        >>> print(Preprocessing(224, mean=[0.5] * 3, std=[0.25] * 3, crop_share=0.875))
        224 px (crop to 87.5%, bilinear, mean 0.5,0.5,0.5, std 0.25,0.25,0.25)

    Attributes:
        size: The side of the square result, in pixels.
        mean: The mean to subtract, for pixels from 0 to 1: one number, or one for each channel.
        std: The standard deviation to divide by, likewise.
        crop_share: The share of the square's side, around its centre, that is kept.
        interpolation: The name of a Pillow filter, such as `"bilinear"` or `"bicubic"`.
        fit: How the photo is made square: `"crop"`, `"pad"` or `"squash"`.
        flatten: Whether transparent pixels are laid on a plain background, or alpha is dropped.
        white_level: The value of a 16-bit pixel that counts as white.
    """

    size: int
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD
    crop_share: float = 0.875
    interpolation: str = "bilinear"
    # Version 0.1.0 saved none of the following, so each default is what it did.
    fit: Fit = "crop"
    flatten: bool = False
    white_level: int = 2**16 - 1

    def __post_init__(self) -> None:
        if self.fit not in get_args(Fit):
            raise ValueError(f"fit is {' or '.join(get_args(Fit))}, not {self.fit!r}")
        if not isinstance(self.size, int):
            raise ValueError(f"size is the side of a square in pixels, not {self.size!r}")
        if not (0.01 <= self.crop_share <= 1 and 0 < self.size <= MAX_PIXELS**0.5):
            raise ValueError(
                f"size is {self.size} and crop_share {self.crop_share}. The share is from 0.01 "
                f"to 1, and an image has 1 to {MAX_PIXELS:,} pixels"
            )
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(f"interpolation is such as bilinear, not {self.interpolation!r}")
        for name in ("mean", "std"):
            if (values := np.asarray(getattr(self, name), float).ravel()).size not in (1, 3):
                raise ValueError(f"{name} is one number or three, not {values.size}")
            object.__setattr__(self, name, tuple(np.resize(values, 3).tolist()))
        if 0 in self.std:
            raise ValueError("std cannot be 0. For images that are not normalised, it is 1")

    @classmethod
    def of(cls, given: Any) -> "Preprocessing":
        """Convert another description of a preprocessing.

        Args:
            given: A timm data config, a dict of this class's fields, or a torchvision transform or
                Hugging Face image processor that only resizes, crops and normalises. A dict needs
                `size`, `mean` and `std`. Without a `crop_share`, the whole image is resized.
        """
        if isinstance(given, cls):
            return given
        if callable(given):
            return _measured(given)
        keys = given.keys() if isinstance(given, Mapping) else set()
        if keys >= {"input_size", "mean", "std", "crop_pct", "interpolation"}:
            size, share = (shape := tuple(given["input_size"]))[1], min(given["crop_pct"], 1.0)
            if shape != (3, size, size):
                raise ValueError(f"Preprocessing makes square RGB images, and none of {shape}.")
            fit = TIMM_FITS.get(given.get("crop_mode"), "crop")
            return cls(size, given["mean"], given["std"], share, given["interpolation"], fit)
        if not {"size", "mean", "std"} <= keys <= cls.__annotations__.keys():
            raise ValueError(
                "preprocessing is an occamnets.Preprocessing, your validation transform, timm's "
                "data config, a Hugging Face image processor, or a dict with size, mean, std and "
                f"any of crop_share, fit and interpolation. It is {given!r:.200}."
            )
        whole: Any = {} if "crop_share" in keys else {"crop_share": 1.0, "fit": "squash"}
        return cls(**whole | dict(given))

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.size, self.size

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


def _measured(transform: Any) -> Preprocessing:
    """Measure a transform on test pictures, since each reads its settings differently."""
    is_processor = hasattr(transform, "resample")

    def process(image: Image.Image) -> Tensor:
        if is_processor:
            return transform(image, return_tensors="pt")["pixel_values"][0].double()
        if not isinstance(pixels := transform(image), Tensor):
            raise refusal
        return pixels.double()

    refusal = ValueError(
        f"This {type(transform).__name__} does more than resize, crop and normalise to a square "
        "RGB tensor. State an occamnets.Preprocessing, or prepare the images yourself in Python"
    )
    steps = getattr(transform, "transforms", [transform])
    filters = [each.interpolation for each in steps if hasattr(each, "interpolation")]
    filters = [Image.Resampling(transform.resample)] if is_processor else filters
    if not filters or any(type(each).__name__.startswith("Random") for each in steps):
        raise refusal
    black, white = (process(Image.new("RGB", _PROBE_SIZE, each)) for each in ("black", "white"))
    if black.shape != (3, size := black.shape[-1], size) or not (white > black).all():
        raise refusal
    std = 1 / (white - black).mean(dim=(1, 2))
    mean = -black.mean(dim=(1, 2)) * std
    # Red rises across the picture and green down it, so their slopes tell how much of each is kept.
    down = Image.linear_gradient("L")
    bands = (down.transpose(Image.Transpose.TRANSPOSE), down, Image.new("L", down.size))
    ramps = Image.merge("RGB", bands).resize(_PROBE_SIZE)
    seen = (process(ramps) - black) / (white - black)
    width, height = _rise(seen[0].mean(dim=0)), _rise(seen[1].mean(dim=1))
    fit: Fit = "squash" if abs(width - height) < _TOLERANCE else "crop"
    found = Preprocessing(
        size,
        [round(each, 6) + 0.0 for each in mean.tolist()],  # with no -0.0
        [round(each, 6) for each in std.tolist()],
        crop_share=size / max(size, round(size / max(height, 0.1))),
        interpolation=getattr(filters[0], "name", filters[0]).lower(),
        fit=fit,
    )
    if not torch.allclose(found.picture(found(ramps)).double(), seen, atol=_TOLERANCE + 1 / size):
        raise refusal
    return found


def _rise(ramp: Tensor) -> float:
    """Measure how far a ramp rises from edge to edge, as a share of the uncropped one's rise."""
    return float(np.polyfit(np.arange(len(ramp)), ramp.numpy(), 1)[0]) * len(ramp) * 255 / 256


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _flattened(image: Image.Image) -> Image.Image:
    """Lay a transparent image on white, as viewers do, or on black if all its ink is white."""
    on_white, on_black = (Image.new("RGBA", image.size, ground) for ground in ("white", "black"))
    on_white.alpha_composite(image)
    darkest, most_opaque = np.asarray(on_white).min(), np.asarray(image)[..., 3].max()
    is_white_ink = darkest >= _NEARLY_WHITE and most_opaque >= 128
    return Image.alpha_composite(on_black, image) if is_white_ink else on_white


def shift_and_mirror(images: Tensor, padding: int = 8, mirror: bool = True) -> Tensor:
    """Pad `(B, C, H, W)` by reflection, crop each back at random, and `mirror` half of them."""
    count, _, height, width = images.shape
    device, padding = images.device, min(padding, height - 1, width - 1)
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if mirror:
        columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    padded = F.pad(images, [padding] * 4, mode="reflect")
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
