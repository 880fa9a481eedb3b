"""Questions about any `nn.Module`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import nn

MULTI_LABEL = "multi_label_classification"
_UNSUPPORTED = {MULTI_LABEL: "multi-label", "regression": "regression"}


def classifier_of(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The layer that gives the logits, and its name.

    That is the last linear layer, unless the model ends in a 1x1 convolution with a bias, as
    SqueezeNet does.
    """
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    for name, layer in reversed(layers):
        if isinstance(layer, nn.Linear) or (
            layer is layers[-1][1] and layer.kernel_size == (1, 1) and layer.bias is not None
        ):
            return name, layer
    raise ValueError(f"{type(model).__name__} has no linear layer or final 1x1 convolution.")


def check_problem_type(subject: str, problem_type: str | None) -> None:
    """Refuse a task whose outputs a softmax would misread. `problem_type` is as in transformers."""
    if kind := _UNSUPPORTED.get(problem_type or ""):
        raise ValueError(
            f"{subject} is a {kind} model, and occamnets gives each image one class, through a "
            "softmax. It can be the backbone for new classes, in `occamnets train` or "
            "wrap(model, keep_head=False, num_classes=...). If it does give one class, set its "
            "config's problem_type to 'single_label_classification'."
        )


def check_single_label(model: nn.Module, num_classes: int | None = None) -> None:
    """Refuse a Hugging Face model for multi-label or regression tasks, also within a wrapper.

    One whose classifier was resized or removed, or that feeds linear layers of the wrapper's, is
    only a backbone, and so is one that will be given another `num_classes`. A wrapper may also turn
    a single score into two logits.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    for module in modules:
        config: Any = vars(module).get("config")
        if not (layers and hasattr(config, "problem_type") and hasattr(config, "num_labels")):
            continue
        widths = {config.num_labels, layers[-1].out_features, num_classes or config.num_labels}
        if len(widths) > 1 or set(layers) - set(module.modules()):
            continue
        if config.num_labels > 1:
            check_problem_type(type(module).__name__, config.problem_type)
        elif getattr(model, "config", None) is config:
            check_problem_type(f"With one output, {type(module).__name__}", "regression")


def logits_of(output: Any) -> Any:
    """From what a model returns: the part named `logits`, as in Hugging Face, or else the first."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        return getattr(output, "logits", output[0])
    return getattr(output, "logits", None) if is_dataclass(output) else output
