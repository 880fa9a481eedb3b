"""Run steps in torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, cast

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, FrozenBatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torchvision.ops import FrozenBatchNorm2d

from occamnets._common.copying import (
    Model,
    deep_copy,
)
from occamnets._common.probe import Shape, agree, noise, probing, record
from occamnets.model.net import OccamNet

# Exact types: a subclass may do anything to its weights, as weight standardisation does.
_CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)
_NORMS_WITH_ACTIVATION = (BatchNormAct2d, SyncBatchNormAct, FrozenBatchNormAct2d)


@dataclass(frozen=True)
class Tuned(Generic[Model]):
    model: Model
    channels_last: bool


def inference_copy(model: Model) -> Model:
    with torch.inference_mode(False):
        duplicate = deep_copy(model).eval()
        for parameter in duplicate.parameters():  # TorchScript has no `requires_grad_`
            parameter.detach_()
    if not isinstance(duplicate, torch.jit.ScriptModule):
        _keep_assigned_forward(duplicate)
    return duplicate


def _keep_assigned_forward(duplicate: nn.Module) -> None:
    """Without what Accelerate or `torch.compile` put around it, which only changes how it runs."""
    forward = vars(duplicate).pop("forward", None)
    for name in ("_original_forward", "_old_forward"):
        forward = vars(duplicate).pop(name, forward)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if forward is None or getattr(forward, "__func__", None) is type(duplicate).forward:
        return
    if getattr(forward, "__self__", None) is duplicate:
        duplicate.forward = forward
    elif not isinstance(duplicate, OccamNet):  # whose stages are run, and not its forward
        raise TypeError(
            "This model's `forward` was replaced by a function that a copy of the model cannot "
            "take along. Assign it as types.MethodType(function, model), or write a subclass."
        )


def tuned_copy(
    model: Model, dtype: torch.dtype | None = None, image_shape: Shape | None = None
) -> Tuned[Model]:
    """A copy with BatchNorm folded, in channels-last memory.

    Each change is kept only if the features stay as they were: a forward may read a folded
    layer's weights, or `view` a channels-last tensor. Only an OccamNet needs no `image_shape`.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(
            f"dtype must be a floating-point one, as torch.bfloat16 is, not {dtype!r}."
        )
    tuned = inference_copy(model)
    shape = image_shape or cast(OccamNet, model).cut.image_shape
    expected = _features(tuned, shape, torch.contiguous_format)

    def attempt(change: Callable[[Model], object], memory_format: torch.memory_format) -> bool:
        nonlocal tuned
        candidate = inference_copy(tuned)
        try:
            with probing(candidate):
                change(candidate)
            same = all(map(agree, _features(candidate, shape, memory_format), expected))
        except (RuntimeError, AttributeError):
            return False
        tuned = candidate if same else tuned
        return same

    attempt(lambda candidate: _fold_batch_norms(candidate, shape), torch.contiguous_format)
    channels_last = attempt(_to_channels_last, torch.channels_last)
    with torch.inference_mode(False):
        return Tuned(tuned.to(dtype), channels_last)


def takes_channels_last(model: nn.Module, size: int) -> bool:
    if isinstance(model, OccamNet):
        return tuned_copy(model).channels_last
    candidate = inference_copy(model)
    try:
        candidate.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        candidate(noise(model, (3, size, size)).contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def _features(model: nn.Module, shape: Shape, memory_format: torch.memory_format) -> list[Tensor]:
    with probing(model):
        images = noise(model, shape).contiguous(memory_format=memory_format)
        if not isinstance(model, OccamNet):
            return [model(images)]
        output = model.forward_exits(images)
    return [*output.features, output.exit_logits]


def _to_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_batch_norms(model: nn.Module, shape: Shape) -> None:
    """Fold each BatchNorm that is the only reader of a convolution into that convolution."""
    calls = record(model, shape).calls
    counts = Counter(call.name for call in calls)
    modules = {call: model.get_submodule(call.name) for call in calls if counts[call.name] == 1}
    unhooked = {
        call: module
        for call, module in modules.items()
        if not (module._forward_hooks or module._forward_pre_hooks)
    }
    convolutions = {
        call.outputs[0]: module
        for call, module in unhooked.items()
        if type(module) in _CONVOLUTIONS and call.outputs and call.outputs[0].reads == 1
    }
    for call, norm in unhooked.items():
        source = convolutions.get(call.inputs[0]) if call.inputs else None
        if isinstance(source, nn.Conv2d) and type(norm) in _NORMS + _NORMS_WITH_ACTIVATION:
            _fold(source, norm)
            rest = norm.act if type(norm) in _NORMS_WITH_ACTIVATION else nn.Identity()
            parent, _, name = call.name.rpartition(".")
            setattr(model.get_submodule(parent), name, rest)


def _fold(convolution: nn.Conv2d, norm: Any) -> None:
    dtype = convolution.weight.dtype
    for layer in (convolution, norm):  # round to 16 bits once, at the end
        layer.to(torch.promote_types(dtype, torch.float32))
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    for layer in (convolution, norm):
        layer.to(dtype)
