"""The paper's augmentation for small images, on whole batches and on any device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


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
