"""A frozen backbone's features."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches, check_in_order, images_and_labels
from occamnets._common.modules import classifier_of
from occamnets.backbone.copying import private_copy
from occamnets.backbone.probe import evaluating, placement
from occamnets.model.net import OccamNet

MEMORY_LIMIT = 2**31


def without_classifier(model: nn.Module) -> nn.Module:
    """A copy of a timm or torchvision model, in eval mode, that gives pooled features."""
    if isinstance(model, OccamNet):
        raise TypeError("Give without_classifier a model that is not wrapped.")
    model = private_copy(model).eval()
    if reset := getattr(model, "reset_classifier", None):
        reset(0)
        return model
    with suppress(ValueError):  # it has none
        model.set_submodule(classifier_of(model)[0], nn.Identity())
    return model


@torch.no_grad()
def extract_features(
    backbone: nn.Module,
    batches: Iterable[Any],
    *,
    memory_limit: int = MEMORY_LIMIT,
    device: torch.device | str | None = None,
) -> Tensor:
    """`(N, width)` in float32.

    Args:
        backbone: one that gives features, as `without_classifier` returns. It runs in eval mode.
        batches: of images or `(images, labels)`, in order, with no augmentation.
        memory_limit: in bytes. A larger result is on the CPU, mapped from a temporary file that
            goes when the tensor does. `TMPDIR` says where.
        device: for a result within the limit. By default, the backbone's.
    """
    check_batches(batches)
    check_in_order(batches)
    with evaluating(backbone):
        parts = (
            backbone(images.to(*placement(backbone))).flatten(1).float().to(device)
            for images, _ in map(images_and_labels, batches)
        )
        held, size = [], 0
        for part in parts:
            held.append(part)
            if (size := size + part.nbytes) > memory_limit:
                return _on_disk(held, parts)
    if not held:
        raise ValueError("There are no images to take features from. A generator serves only once.")
    return torch.cat(held)


def _on_disk(held: list[Tensor], rest: Iterable[Tensor]) -> Tensor:
    """Empties `held`, to free its memory."""
    width = held[0].shape[1]
    with tempfile.TemporaryFile() as file:
        for part in chain((held.pop(0) for _ in range(len(held))), rest):
            try:
                file.write(part.cpu().numpy().tobytes())
                file.flush()
            except OSError as error:
                raise OSError(
                    f"Cannot keep the features in {tempfile.gettempdir()}: {error.strerror}. Set "
                    "TMPDIR to a folder with more room."
                ) from error
        # The mapping outlives the file's handle.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32).view(-1, width)
