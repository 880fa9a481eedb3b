"""The committee's terms. Its logits are `(members, B, C)`, and `rows` is `(members, B)`."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def count_right(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=2) == labels).sum(dim=0)


def sample_weights(right: Tensor, members: int, alpha: float) -> Tensor:
    return 1 / (right / members + alpha)


def cross_entropy(logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    """The sum over members of the mean on their own rows. One that has none adds nothing."""
    losses = F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none")
    return ((losses * rows).sum(dim=1) / rows.sum(dim=1).clamp(min=1)).sum()


def distillation(logits: Tensor, teacher: Tensor, rows: Tensor, temperature: float) -> Tensor:
    """KL(teacher || member), summed over members and their rows, and divided by B and C."""
    taught = (teacher.detach().T / temperature).log_softmax(dim=0)
    learned = (logits.mT / temperature).log_softmax(dim=1)
    divergence = (taught.exp() * (taught - learned)).sum(dim=1)
    return temperature**2 * (divergence * rows).sum() / teacher.numel()
