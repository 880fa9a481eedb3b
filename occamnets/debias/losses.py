"""Losses that debias a model in the user's own training loop."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from occamnets._common.answers import probabilities
from occamnets._common.inputs import Labels, read_labels
from occamnets.debias.reader import parts_of
from occamnets.model.head import HeadOutput
from occamnets.model.loss import OccamLoss
from occamnets.model.output import OccamOutput

Integers = Tensor | Sequence[int]

_WATCHED = 20  # batches, of which one should have groups to compare


class Method(nn.Module):
    """The base class of the debiasing losses, which take each sample's group beside its label.

    ```python
    criterion = debias.GroupDRO(torch.bincount(all_groups))
    loss = criterion(model(images), labels, groups)
    ```

    They take a plain model's logits or an OccamNet's output, and replace the cross-entropy at every
    exit. Logits that need no gradient get plain cross-entropy, so a validation loop needs no
    change. Their state is in `state_dict()`, is the same on all ranks, and changes only in training
    mode with gradients on.

    Args:
        loss: An `OccamLoss` with the options for cross-entropy and for an OccamNet's other terms.
        known_groups: A mask of the group numbers that are valid. By default all are.
    """

    needs_groups = True
    known_groups: Tensor | None
    _steps_watched = 0
    _has_compared: Tensor | bool = False

    def __init__(self, loss: OccamLoss | None, known_groups: Tensor | None = None) -> None:
        super().__init__()
        if loss is not None and not isinstance(loss, OccamLoss):
            raise TypeError(
                f"loss must be an OccamLoss, not {type(loss).__name__}. That takes the options of "
                "nn.CrossEntropyLoss, and serves plain models too."
            )
        self.loss = OccamLoss() if loss is None else loss
        self.register_buffer("known_groups", known_groups, persistent=False)

    def forward(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        groups: Integers | None = None,
        *,
        index: Integers | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """Compute the mean loss of a batch.

        Args:
            output: What the model returned.
            target: The labels, as for `OccamLoss`.
            groups: Each sample's group, as `(B,)` integers from 0.
            index: Each sample's position in the data set, for learned gates. See `OccamLoss`.
            sample_weight: A `(B,)` weight for each sample's classification loss.
        """
        terms = self.terms(output, target, groups, index=index, sample_weight=sample_weight)
        return terms["output"] + terms["cam"] + terms["gate"] + terms["penalty"]

    def terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        groups: Integers | None = None,
        *,
        index: Integers | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return `OccamLoss`'s terms and the method's `penalty`. Takes `forward`'s arguments."""
        if isinstance(output, Tensor) and not output.requires_grad:
            terms = self.loss.terms(output, target, sample_weight=sample_weight)
            return terms | {"penalty": torch.zeros_like(terms["output"])}
        self.to(target.device)
        groups = self._read_groups(groups, target)
        adjust = partial(self._adjust, groups=groups)
        terms, _ = self.loss.terms_and_loss(output, target, index, sample_weight, adjust)
        return terms | {"penalty": self._penalty(output, target, groups).to(terms["output"])}

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        """Turn the `(B, E)` cross-entropies of `(B, E, C)` logits into the method's losses."""
        return losses

    def _penalty(self, output: OccamOutput | Tensor, target: Tensor, groups: Tensor) -> Tensor:
        """Give a term that depends on the batch as a whole, and is added to the loss."""
        return torch.zeros((), device=target.device)

    def _read_groups(self, given: Integers | None, target: Tensor) -> Tensor:
        """Check a batch's groups, and give them on the target's device."""
        if given is None and self.needs_groups:
            raise ValueError(
                f"{type(self).__name__} needs each sample's group: criterion(output, target, "
                "groups). If the data has none, occamnets.debias.jtt_groups infers two."
            )
        if given is None:
            return target.new_zeros(len(target), dtype=torch.long)
        groups = torch.as_tensor(given)
        if groups.shape != target.shape[:1] or (len(groups) and groups.is_floating_point()):
            raise ValueError(
                f"groups must be {len(target)} integers, one for each sample, not {groups.dtype} "
                f"of shape {tuple(groups.shape)}."
            )
        groups = groups.to(target.device, torch.long, non_blocking=target.is_cuda)
        unknown = groups < 0
        if (known := self.known_groups) is not None:
            unknown |= (groups >= len(known)) | ~known[groups.clamp(0, len(known) - 1)]
        remedy = "Number the groups from 0, and build the method with every one of them."
        if groups.device.type not in ("cpu", "mps"):  # MPS cannot assert in torch 2.11
            torch._assert_async(~unknown.any(), f"A group is unknown. {remedy}")
        elif unknown.any():
            raise ValueError(f"The group {int(groups[unknown][0])} is unknown. {remedy}")
        return groups

    def _watch(self, compared: Tensor, lacking: str) -> None:
        """Warn if none of the first batches had groups to compare. That reads the device once."""
        if torch.compiler.is_compiling() or not self._learning or self._steps_watched >= _WATCHED:
            return
        self._steps_watched += 1
        self._has_compared = compared | self._has_compared
        if self._steps_watched == _WATCHED and not self._has_compared:
            warnings.warn(
                f"None of the first {_WATCHED} batches held {lacking}, so {type(self).__name__} "
                "has been plain training. Shuffle the loader, use larger batches, or draw the rare "
                "groups more often.",
                stacklevel=2,
            )

    @property
    def _learning(self) -> bool:
        return self.training and torch.is_grad_enabled()


class Upweighting(Method):
    """Weights each sample by its group's size to the power `-gamma`, scaled to a mean of 1.

    Examples:
        >>> Upweighting([30, 10]).weights
        tensor([0.6667, 2.0000])

    Args:
        group_counts: The number of training samples in each group, as from `torch.bincount`.
        gamma: At 1, every group has the same total weight.
        loss: An `OccamLoss` with the options for cross-entropy and for an OccamNet's other terms.
    """

    weights: Tensor

    def __init__(
        self, group_counts: Integers, *, gamma: float = 1.0, loss: OccamLoss | None = None
    ) -> None:
        _check_not_negative(gamma=gamma)
        counts = _read_counts(group_counts)
        super().__init__(loss, known_groups=counts > 0)
        weights = torch.where(counts > 0, counts**-gamma, 0)
        weights *= counts.sum() / (counts * weights).sum()
        self.register_buffer("weights", weights.float(), persistent=False)

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        return losses * self.weights[groups, None]


class GroupDRO(Method):
    """Group DRO (Sagawa et al., 2020): a mean of the groups' losses that favours the worst groups.

    Each step multiplies the weight of every group in the batch by `exp(step_size * (its mean loss +
    adjustment / sqrt(its size)))`. The mean is over those groups alone, so the loss keeps its scale
    when most groups are absent. Each exit has its own weights.

    Args:
        group_counts: The number of training samples in each group, as from `torch.bincount`.
        step_size: The size of the weights' exponentiated-gradient step.
        adjustment: Favours small groups, whose training loss understates their test loss.
        loss: An `OccamLoss` with the options for cross-entropy and for an OccamNet's other terms.
    """

    log_weights: Tensor  # (G, E), with no columns before the first batch
    margins: Tensor

    def __init__(
        self,
        group_counts: Integers,
        *,
        step_size: float = 0.01,
        adjustment: float = 0.0,
        loss: OccamLoss | None = None,
    ) -> None:
        _check_not_negative(step_size=step_size, adjustment=adjustment)
        counts = _read_counts(group_counts)
        super().__init__(loss, known_groups=counts > 0)
        self.step_size = step_size
        margins = adjustment / counts.clamp(min=1).sqrt()
        self.register_buffer("margins", margins.float()[:, None], persistent=False)
        self.register_buffer("log_weights", torch.zeros(len(counts), 0))

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        # Under DDP, each group's count and mean loss are over the batches of all ranks.
        is_shared = self._learning and dist.is_available() and dist.is_initialized()
        rows = labels.only_counted(torch.column_stack([labels.counted, losses.detach()]).float())
        totals = rows.new_zeros(len(self.margins), rows.shape[1]).index_add(0, groups, rows)
        if is_shared:
            dist.all_reduce(totals)
        counts, means = totals[:, :1], totals[:, 1:] / totals[:, :1].clamp(min=1)

        present = counts > 0
        self._watch(present.sum() > 1, "two groups")
        log_weights = self._log_weights_for(num_exits=losses.shape[1])
        if self._learning:
            # A step that overflows, as float16 ones do, must not spoil the weights for good.
            gain = (self.step_size * (means + self.margins)).nan_to_num(0, 0, 0)
            log_weights = log_weights + gain * present
            self.log_weights = log_weights - log_weights.amax(dim=0)
        shares = log_weights.masked_fill(~present, -torch.inf).softmax(dim=0).nan_to_num(0)
        # The loss takes a mean over this rank's rows, and DDP then a mean over the ranks.
        ranks = dist.get_world_size() if is_shared else 1
        return losses * (shares / counts.clamp(min=1))[groups] * labels.counted.sum() * ranks

    def _log_weights_for(self, num_exits: int) -> Tensor:
        num_groups, columns = self.log_weights.shape
        if columns not in (0, num_exits):
            raise ValueError(
                f"This GroupDRO has weights for {columns} exit(s), and was given {num_exits}. Give "
                "each model its own, and call model.train() before a training step."
            )
        return self.log_weights if columns else self.margins.new_zeros(num_groups, num_exits)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (saved := state_dict.get(f"{prefix}log_weights")) is not None:
            self.log_weights = self.margins.new_zeros(len(self.margins), saved.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args)


class SpectralDecoupling(Method):
    """Spectral decoupling, which adds `decay / 2` times the squared norm of each sample's logits.

    Args:
        decay: One number, in which case no groups are needed, or one for each group.
        loss: An `OccamLoss` with the options for cross-entropy and for an OccamNet's other terms.
    """

    decay: Tensor

    def __init__(
        self, decay: float | Sequence[float] | Tensor = 0.1, *, loss: OccamLoss | None = None
    ) -> None:
        decays = torch.as_tensor(decay, dtype=torch.float32)
        if decays.ndim > 1 or decays.numel() == 0 or not (decays >= 0).all():
            raise ValueError(f"decay must be 0 or more: one number, or one for each group: {decay}")
        super().__init__(loss, torch.ones_like(decays, dtype=torch.bool) if decays.ndim else None)
        self.needs_groups = decays.ndim == 1
        self.register_buffer("decay", decays, persistent=False)

    def _adjust(self, losses: Tensor, logits: Tensor, labels: Labels, groups: Tensor) -> Tensor:
        decay = self.decay[groups, None] if self.needs_groups else self.decay
        return losses + decay / 2 * logits.square().sum(dim=2)


class PGI(Method):
    """Predictive Group Invariance (Ahmed et al., 2021), which aligns the groups' predictions.

    Group 0 is the majority, and every other group is the minority. The penalty is `KL(the
    minority's mean softmax || the majority's)`, averaged over the classes that have both in the
    batch. It trains only the backbone, so PGI hooks the classifier, or each exit, and runs it again
    with fixed weights.

    Args:
        model: The model to be trained, before any DistributedDataParallel.
        total_steps: The number of steps over which the penalty's weight rises from 0 to `weight`.
        weight: The penalty's final weight. The OccamNets paper's weights are these times the number
            of classes.
        classifier: The module that gives a plain model's logits, or those of a kept classifier. By
            default, the last linear layer.
        loss: An `OccamLoss` with the options for cross-entropy and for an OccamNet's other terms.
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
        _check_not_negative(weight=weight, total_steps=total_steps)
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
    if any(parts_of(inner).exit_names for inner in parts.backbone.modules()):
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


def _check_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}.")


def _read_counts(group_counts: Integers) -> Tensor:
    counts = torch.as_tensor(group_counts).to("cpu", torch.float64)
    if counts.ndim != 1 or not ((counts >= 0) & (counts % 1 == 0)).all() or counts.sum() == 0:
        raise ValueError(
            "group_counts must hold the number of training samples in each group, as "
            "torch.bincount(groups) gives it."
        )
    return counts
