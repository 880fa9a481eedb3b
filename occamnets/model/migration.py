"""Fill in what the pickles and state dicts of earlier releases lack."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import NEVER
from occamnets.model.head import ExitHead
from occamnets.model.policy import ClassCounts, ExitPolicy, history_of

if TYPE_CHECKING:
    from occamnets.model.net import OccamNet


def renamed_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled OccamNet's attributes, under today's names."""
    if "stop_gradient_hooks" not in state:  # which only version 0.1.0 stored
        return state
    renamed = {"_cut": "cut", "_backbone_frozen": "backbone_frozen"}
    state = {renamed.get(k, k): v for k, v in state.items() if k != "num_classes"}
    state["gradient_stops"] = {
        name: handle.id in (handle.hooks_dict_ref() or ())
        for name, handle in state.pop("stop_gradient_hooks").items()
    }
    return state


def complete_model(model: OccamNet) -> None:
    """Give an unpickled model the buffers that it lacks."""
    thresholds, earlier = model._buffers["thresholds"], model._modules.get("ledger")
    assert thresholds is not None
    if earlier is None:  # its gates are the learned ones, and stay so
        for head in model.exits[: len(model.exits) - model.cut.keeps_classifier]:
            head.register_buffer("gate_reads_margin", thresholds.new_zeros(()))
    if not hasattr(earlier, "classes"):
        ledger = ExitPolicy(len(model.exits), model.num_classes).to(thresholds.device)
        ledger.load_state_dict(earlier.state_dict() if earlier else {}, strict=False)
        ledger.classes.note_every_class()
        model.ledger = ledger.train(model.training)
    for name, buffer in _routing_buffers(model, thresholds).items():
        if name not in model._buffers:
            model.register_buffer(name, buffer)
    if shape := vars(model).pop("served_shape", None):
        model.served_shape = shape


def add_routing_buffers(model: OccamNet, state: dict[str, Tensor], prefix: str) -> None:
    """Give a state dict the model's own buffers that it lacks, unless it is only a part of one."""
    if (thresholds := state.get(f"{prefix}thresholds")) is not None:
        for name, buffer in _routing_buffers(model, thresholds).items():
            state.setdefault(prefix + name, buffer)


def add_inner_buffers(model: OccamNet, state: dict[str, Tensor], prefix: str) -> None:
    """The same for the buffers of its heads and its ledger."""
    if f"{prefix}thresholds" not in state:
        return
    if f"{prefix}ledger.classes.shown" not in state:
        counts = ClassCounts(len(model.exits), model.num_classes).to(
            state[f"{prefix}thresholds"].device
        )
        counts.note_every_class()
        state |= counts.state_dict(prefix=f"{prefix}ledger.classes.")
    for name, buffer in model.named_buffers():
        is_of_a_head = name.startswith("exits.") and name.endswith((".focus", ".gate_reads_margin"))
        if is_of_a_head or name.startswith("ledger."):
            state.setdefault(prefix + name, torch.zeros_like(buffer))
    # A checkpoint for other classes, with its classifiers left out, has earned nothing for these.
    if state[f"{prefix}ledger.classes.shown"].shape != model.ledger.classes.shown.shape:
        for name, buffer in model.ledger.named_buffers(prefix=f"{prefix}ledger"):
            state[name] = torch.zeros_like(buffer)


def match_skip_connection(model: OccamNet, state: dict[str, Tensor], prefix: str) -> None:
    """Give the last head a skip connection, or none, as the state dict has it."""
    head: Any = model.exits[-1]
    gate = state.get(f"{prefix}exits.{len(model.exits) - 1}.gate.0.weight")
    if not isinstance(head, ExitHead) or gate is None:
        return
    channels, width = head.widths
    if gate.shape[1] == width + (-channels if head.skip else channels):
        head.skip = not head.skip
        model._head_options = replace(model.head_options, skip=head.skip)
        layers: list[Any] = [head.classifier, head.get_submodule("gate.0")]
        for layer in layers:
            # The same parameters, which an optimiser may already hold.
            layer.weight.data = layer.weight.new_zeros(len(layer.weight), gate.shape[1])
            layer.weight.grad, layer.in_features = None, gate.shape[1]
            nn.init.kaiming_uniform_(layer.weight, a=5**0.5)  # the state dict may leave it out


def _routing_buffers(model: OccamNet, thresholds: Tensor) -> dict[str, Tensor]:
    # An early refit did not record whether it found a shortcut, so whatever it shut stays shut.
    floors = thresholds.where((thresholds >= NEVER) & model.head_options.linear, 0)
    floors[0] = floors[-1] = 0
    return {
        "threshold_floors": floors,
        "temperatures": torch.ones_like(thresholds),
        "threshold_history": history_of(thresholds),
        "image_size": thresholds.new_zeros(3),
    }
