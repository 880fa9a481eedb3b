"""Predictive Group Invariance (Ahmed et al., 2021)."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from occamnets._common.answers import probabilities
from occamnets._common.inputs import Labels, read_labels
from occamnets.debias.losses import Method, check_not_negative
from occamnets.debias.reader import parts_of
from occamnets.model.head import HeadOutput
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet
from occamnets.model.output import OccamOutput


class PGI(Method):
    """Pulls each class's minority towards the predictions that its majority gets.

    Group 0 is the majority, and every other the minority. The penalty is the mean, over the classes
    that have both in the batch, of KL(minority's mean softmax || majority's). It trains the
    backbone only, so PGI hooks the classifier, or each exit, and runs it again with fixed weights.

    Args:
        model: the one to be trained, before any DistributedDataParallel.
        total_steps: the training steps over which the penalty's weight rises from 0 to `weight`.
        weight: the last step's. The OccamNets paper's weights are these times the class count.
        classifier: the module that gives a plain model's logits, or a kept head's. By default, its
            last linear layer.
        loss: for the cross-entropy's options, and an OccamNet's other terms.
    """

    steps: Tensor

    def __init__(
        self,
        model: nn.Module,
        total_steps: int,
        *,
        weight: float = 0.5,
        classifier: nn.Module | None = None,
        loss: OccamLoss | None = None,
    ) -> None:
        check_not_negative(weight=weight, total_steps=total_steps)
        if parts_of(model).backbone_frozen:
            warnings.warn("PGI does nothing while the backbone is frozen.", stacklevel=2)
        super().__init__(loss)
        self.weight = weight
        self.total_steps = total_steps
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        # In a plain list, so that the model's weights stay out of this module's state.
        self._taps = [(module, Tap()) for module in _classifiers(model, classifier)]
        for module, tap in self._taps:
            module.register_forward_pre_hook(tap, with_kwargs=True)

    def _penalty(self, output: OccamOutput | Tensor, target: Tensor, groups: Tensor) -> Tensor:
        logits = output[:, None] if isinstance(output, Tensor) else output.exit_logits
        ramp = (self.steps / max(self.total_steps - 1, 1)).clamp(max=1)
        if self._learning:
            self.steps += 1
        if len(logits) == 0:
            return logits.sum()
        each_exit = self._rerun(logits) if logits.requires_grad else logits.unbind(dim=1)
        labels = read_labels(target, logits[:, 0], self.loss.ignore_index)
        divergences, compared = zip(
            *(_divergence(each, labels, groups > 0) for each in each_exit), strict=True
        )
        self._watch(compared[0], "both the majority and the minority of a class")
        return self.weight * ramp * torch.stack(divergences).sum()

    def _rerun(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Compute each exit's logits again, so that only the backbone gets their gradient."""
        again = [tap.rerun(module) for module, tap in self._taps]
        again = [each.logits if isinstance(each, HeadOutput) else each for each in again]
        shapes = [getattr(each, "shape", None) for each in again]
        if shapes != [logits[:, 0].shape] * logits.shape[1]:
            raise ValueError(
                "PGI did not see these logits come from its model's classifier. Call it once after "
                "each forward pass of the model that it was built with, in training mode. If the "
                "logits are not those of the last linear layer, pass classifier=."
            )
        return tuple(again)


def _classifiers(model: nn.Module, given: nn.Module | None) -> list[nn.Module]:
    """Find the module that gives the logits at each exit."""
    parts = parts_of(model)
    if any(isinstance(module, OccamNet) for module in parts.backbone.modules()):
        raise TypeError("Give PGI what occamnets.wrap returned, with nothing around it.")
    if not parts.keeps_classifier:
        return [*parts.heads]
    if (last := parts.classifier if given is None else given) is None:
        raise ValueError(
            f"{type(parts.backbone).__name__} has no linear layer or final 1x1 convolution. "
            "Pass classifier=, the module of its logits."
        )
    return [*parts.heads, last]


def _divergence(logits: Tensor, labels: Labels, minority: Tensor) -> tuple[Tensor, Tensor]:
    """Give the mean KL over the classes that have both sides in the batch, and whether any has."""
    scores = probabilities(logits)
    classes = scores.shape[1]
    cells = labels.classes + classes * ~minority  # each class's minority, then each one's majority
    rows = labels.only_counted(F.pad(scores, (1, 0), value=1.0))
    totals = rows.new_zeros(2 * classes, 1 + classes).index_add(0, cells, rows).view(2, classes, -1)
    counts = totals[..., :1].detach()
    few, many = (totals[..., 1:] / counts.clamp(min=1)).clamp(min=1e-12)
    has_both = (counts > 0).all(dim=0)
    total = (few * (few.log() - many.log()) * has_both).sum()
    return total / has_both.sum().clamp(min=1), has_both.any()


class Tap:
    """A hook that keeps a module's latest training input until `rerun` takes it."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Any, AbstractContextManager[Any]] | None = None

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            device = next(module.parameters()).device.type
            precision: AbstractContextManager[Any] = nullcontext()
            if torch.amp.is_autocast_available(device):  # as it is set now, to enter again later
                precision = torch.autocast(device, enabled=torch.is_autocast_enabled(device))
            self._latest = (args, kwargs, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tap, ()  # a copy of the model must not take a batch's graph along

    def rerun(self, module: nn.Module) -> Any:
        """Run the module on the kept input with its weights detached. Give None if none is kept."""
        if self._latest is None:
            return None
        args, kwargs, precision = self._latest
        state: dict[str, Tensor] = {name: p.detach() for name, p in module.named_parameters()}
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        with precision:
            output = functional_call(module, state, args, kwargs)
        self._latest = None
        return output
