"""Copy a user's model, to train, to save or to serve, so that nothing we do reaches theirs."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, FrozenBatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torchvision.ops import FrozenBatchNorm2d

from occamnets._common.probe import Shape, agree, noise, probing, record, tensors_in

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
# Exact types: a subclass may do anything to its weights, as weight standardisation does.
_CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)
_NORMS_WITH_ACTIVATION = (BatchNormAct2d, SyncBatchNormAct, FrozenBatchNormAct2d)


def deep_copy(model: Model) -> Model:
    """A deep copy, which also works on a model that holds a computed tensor, as a pruned one does.

    Compiled and parallel blocks are unwrapped, so the copy has the model's original keys.
    """
    computed = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in vars(module).values()
        if isinstance(tensor, Tensor) and not tensor.is_leaf
    }
    duplicate = copy.deepcopy(model, computed)
    for parent in list(duplicate.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and (inner := unwrapped(child)) is not child:
                parent._modules[name] = inner
    return duplicate


def plain_copy(model: Model) -> Model:
    """A copy with pruning and parametrisations merged into ordinary weights."""
    with torch.inference_mode(False):
        duplicate = deep_copy(model)
    with probing(duplicate):
        for module in list(duplicate.modules()):
            for key, hook in reversed(list(module._forward_pre_hooks.items())):
                if isinstance(hook, _WEIGHT_HOOKS):
                    hook.remove(module)
                    del module._forward_pre_hooks[key]
            if parametrize.is_parametrized(module):
                _merge_parametrizations(module)
    return duplicate


def _merge_parametrizations(module: Any) -> None:
    """torch's own function edits the module's class, which a copy shares with its original."""
    weights = {name: getattr(module, name) for name in module.parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, weight in weights.items():
        module.register_parameter(name, nn.Parameter(weight))


def is_plain(model: nn.Module) -> bool:
    """Whether `plain_copy` would change nothing."""
    return not any(
        unwrapped(module) is not module
        or parametrize.is_parametrized(module)
        or any(isinstance(hook, _WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())
        for module in model.modules()
    )


def unwrapped(model: Any) -> Any:
    """The model inside `torch.compile`, DataParallel or DistributedDataParallel, if any."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. Build the model first, as in "
            "timm.create_model('resnet50', pretrained=True)."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def inference_copy(model: Model, calls_forward: bool = True) -> Model:
    """A copy in eval mode, with no gradients and nothing that Accelerate put around `forward`.

    Args:
        calls_forward: if false, a `forward` that cannot be copied is dropped, and is no error.
    """
    with torch.inference_mode(False):
        duplicate = deep_copy(model).eval()
        for parameter in duplicate.parameters():  # TorchScript has no `requires_grad_`
            parameter.detach_()
    if isinstance(duplicate, torch.jit.ScriptModule):
        return duplicate
    forward = vars(duplicate).pop("forward", None)
    for name in ("_original_forward", "_old_forward"):
        forward = vars(duplicate).pop(name, forward)
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if forward is None or getattr(forward, "__func__", None) is type(duplicate).forward:
        return duplicate
    if getattr(forward, "__self__", None) is duplicate:
        duplicate.forward = forward
    elif calls_forward:
        raise TypeError(
            "This model's `forward` was replaced by a function that a copy of the model cannot "
            "take along. Assign it as types.MethodType(function, model), or write a subclass."
        )
    return duplicate


@dataclass(frozen=True)
class Tuned(Generic[Model]):
    model: Model
    channels_last: bool


def tuned_copy(
    model: Model,
    image_shape: Shape,
    dtype: torch.dtype | None = None,
    run: Callable[[Model, Tensor], Any] | None = None,
) -> Tuned[Model]:
    """An inference copy with BatchNorm folded into the convolutions, in channels-last memory.

    Each change is kept only if the outputs stay as they were: a forward may read a folded layer's
    weights, or `view` a channels-last tensor.

    Args:
        run: gives the outputs to compare, if the copy will not be run through its `forward`.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(
            f"dtype must be a floating-point one, as torch.bfloat16 is, not {dtype!r}."
        )

    tuned = inference_copy(model, calls_forward=run is None)

    def outputs(candidate: Model, memory_format: torch.memory_format) -> list[Tensor]:
        with probing(candidate):
            images = noise(candidate, image_shape).contiguous(memory_format=memory_format)
            return tensors_in(run(candidate, images) if run else candidate(images))

    def attempt(change: Callable[[Model], object], memory_format: torch.memory_format) -> bool:
        nonlocal tuned
        candidate = inference_copy(tuned)
        try:
            with probing(candidate):
                change(candidate)
            same = all(map(agree, outputs(candidate, memory_format), expected))
        except (RuntimeError, AttributeError):
            return False
        tuned = candidate if same else tuned
        return same

    expected = outputs(tuned, torch.contiguous_format)
    attempt(lambda candidate: _fold_batch_norms(candidate, image_shape), torch.contiguous_format)
    channels_last = attempt(_to_channels_last, torch.channels_last)
    with torch.inference_mode(False):
        return Tuned(tuned.to(dtype), channels_last)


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
