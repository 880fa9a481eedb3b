"""Turn a picture into a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional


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

    def augmented(self, image: Image.Image) -> Tensor:
        """A random crop of 70% to 100% of the area, mirrored half of the time."""
        top, left, height, width = transforms.RandomResizedCrop.get_params(
            image, scale=[0.7, 1.0], ratio=[3 / 4, 4 / 3]
        )
        return transforms.RandomHorizontalFlip()(self._tensor(image, left, top, width, height))

    def _tensor(
        self, image: Image.Image, left: float, top: float, width: float, height: float
    ) -> Tensor:
        resample = Image.Resampling[self.interpolation.upper()]
        image = image.resize(
            (self.size, self.size), resample, (left, top, left + width, top + height)
        )
        return functional.normalize(functional.to_tensor(image), self.mean, self.std)
