"""Read group numbers and group sizes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def read_groups(groups: Tensor | Sequence[int], target: Tensor, known: Tensor | None) -> Tensor:
    """`(B,)` on the target's device. `known`, if given, says which numbers are groups."""
    groups = torch.as_tensor(groups)
    if groups.shape != target.shape[:1] or (len(groups) and groups.is_floating_point()):
        raise ValueError(
            f"groups must be {len(target)} integers, one for each sample, not {groups.dtype} of "
            f"shape {tuple(groups.shape)}."
        )
    groups = groups.to(target.device, torch.long, non_blocking=target.is_cuda)
    unknown = groups < 0
    if known is not None:
        unknown |= (groups >= len(known)) | ~known[groups.clamp(0, len(known) - 1)]
    remedy = "Number the groups from 0, and build the method with every one of them."
    if groups.device.type not in ("cpu", "mps"):  # MPS cannot assert in torch 2.11
        torch._assert_async(~unknown.any(), f"A group is unknown. {remedy}")
    elif unknown.any():
        raise ValueError(f"The group {int(groups[unknown][0])} is unknown. {remedy}")
    return groups


def read_counts(group_counts: Tensor | Sequence[int]) -> Tensor:
    counts = torch.as_tensor(group_counts).to("cpu", torch.float64)
    if counts.ndim != 1 or not ((counts >= 0) & (counts % 1 == 0)).all() or counts.sum() == 0:
        raise ValueError(
            "group_counts must hold the number of training samples in each group, as "
            "torch.bincount(groups) gives it."
        )
    return counts
