"""Turn uint8 images into a model's input, on the model's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pixels(NamedTuple):
    """A central crop, a resize and a normalisation."""

    scale: Tensor  # (C, 1, 1), like `shift`
    shift: Tensor
    size: tuple[int, ...] | None
    crop_share: float
    interpolation: str

    @classmethod
    def of(
        cls,
        mean: Sequence[float],
        std: Sequence[float],
        size: int | Sequence[int] | None,
        crop_share: float,
        interpolation: str,
    ) -> Pixels:
        """From `Router.accept_uint8`'s arguments."""
        means, stds = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (mean, std))
        both = torch.cat([means.flatten(), stds.flatten()])
        if means.shape != stds.shape or not ((both >= 0) & (both <= 1)).all() or not stds.all():
            raise ValueError(
                "mean and std have a number for each channel, for pixels from 0 to 1 as in "
                f"torchvision's Normalize, and std is not 0. These are {mean} and {std}."
            )
        sides = (size, size) if isinstance(size, int) else size
        if sides is not None and (len(sides) != 2 or min(sides) < 1):
            raise ValueError(f"size is a side in pixels, or (height, width), not {size!r}.")
        if not 0 < crop_share <= 1 or (sides is None and crop_share < 1):
            raise ValueError(
                f"crop_share is above 0 and at most 1, and needs a size. It is {crop_share}."
            )
        if interpolation not in ("bilinear", "bicubic"):
            raise ValueError(f"interpolation is 'bilinear' or 'bicubic', not {interpolation!r}.")
        scale, shift = (x.float().view(-1, 1, 1) for x in (1 / (255 * stds), -means / stds))
        return cls(scale, shift, None if sides is None else tuple(sides), crop_share, interpolation)

    def to(self, device: torch.device) -> Pixels:
        return self._replace(scale=self.scale.to(device), shift=self.shift.to(device))

    def __call__(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        if len(self.scale) not in (1, images.shape[1]):
            raise ValueError(
                f"Expected uint8 images of shape (B, {len(self.scale)}, H, W), not "
                f"{tuple(images.shape)}. For (B, H, W, C), pass images.permute(0, 3, 1, 2)."
            )
        if self.size is not None:
            images = self._resized(images, self.size)
        prepared = torch.empty_like(images, dtype=dtype)
        return torch.addcmul(self.shift, images, self.scale, out=prepared)

    def _resized(self, images: Tensor, size: tuple[int, ...]) -> Tensor:
        zoom = self.crop_share * min(images.shape[2] / size[0], images.shape[3] / size[1])
        for axis, side in enumerate(size, start=2):
            kept = max(1, round(side * zoom))
            images = images.narrow(axis, round((images.shape[axis] - kept) / 2), kept)
        if images.shape[2:] == size:
            return images
        resized = F.interpolate(images.float(), size, mode=self.interpolation, antialias=True)
        return resized.clamp_(0, 255)
