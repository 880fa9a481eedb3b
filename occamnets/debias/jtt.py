"""Infer groups as Just Train Twice does (Liu et al., 2021)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.batches import check_batches, check_in_order, images_and_labels
from occamnets._common.labels import check_probabilities, read_labels
from occamnets._common.modules import logits_of
from occamnets.backbone.probe import evaluating, placement


def jtt_groups(model: nn.Module, batches: Iterable[Any], *, share: float = 0.2) -> Tensor:
    """`(N,)`: 1 for the samples on which a briefly trained model has the highest loss, else 0.

    Args:
        model: trained with plain cross-entropy, for about one epoch. It is left as it is.
        batches: `(images, labels)` of the whole training set, in order, with no augmentation.
        share: of the samples that form the hard group, rounded to a whole number, which may be 0.
    """
    check_batches(batches)
    if not 0 <= share <= 1:
        raise ValueError(f"share must be between 0 and 1, not {share}.")
    check_in_order(batches)
    losses = [torch.zeros(0, device="cpu")]
    with evaluating(model), torch.no_grad():
        for images, target in map(images_and_labels, batches):
            if target is None:
                raise TypeError("jtt_groups needs batches of (images, labels), not images alone.")
            logits = logits_of(model(images.to(*placement(model)))).float().cpu()
            labels = read_labels(target, logits)
            check_probabilities(labels)
            loss = F.cross_entropy(logits, labels.target, reduction="none")
            losses.append(labels.only_counted(loss, fill=-torch.inf))
    loss = torch.cat(losses)
    if len(loss) == 0 or loss.isnan().any():
        raise ValueError("jtt_groups needs at least one image, and a model whose loss is not NaN.")
    hard = loss.argsort(descending=True, stable=True)[: round(share * int(loss.isfinite().sum()))]
    return torch.zeros_like(loss, dtype=torch.long).index_fill(0, hard, 1)
