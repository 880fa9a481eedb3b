"""Teach a trained model's new exits from its own answers."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from occamnets._common.answers import NEVER
from occamnets._common.display import with_progress
from occamnets._common.inputs import check_batches, images_and_labels
from occamnets._common.probe import evaluating, placement
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet, check_occamnet


def distill(
    model: OccamNet, batches: Any, *, epochs: int = 5, lr: float = 0.01, progress: bool = False
) -> list[float]:
    """Train the exits and gates to follow the model's own classifier. It needs no labels.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6), keep_head=True)
    >>> len(distill(model, [torch.randn(4, 3, 32, 32)], epochs=2))
    2

    The backbone and its classifier do not change, nor do their statistics. The exits stay shut
    until you call `calibrate`, on other images. Returns each epoch's mean loss.

    Args:
        model: from `wrap(..., keep_head=True)`.
        batches: a DataLoader or a list, of images like those that you will serve. Any labels are
            ignored.
        epochs: passes over the batches.
        lr: the peak of AdamW's one-cycle schedule.
        progress: show a progress bar.
    """
    check_occamnet(model, "distill")
    check_batches(batches)
    if not model.cut.keeps_classifier:
        raise ValueError("distill needs the model's own classifier. Wrap it with keep_head=True.")
    if _count(batches) == 0 or epochs < 1:
        raise ValueError("distill needs at least one batch and one epoch.")

    optimizer = torch.optim.AdamW(model.exits.parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * len(batches))
    # Suppression would pull the exits away from the classifier that they are to stand in for.
    criterion = OccamLoss(cam_weight=0.0, tau_0=0.5)
    device, dtype = placement(model)
    losses = []
    with _only_exits_learning(model):
        for epoch in range(epochs):
            total = torch.zeros((), device=device)
            for batch in with_progress(batches, f"Epoch {epoch + 1}/{epochs}", show=progress):
                images = images_and_labels(batch)[0].to(device, dtype)
                output = model.forward_exits(images)
                loss = criterion(output, output.exit_logits[:, -1].detach().float().softmax(dim=1))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
                total += loss.detach()
            losses.append(float(total) / len(batches))
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"The loss became {losses[-1]}, so the exits are back as they were. Check the "
                    "images for NaN, lower lr, or keep the model in float32."
                )
    model.shut_exits()
    model.served_shape = tuple(images.shape[1:])
    return losses


def _count(batches: Any) -> int:
    try:
        return len(batches)
    except TypeError as error:
        raise TypeError(
            "distill goes over the batches in every epoch, and must know how many there are. Pass "
            "a DataLoader or a list that has a length."
        ) from error


@contextmanager
def _only_exits_learning(model: OccamNet) -> Iterator[None]:
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    before = copy.deepcopy(model.exits.state_dict())
    routing = {buffer: buffer.clone() for buffer in model.buffers(recurse=False)}
    model.set_gates(NEVER, read_margin=False)
    model.backbone.requires_grad_(False)
    model.exits.requires_grad_().zero_grad()
    if model.moved_layer:
        model.moved_layer.requires_grad_(False)
    try:
        with evaluating(model), torch.inference_mode(False), torch.enable_grad():
            model.exits.train()
            yield
    except Exception:
        model.exits.load_state_dict(before)
        for buffer, value in routing.items():
            buffer.copy_(value)
        raise
    finally:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
