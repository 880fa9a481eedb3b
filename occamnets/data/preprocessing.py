"""Turn a picture into a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional

from occamnets.data.augment import shift_and_mirror

Augmentation = Literal["none", "crop", "wide_crop", "imagenet_crop", "shift"]

# The least share of the area that a crop keeps, and the least ratio of its width to its height.
_CROPS = {"crop": (0.7, 3 / 4), "wide_crop": (0.7, 1.0), "imagenet_crop": (0.08, 3 / 4)}


@dataclass(frozen=True)
class Preprocessing:
    """Crop the central square, `crop_share` of the shorter side; resize to `size`; normalise."""

    size: int
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD
    crop_share: float = 0.875
    interpolation: str = "bilinear"

    def __call__(self, image: Image.Image) -> Tensor:
        """`(3, size, size)` from an RGB image."""
        side = self.crop_share * min(image.size)
        return self._tensor(image, (image.width - side) / 2, (image.height - side) / 2, side, side)

    def augmented(self, image: Image.Image, kind: Augmentation = "crop") -> Tensor:
        """By default a random crop of 70% to 100% of the area, mirrored half of the time."""
        if kind == "none":
            return self(image)
        if kind == "shift":
            return shift_and_mirror(self(image)[None])[0]
        area, ratio = _CROPS[kind]
        top, left, height, width = transforms.RandomResizedCrop.get_params(
            image, scale=[area, 1.0], ratio=[ratio, 4 / 3]
        )
        return transforms.RandomHorizontalFlip()(self._tensor(image, left, top, width, height))

    def picture(self, image: Tensor) -> Tensor:
        """What the model saw, from 0 to 1 again."""
        mean, std = (image.new_tensor(each)[:, None, None] for each in (self.mean, self.std))
        return (image * std + mean).clamp(0, 1)

    def _tensor(
        self, image: Image.Image, left: float, top: float, width: float, height: float
    ) -> Tensor:
        resample = Image.Resampling[self.interpolation.upper()]
        image = image.resize(
            (self.size, self.size), resample, (left, top, left + width, top + height)
        )
        return functional.normalize(functional.to_tensor(image), self.mean, self.std)
