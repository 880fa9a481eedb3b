"""The heads at the exits, each a classifier and a gate, and the hooks that detach their inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from occamnets._common.answers import full_precision, margin_logit, margin_of
from occamnets.backbone.cut import Dropped
from occamnets.backbone.stage import Carried
from occamnets.backbone.survey import exceeds_torchs_start

_FOCUS = 1  # a higher power gains little against a background, and costs on ordinary photos
_IN_EVAL_MODEL = "_occamnets_in_eval_model"


@dataclass(frozen=True)
class HeadOptions:
    """How the heads of a model are built. Saved folders store these fields."""

    min_width: int = 32
    wide: bool = False
    gate_width: int = 16
    max_width: int | None = None
    linear: bool = False
    deviations: bool = False  # whether the last linear head is a `DeviationHead`
    dropout: float = 0.0  # before the last head's classifier, as the wrapped model had it
    skip: bool = False  # whether the last head's classifier also reads the backbone's own map


class HeadOutput(NamedTuple):
    logits: Tensor
    gate_logit: Tensor
    features: Tensor
    class_weight: Tensor
    class_bias: Tensor


class PooledHead(nn.Module):
    """A classifier and a gate, on the mean of some features over the image.

    The classifier is the paper's 1x1 convolution. That commutes with pooling, so the logits
    need no class map.
    """

    classifier: nn.Linear
    gate: nn.Module
    gate_reads_margin: Tensor  # if 1, the gate's logit is `margin_logit` and its layers are unused

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        # A float, so that an EMA of the model turns over with the thresholds that it averages.
        self.register_buffer("gate_reads_margin", torch.zeros(()))

    def forward(self, feature_map: Tensor) -> HeadOutput:
        features = self._features(feature_map)
        return _with_class_maps(*self.gated(features), features, self.classifier)

    def predict(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        """Return only the logits and the gate's logit, which is all that serving needs."""
        return self.gated(self._features(feature_map))

    @property
    def widths(self) -> tuple[int, int]:
        """The channels of the map that the head reads, and of its features."""
        return self.classifier.in_features, self.classifier.in_features

    def gated(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits and the gate's logit from the head's features."""
        pooled = features.mean(dim=(2, 3))
        logits = self.classifier(self.dropout(pooled))
        learned = self.gate(self._gate_input(pooled, logits)).squeeze(1)
        return logits, margin_logit(logits).to(learned).where(self.gate_reads_margin > 0.5, learned)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "dropout" not in self._modules:  # an older pickle
            self._modules = {"dropout": nn.Dropout(0.0).train(self.training), **self._modules}

    def _features(self, feature_map: Tensor) -> Tensor:
        return feature_map

    def _gate_input(self, pooled: Tensor, logits: Tensor) -> Tensor:
        return pooled


class ExitHead(PooledHead):
    """The usual head: two 3x3 convolutions give features for the classifier and the gate.

    With a skip connection, the map that it reads is among the features as well. A last exit trains
    more slowly than the model's own classifier without one.
    """

    skip = False
    strided: Tensor  # 1 if `conv1` has a stride of 2, for state dicts. Most heads never have it.

    def __init__(
        self, channels: int, num_classes: int, options: HeadOptions, is_last: bool = False
    ) -> None:
        super().__init__(options.dropout if is_last else 0.0)
        hidden = max(channels // 4, options.min_width)
        hidden = min(hidden, options.max_width or hidden)
        self.skip = is_last and options.skip
        self.conv1 = nn.Conv2d(channels, hidden, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, channels if options.wide else hidden, 3, padding=1)
        self.classifier = nn.Linear(self.widths[1], num_classes)
        self.gate = _make_gate(self.widths[1], options)

    @property
    def widths(self) -> tuple[int, int]:
        channels = self.conv1.in_channels
        return channels, self.conv2.out_channels + self.skip * channels

    def match_skip_connection(self, width: int) -> None:
        """Add or remove the skip connection, if the features are then `width` wide."""
        channels, own = self.widths
        if width == own + (-channels if self.skip else channels):
            self.skip = not self.skip
            layers: list[Any] = [self.classifier, self.get_submodule("gate.0")]
            for layer in layers:
                # Keep the same parameters, which an optimiser may already hold.
                layer.weight.data = layer.weight.new_zeros(len(layer.weight), width)
                layer.weight.grad, layer.in_features = None, width
                nn.init.kaiming_uniform_(layer.weight, a=5**0.5)  # a state dict may leave it out

    def set_strided(self, strided: bool) -> None:
        """Give the first convolution a stride of 2, for a quarter of the head's work, or of 1."""
        if not hasattr(self, "strided"):
            self.register_buffer("strided", next(self.parameters()).new_zeros(()))
        self.strided.data.fill_(strided)
        for layer in self.conv1.modules():  # an adapter library puts it in a wrapper
            if getattr(layer, "kernel_size", None) == (3, 3):
                vars(layer)["stride"] = (2, 2) if strided else (1, 1)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if (strided := state.get(f"{prefix}strided")) is not None:
            self.set_strided(strided.is_meta or bool(strided > 0.5))
        super()._load_from_state_dict(state, prefix, *args)

    def _features(self, feature_map: Tensor) -> Tensor:
        hidden = self._normalize(self.conv1(feature_map)).relu()
        features = F.relu(self.conv2(hidden))
        return torch.cat([features, feature_map.to(features)], dim=1) if self.skip else features

    def _normalize(self, hidden: Tensor) -> Tensor:
        norm = self.norm
        if not (norm.training and isinstance(norm, _BatchNorm) and norm.track_running_stats):
            return norm(hidden)
        statistics: Any = norm.running_mean, norm.running_var
        if type(norm) is nn.BatchNorm2d and hidden.numel() == hidden.shape[1]:
            # One cell of one image has no batch statistics.
            return F.batch_norm(hidden, statistics[0], statistics[1], norm.weight, norm.bias)
        # A loop skips the step of a batch that overflows, so the statistics must skip it too.
        before, normalized = torch.stack(statistics), norm(hidden)
        is_finite = torch.stack(statistics).isfinite().all()
        for now, earlier in zip(statistics, before, strict=True):
            now.data.copy_(now.where(is_finite, earlier))
        return normalized


class LinearHead(PooledHead):
    """A linear classifier on the backbone's own map, with a gate that reads the logits' margin.

    It has too few weights to memorise the rare images that go against a shortcut.
    """

    def __init__(self, channels: int, num_classes: int, dropout: float = 0.0) -> None:
        super().__init__(dropout)
        self.classifier = nn.Linear(channels, num_classes)
        self.gate = nn.Linear(1, 1)

    def _gate_input(self, pooled: Tensor, logits: Tensor) -> Tensor:
        return margin_of(logits)[:, None]


class Focusing(nn.Module):
    """A head that pools with the weights of `cell_weights`. A `focus` of 0 gives plain means."""

    focus: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("focus", torch.zeros(()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "focus" not in self._buffers:  # an older pickle
            self.register_buffer("focus", next(self.parameters()).new_zeros(()))


class DeviationHead(LinearHead, Focusing):
    """A linear head that reads each channel's standard deviation over the image, and its mean."""

    def __init__(self, channels: int, num_classes: int, dropout: float = 0.0) -> None:
        super().__init__(2 * channels, num_classes, dropout)

    @property
    def widths(self) -> tuple[int, int]:
        return self.classifier.in_features // 2, self.classifier.in_features

    def predict(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        pooled = mean_and_deviation(feature_map, cell_weights(feature_map, self.focus))
        return self.gated(torch.cat(pooled, dim=1).to(feature_map))

    def _features(self, feature_map: Tensor) -> Tensor:
        """Give each cell's part in both statistics, so that a class map's mean is its logit."""
        weights = cell_weights(feature_map, self.focus)
        mean, deviation = mean_and_deviation(feature_map, weights)
        parts = (feature_map - mean).square() / deviation
        return (weights * torch.cat([feature_map.to(parts), parts], dim=1)).to(feature_map)


class KeptHead(Focusing):
    """The last exit of a model that kept its own classifier, which the last stage runs.

    The classifier's last layer may have moved here, where freezing the backbone does not reach it
    and an optimiser of the exits does.
    """

    classifier: nn.Linear
    moved_from: str | None = None  # the name that `classifier` had in the backbone
    moved_type: type | None = None

    def __init__(self, channels: int, options: HeadOptions, linear_layer: str | None) -> None:
        super().__init__()
        self.gate = _make_gate(channels, options)
        self.linear_layer = linear_layer  # the name of the layer that gives class maps, if any

    def forward(self, feature_map: Tensor, carried: Carried, backbone: nn.Module) -> HeadOutput:
        layer: nn.Module | None = None
        if (name := self.linear_layer) is not None:
            layer = self.classifier if self.moved_from else backbone.get_submodule(name)
        return _with_class_maps(*self._read(feature_map, carried), layer)

    def predict(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor]:
        return self._read(feature_map, carried)[:2]

    def logits(self, carried: Carried) -> Tensor:
        return self.classifier(carried[0]) if self.moved_from else carried[0]

    @torch.no_grad()
    def focus_if_untrained(self, is_first_step: Tensor) -> None:
        """Switch to activation-weighted pooling, unless the last layer has learnt plain means."""
        if self._can_focus and (weight := self.classifier.weight).requires_grad:
            is_untrained = is_first_step & ~exceeds_torchs_start(weight)
            self.focus.data.masked_fill_(is_untrained, _FOCUS)

    @property
    def _can_focus(self) -> bool:
        return self.moved_from is not None and self.linear_layer is not None

    def _read(self, feature_map: Tensor, carried: Carried) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the logits, the gate's logit and the features."""
        features = feature_map
        if self._can_focus:
            features = feature_map * cell_weights(feature_map, self.focus).to(feature_map)
            # As a change to what the model pooled, which keeps its dropout.
            carried = (carried[0] + (features - feature_map).mean(dim=(2, 3)),)
        return self.logits(carried), self.gate(feature_map.mean(dim=(2, 3))).squeeze(1), features


class MovedLayer(nn.Identity):
    """The placeholder in the backbone for a layer that has moved into the last exit."""

    __getattr__ = Dropped.__getattr__


def make_head(channels: int, num_classes: int, options: HeadOptions, is_last: bool) -> PooledHead:
    if not options.linear:
        return ExitHead(channels, num_classes, options, is_last)
    if not is_last:
        return LinearHead(channels, num_classes)
    kind = DeviationHead if options.deviations else LinearHead
    return kind(channels, num_classes, options.dropout)


def cell_weights(feature_map: Tensor, focus: Tensor | float) -> Tensor:
    """Weight each cell by its mean activation to the power `focus`, for pooling.

    The `(B, 1, H, W)` weights have a mean of 1. In a pretrained network they favour the object.
    """
    activity = full_precision(feature_map).abs().mean(dim=1, keepdim=True) + 1e-6
    weights = (activity / activity.mean(dim=(2, 3), keepdim=True)) ** focus
    return weights / weights.mean(dim=(2, 3), keepdim=True)


def mean_and_deviation(feature_map: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation, as `(B, channels, 1, 1)` in at least float32."""

    def pooled(values: Tensor) -> Tensor:
        return (values if weights is None else values * weights).mean(dim=(2, 3), keepdim=True)

    mean = pooled(values := full_precision(feature_map))
    # Several times faster than `std_mean`. The floor keeps a dead channel's gradient finite.
    return mean, pooled((values - mean).square_()).clamp(min=1e-12).sqrt()


def _make_gate(width: int, options: HeadOptions) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, options.gate_width), nn.ReLU(), nn.Linear(options.gate_width, 1)
    )


def _with_class_maps(
    logits: Tensor, gate_logit: Tensor, features: Tensor, layer: nn.Module | None
) -> HeadOutput:
    """Add to a head's results what it takes to build class maps: `layer`'s output at each cell."""
    bias: Tensor | None
    if layer is None or any(isinstance(module, _BatchNorm) for module in layer.modules()):
        # Weights for no class at all say that there are no class maps.
        weight, bias = features.new_zeros(0, features.shape[1]), None
    elif isinstance(layer, nn.Linear) and _is_only_its_weights(layer):
        weight, bias = layer.weight, layer.bias
    else:
        cells = features.permute(0, 2, 3, 1)
        # Hooks need images on the first axis. Any other layer may expect rows, as it always gets.
        scores = layer(cells if _is_watched(layer) else cells.flatten(0, 2))
        features = scores.reshape(*cells.shape[:3], -1).permute(0, 3, 1, 2)
        # Adds 0. Opacus waits for a backward pass through every call, even if no loss reads it.
        logits = logits + features[:, :0].sum()
        weight, bias = torch.eye(logits.shape[1], device=logits.device), None
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    # Copies, so that a map read after an optimiser step still matches these logits. The leading
    # axis is what DataParallel gathers along.
    return HeadOutput(logits, gate_logit, features, weight[None].clone(), bias[None].clone())


def _is_only_its_weights(layer: nn.Linear) -> bool:
    """Whether the layer's maps can be built later from its weights, as a LoRA layer's cannot."""
    own_code = type(layer).forward is not nn.Linear.forward or "forward" in vars(layer)
    return not own_code and not _is_watched(layer)


def _is_watched(layer: nn.Module) -> bool:
    """Whether the layer has backward hooks, such as those that take a gradient for each image."""
    return torch.is_grad_enabled() and any(module._backward_hooks for module in layer.modules())


def stop_gradient(module: nn.Module) -> RemovableHandle:
    """Detach every input of a module, so that its loss trains nothing before it.

    Examples:
        >>> import torch
        >>> probe, features = nn.Linear(4, 1), torch.ones(4, requires_grad=True)
        >>> handle = stop_gradient(probe)
        >>> probe(features).backward()
        >>> features.grad is None
        True

    `handle.remove()` lets gradients through again. Inside an OccamNet, they also flow while it is
    in eval mode, since saliency maps and adversarial attacks need the true gradient.

    Args:
        module: The module to put the forward pre-hook on.
    """
    return module.register_forward_pre_hook(_detach_inputs, with_kwargs=True)


class StopGradientHandle(RemovableHandle):
    """The handle of a hook that `wrap` set. It goes by name, so the module may be replaced."""

    def __init__(self, model: nn.Module, stops: dict[str, bool], name: str) -> None:
        self._model, self._stops, self._name = model, stops, name

    def remove(self) -> None:
        self._stops[self._name] = False
        # Also further in: an adapter library puts a module and its hooked copy in a wrapper.
        for module in self._model.get_submodule(self._name).modules():
            for key in _hook_keys(module):
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        update_hooks(self._model, self._stops)

    def __reduce__(self) -> tuple[Any, ...]:
        return StopGradientHandle, (self._model, self._stops, self._name)


def update_hooks(model: nn.Module, stops: Mapping[str, bool]) -> None:
    """Hook each submodule that `stops` marks True, and tell every hook the model's mode."""
    for name, stopped in stops.items():
        if stopped and not _hook_keys(module := model.get_submodule(name)):
            stop_gradient(module)  # it is new, or has been replaced
    for module in filter(_hook_keys, model.modules()):
        vars(module)[_IN_EVAL_MODEL] = not model.training


def _hook_keys(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if hook is _detach_inputs]


def _detach_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    # The module's own mode is not enough: a frozen part of a model in training is in eval mode.
    if not module.training and getattr(module, _IN_EVAL_MODEL, False):
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.detach(), (args, kwargs))
