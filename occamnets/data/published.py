"""Take the preprocessing that timm or Hugging Face describes, as a `Preprocessing`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from occamnets.data.preprocessing import TIMM_FITS, Fit, Preprocessing

_PROBE_SIZE = (768, 512)
_TOLERANCE = 0.02  # of the range of a pixel


def from_timm(config: Mapping[str, Any]) -> Preprocessing:
    """From what `timm.data.resolve_data_config` returns."""
    return Preprocessing(
        config["input_size"][1],
        config["mean"],
        config["std"],
        min(config["crop_pct"], 1.0),
        config["interpolation"],
        TIMM_FITS.get(config["crop_mode"], "crop"),
    )


def from_processor(processor: Any) -> Preprocessing:
    """Measured on test pictures, since each of Hugging Face's reads its settings in its own way."""

    def process(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0].double()

    refusal = ValueError(
        f"its {type(processor).__name__} does more than resize, crop and normalise a square RGB "
        "image. Prepare the images with it in Python, and call occamnets.speed_up or wrap there"
    )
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
        interpolation=Image.Resampling(processor.resample).name.lower(),
        fit=fit,
    )
    if not torch.allclose(found.picture(found(ramps)).double(), seen, atol=_TOLERANCE + 1 / size):
        raise refusal
    return found


def _rise(ramp: Tensor) -> float:
    """From one edge to the other, as a share of the whole picture's."""
    return float(np.polyfit(np.arange(len(ramp)), ramp.numpy(), 1)[0]) * len(ramp) * 255 / 256
