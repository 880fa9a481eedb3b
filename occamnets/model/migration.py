"""Fill in what the pickles and state dicts of earlier releases lack.

Each function takes the OccamNet that is being unpickled or loaded into.
"""

from typing import Any

import torch
from torch import Tensor

from occamnets._common.answers import NEVER
from occamnets.model.policy import POLICY_KEY, ExitPolicy, history_of

_RENAMED = {"_cut": "cut", "_backbone_frozen": "backbone_frozen", "_head_options": "head_options"}


def upgrade_pickle(model: Any) -> None:
    """Give an unpickled model today's attributes and buffers."""
    attributes = vars(model)
    attributes |= {new: attributes.pop(old) for old, new in _RENAMED.items() if old in attributes}
    if "stop_gradient_hooks" in attributes:  # version 0.1.0
        attributes.pop("num_classes", None)
        model.gradient_stops = {
            name: handle.id in (handle.hooks_dict_ref() or ())
            for name, handle in attributes.pop("stop_gradient_hooks").items()
        }
    thresholds, policy = model._buffers["thresholds"], model._modules.get(POLICY_KEY)
    if policy is None:  # its gates are learned ones, and stay so
        for head in model.exits[: len(model.exits) - model.cut.keeps_classifier]:
            head.register_buffer("gate_reads_margin", thresholds.new_zeros(()))
    model.add_module(POLICY_KEY, _blank_policy(model, thresholds).train(model.training))
    model.exit_policy.load_state_dict(policy.state_dict() if policy else {}, strict=False)
    for name, buffer in _routing_buffers(model, thresholds).items():
        if name not in model._buffers:
            model.register_buffer(name, buffer)
    if shape := attributes.pop("served_shape", None):
        model.served_shape = shape


def add_routing_buffers(model: Any, state: dict[str, Tensor], prefix: str) -> None:
    """Give a state dict those buffers of the model and of its exit policy that it lacks."""
    thresholds = state[f"{prefix}thresholds"]
    statistics = _blank_policy(model, thresholds).state_dict(prefix=f"{POLICY_KEY}.")
    for name, buffer in (_routing_buffers(model, thresholds) | statistics).items():
        state.setdefault(prefix + name, buffer)


def add_head_buffers(model: Any, state: dict[str, Tensor], prefix: str) -> None:
    """Give a state dict the heads' switches that it lacks, switched off."""
    for name, buffer in model.exits.named_buffers(prefix=f"{prefix}exits"):
        if name.endswith((".focus", ".gate_reads_margin", ".strided")):
            state.setdefault(name, torch.zeros_like(buffer))


def _blank_policy(model: Any, thresholds: Tensor) -> ExitPolicy:
    policy = ExitPolicy(len(model.exits), model.num_classes, model.cut.keeps_classifier)
    policy.assume_all_classes_known()
    return policy.to(thresholds.device)


def _routing_buffers(model: Any, thresholds: Tensor) -> dict[str, Tensor]:
    # An early refit did not record whether it found a shortcut, so whatever it shut stays shut.
    floors = thresholds.where((thresholds >= NEVER) & model.head_options.linear, 0)
    floors[0] = floors[-1] = 0
    return {
        "threshold_floors": floors,
        "temperatures": torch.ones_like(thresholds),
        "threshold_history": history_of(thresholds),
        "image_size": thresholds.new_zeros(3),
    }
