"""The loss that trains an OccamNet: classification at each exit, class maps, and learned gates."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import (
    class_count,
    class_logits,
    full_precision,
    log_probabilities,
    probabilities,
    top_class,
)
from occamnets._common.inputs import ONE_CLASS, Labels, check_probabilities, read_labels
from occamnets.model.output import NO_AUXILIARY, NamedOutput, OccamOutput, suppression

_PAPER_TAU_0 = 0.5
_UNSEEN = -1

# Takes `(B, E)` cross-entropies and `(B, E, C)` logits, and gives the losses to use instead.
Adjust = Callable[[Tensor, Tensor, Labels], Tensor]


class OccamLoss(nn.CrossEntropyLoss):  # by which skorch knows that the model gives logits
    """The loss that trains an OccamNet, which replaces `nn.CrossEntropyLoss` in your loop.

    Examples:
        >>> import occamnets, timm
        >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
        >>> output = model(torch.randn(2, 3, 64, 64))
        >>> OccamLoss()(output, torch.tensor([0, 5])).backward()

    Each training step also sets the model's thresholds, so that an exit opens only as far as it
    loses almost no accuracy. On plain logits, such as an OccamNet returns in eval mode, it is
    cross-entropy. For a model with one logit, it replaces `nn.BCEWithLogitsLoss`.

    Args:
        weight: A weight for each class, as in `nn.CrossEntropyLoss`.
        size_average: Deprecated in torch. Use `reduction`.
        ignore_index: The label of samples that are left out of the loss.
        reduce: Deprecated in torch. Use `reduction`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: From 0 to 1, as in `nn.CrossEntropyLoss`.
        criterion: A loss on `(logits, target)` to use at each exit instead of cross-entropy, such
            as `nn.BCEWithLogitsLoss(pos_weight=...)`. It must return `(B,)` or `(B, C)` losses, or
            have `reduction="mean"`. With one logit, its target is `(B, 1)`.
        gamma: Exit 0 weights each sample by its label's probability to this power, which biases it
            towards the easy samples.
        weight_offset: Added to every sample's weight, so that none is zero.
        weight_eps: Added to the batch's largest weight, by which the weights are divided.
        cam_weight: The weight of the term that suppresses the class maps away from the object.
        gate_weight: The weight of the learned gates' loss.
        beta: A learned gate's rarer target is weighted up by the targets' ratio to this power.
        tau_0: If given, the gates are learned, as in the paper. Gate `j` is trained to let a share
            of about `min(tau_0 + j * tau_step, tau_max)` of the samples leave, whatever that costs
            in accuracy. In a call with `index=`, the default is the paper's 0.5.
        tau_step: How much that share grows from one exit to the next.
        tau_max: The upper limit of that share.
    """

    reduction = "mean"  # for older pickles
    _has_read_probabilities = False

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        gamma: float = 3.0,
        weight_offset: float = 0.1,
        weight_eps: float = 1e-5,
        cam_weight: float = 0.1,
        gate_weight: float = 1.0,
        beta: float = 0.5,
        tau_0: float | None = None,
        tau_step: float = 0.1,
        tau_max: float = 0.99,
    ) -> None:
        weight = None if weight is None else torch.as_tensor(weight)
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        shares = {"label_smoothing": label_smoothing, "tau_0": tau_0, "tau_max": tau_max}
        for name, value in shares.items():
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value}.")
        if criterion is not None and (weight is not None or label_smoothing):
            raise ValueError(
                "criterion= replaces the cross-entropy that weight= and label_smoothing= "
                "configure. Give those to the criterion."
            )
        is_weighted = getattr(criterion, "weight", None) is not None  # its mean may divide by those
        if getattr(criterion, "reduction", None) == "mean" and not is_weighted:
            vars(criterion := copy.copy(criterion))["reduction"] = "none"
        self.criterion = criterion
        self.gamma = gamma
        self.weight_offset = weight_offset
        self.weight_eps = weight_eps
        self.cam_weight = cam_weight
        self.gate_weight = gate_weight
        self.beta = beta
        self.tau_0 = tau_0
        self.tau_step = tau_step
        self.tau_max = tau_max
        self.record = GateRecord()
        self._warned = False

    def forward(  # type: ignore[override]
        self,
        input: OccamOutput | Tensor,
        target: Tensor,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss of a batch.

        Its value is the plain loss of the routed logits, so it is comparable with a validation
        loss. Its gradient is that of `objective`, which trains every exit.

        Args:
            input: What the model returned.
            target: `(B,)` classes or `(B, C)` probabilities. For one logit, `(B,)` or `(B, 1)`
                values from 0 to 1. Multi-hot and regression targets are refused.
            index: Each sample's position in the data set. It selects the paper's learned gates,
                whose targets are remembered for each sample.
            sample_weight: A `(B,)` weight for each sample's classification loss.
        """
        return self.terms_and_loss(self._checked(input), target, index, sample_weight)[1]

    def objective(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the sum of the `terms`, which training minimises. Takes `forward`'s arguments."""
        return _total(self.terms(*args, **kwargs))

    def activation(self, logits: Tensor) -> Tensor:
        """Turn logits into probabilities, for fastai's `predict` and `get_preds`."""
        return probabilities(logits)

    def decodes(self, scores: Tensor) -> Tensor:
        """Turn probabilities into classes, for fastai's `predict`."""
        return top_class(scores)

    def terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the weighted terms `output`, `cam` and `gate`. Takes `forward`'s arguments."""
        return self.terms_and_loss(self._checked(output), target, index, sample_weight)[0]

    def _checked(self, output: OccamOutput | Tensor) -> OccamOutput | Tensor:
        output = output.logits if isinstance(output, NamedOutput) else output
        trains_logits = isinstance(output, Tensor) and output.requires_grad and output.ndim <= 2
        if trains_logits and not self._warned and not torch.compiler.is_compiling():
            self._warned = True
            warnings.warn(
                "OccamLoss was given plain logits that need gradients, so it is only "
                "cross-entropy and trains no gates. To train, call model.train() and pass the "
                "whole output; to validate, use torch.no_grad().",
                stacklevel=1,
            )
        return output

    def terms_and_loss(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
        adjust: Adjust | None = None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Compute `terms` and `forward` at once. `adjust` may change the classification losses."""
        if isinstance(output, Tensor):
            if output.ndim > 2:
                raise ValueError(
                    f"Expected logits of shape (B, C), not {tuple(output.shape)}. {NO_AUXILIARY}"
                )
            logits = full_precision(output if output.ndim == 2 else output.reshape(-1, 1))
            labels = self._labels(target, logits)
            loss = self._plain_loss(logits, labels, sample_weight, adjust)
            return {"output": loss} | dict.fromkeys(("cam", "gate"), torch.zeros_like(loss)), loss
        if not isinstance(output, OccamOutput):
            raise TypeError(
                f"OccamLoss takes what an OccamNet returns, not {type(output).__name__}. "
                "Pass model(images) as it is."
            )
        logits = full_precision(output.exit_logits)
        labels = self._labels(target, logits[:, 0])
        losses = self._exit_losses(logits, labels, adjust)
        if learned_gates := index is not None or self.tau_0 is not None:
            losses, cam, gate = self._learned_gate_terms(output, logits, labels, losses, index)
            gate = self.gate_weight * self._reduced(gate.sum(dim=1), labels)
        else:
            losses, cam = self._default_terms(output, logits, labels, losses)
            # Zero, but DDP waits for each weight's gradient, and AdaHessian for its second one.
            nothing = output.gate_logits[:, :0].to(logits).square()
            gate = nothing.sum(1 if self.reduction == "none" else None)
        if self.training and torch.is_grad_enabled() and output.exit_logits.requires_grad:
            for model, process_groups in output.learners.items():
                model.record_batch(output, labels, process_groups, learned_gates)
        output.note_loss()
        terms = {
            "output": self._weighted_mean(losses.sum(dim=1), labels, sample_weight),
            "cam": self.cam_weight * self._reduced(cam, labels),
            "gate": gate,
        }
        routed, total = output.logits.detach().to(logits).reshape_as(logits[:, 0]), _total(terms)
        # The difference is 0, or NaN after an overflow at any exit, which a loop must still see.
        plain = self._plain_loss(routed, labels, sample_weight).detach()
        return terms, plain + (total - total.detach())

    def _plain_loss(
        self, logits: Tensor, labels: Labels, weight: Tensor | None, adjust: Adjust | None = None
    ) -> Tensor:
        losses = self._exit_losses(logits[:, None], labels, adjust)[:, 0]
        return self._weighted_mean(losses, labels, weight)

    def _default_terms(
        self, output: OccamOutput, logits: Tensor, labels: Labels, losses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's part in `output` and `cam`."""
        last = logits.shape[1] - 1
        if any(model.cut.keeps_classifier for model in output.learners):
            # That classifier trains as it would alone, and is distilled into the other exits.
            teacher = probabilities(logits[:, -1:].detach())
            distillation = -(teacher * log_probabilities(logits[:, :-1])).sum(dim=2)
            losses = torch.cat([(losses[:, :-1] + distillation) / 2, losses[:, -1:]], dim=1)
            return losses, self._suppression(output, labels, range(1, last))
        scores = _label_scores(logits, labels)
        # The last exit is what the others are judged by, so it gets the plain model's loss.
        weights = F.pad(self._exit_weights(scores, 1 - scores, labels)[:, :-1], (0, 1), value=1.0)
        return weights * losses, self._suppression(output, labels, range(last))

    def _learned_gate_terms(
        self, output: OccamOutput, logits: Tensor, labels: Labels, losses: Tensor, index: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's part in `output`, `cam` and `gate`."""
        gate_logits, scores = full_precision(output.gate_logits), _label_scores(logits, labels)
        right = top_class(logits) == labels.classes[:, None]
        first = _PAPER_TAU_0 if self.tau_0 is None else self.tau_0
        steps = torch.arange(logits.shape[1], device=logits.device)
        taus = (first + self.tau_step * steps).clamp(0, self.tau_max)
        if index is not None:  # even with an empty batch, since the other ranks wait for this one
            leave = self.record(index, right, labels, taus, class_count(logits.shape[2]))
        else:
            leave = right & _most_confident(scores, labels, taus) if len(right) else right
        return (
            self._exit_weights(scores, (-gate_logits).sigmoid(), labels) * losses,
            self._suppression(output, labels, range(logits.shape[1])),
            _balanced_gate_loss(gate_logits, leave, labels, self.beta),
        )

    def _exit_weights(self, scores: Tensor, doubts: Tensor, labels: Labels) -> Tensor:
        """Weight a sample at exit 0 by how easy it is, and later by the previous exit's doubt."""
        weights = torch.cat([scores[:, :1] ** self.gamma, doubts[:, :-1]], dim=1)
        weights = labels.only_counted(weights.detach())
        largest = F.pad(weights, (0, 0, 0, 1)).amax(dim=0)  # the padding serves an empty batch
        return weights / (largest + self.weight_eps) + self.weight_offset

    def _suppression(self, output: OccamOutput, labels: Labels, exits: range) -> Tensor:
        # At many classes the maps are most of the loss's work.
        if not (self.cam_weight and len(exits) and len(labels.counted)):
            return torch.zeros_like(labels.counted, dtype=torch.float32)
        return torch.stack([suppression(output, j, labels) for j in exits]).sum(dim=0)

    def _labels(self, target: Tensor, logits: Tensor) -> Labels:
        labels = read_labels(target, logits, self.ignore_index)
        if self.weight is not None and self.weight.device != logits.device:
            # Move it once, since each copy waits for the device. This call may be a validation.
            with torch.inference_mode(False):
                self.weight = self.weight.to(logits.device)
        if labels.soft:
            # Only the first batch waits for the device, which gives the clearer error.
            wait = not torch.compiler.is_compiling() and not self._has_read_probabilities
            check_probabilities(labels, wait)
            if wait:
                if self.criterion is not None and logits.shape[1] == 1 and not logits.is_meta:
                    _check_not_regression(self.criterion, torch.ones_like(logits))
                self._has_read_probabilities = True
        return labels

    def _exit_losses(self, logits: Tensor, labels: Labels, adjust: Adjust | None) -> Tensor:
        if self.criterion is None:
            losses = self._cross_entropies(class_logits(logits), labels)
        else:
            each = [_losses_of(self.criterion, one, labels) for one in logits.unbind(1)]
            losses = torch.stack(each, dim=1)
        return losses if adjust is None else adjust(losses, logits, labels)

    def _cross_entropies(self, logits: Tensor, labels: Labels) -> Tensor:
        rows, num_exits, num_classes = logits.shape
        if self.weight is not None and self.weight.shape != (num_classes,):
            raise ValueError(
                f"weight must have one entry for each of the {num_classes} classes, "
                f"not shape {tuple(self.weight.shape)}."
            )
        return F.cross_entropy(
            logits.flatten(0, 1),
            torch.stack([labels.target] * num_exits, dim=1).flatten(0, 1),
            weight=None if self.weight is None else self.weight.to(logits),
            label_smoothing=self.label_smoothing,
            reduction="none",
        ).view(rows, num_exits)

    def _weighted_mean(
        self, losses: Tensor, labels: Labels, sample_weight: Tensor | None
    ) -> Tensor:
        if sample_weight is not None:
            if sample_weight.shape != losses.shape:
                raise ValueError(
                    f"sample_weight must have shape {tuple(losses.shape)}, one weight for each "
                    f"sample, not {tuple(sample_weight.shape)}."
                )
            losses = losses * sample_weight.detach().to(losses)
        # As in torch, soft targets divide by the count.
        if self.weight is None or labels.soft or self.reduction != "mean":
            return self._reduced(losses, labels)
        total = labels.only_counted(self.weight.to(losses)[labels.target]).sum()
        return labels.only_counted(losses).sum() / total.where(total > 0, 1)

    def _reduced(self, losses: Tensor, labels: Labels) -> Tensor:
        if self.reduction == "mean":
            return labels.mean(losses)
        losses = labels.only_counted(losses)
        return losses if self.reduction == "none" else losses.sum()


class GateRecord(nn.Module):
    """The paper's targets for learned gates: whether each exit was right on each sample.

    They are frozen while the exit is more accurate than its tau. Accuracy is the mean per class
    over every sample's latest visit, so the loop need not say when an epoch ends.
    """

    classes: Tensor  # (N,)
    right: Tensor  # (N, E), at the latest visit
    leave: Tensor  # (N, E), the gate targets

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("classes", torch.zeros(0, dtype=torch.long))
        self.register_buffer("right", torch.zeros(0, 0, dtype=torch.bool))
        self.register_buffer("leave", torch.zeros(0, 0, dtype=torch.bool))

    @torch.compiler.disable
    def forward(
        self, index: Any, right: Tensor, labels: Labels, taus: Tensor, num_classes: int
    ) -> Tensor:
        """Return the batch's targets, and in training mode record the batches of all ranks.

        On one process, with `index` on the CPU, nothing is read back from the device.
        """
        index, rows = torch.as_tensor(index), len(right)
        if index.shape != (rows,) or (rows and (index.is_floating_point() or index.min() < 0)):
            raise ValueError(
                f"index must hold each sample's position in the data set: {rows} integers from "
                "0 up."
            )
        self.to(right.device)
        self._make_room(index, num_exits=right.shape[1])
        index = index.long().to(right.device, non_blocking=right.is_cuda)  # unsafe on MPS
        frozen = self._accuracy(num_classes) > taus
        targets = self._targets(index, right, frozen)
        if self.training:
            classes = labels.classes.where(labels.counted, _UNSEEN)
            visits = torch.column_stack([index, classes, right])
            if dist.is_available() and dist.is_initialized():
                gathered: list[Any] = [None] * dist.get_world_size()
                dist.all_gather_object(gathered, visits.cpu())  # their lengths may differ
                visits = torch.cat(gathered).to(right.device)
                self._make_room(visits[:, 0], num_exits=right.shape[1])
            self._write(visits[:, 0], visits[:, 1], visits[:, 2:].bool(), frozen)
        return targets

    def _targets(self, index: Tensor, right: Tensor, frozen: Tensor) -> Tensor:
        seen = self.classes[index, None] != _UNSEEN
        return torch.where(seen & frozen, self.leave[index], right)

    def _write(self, index: Tensor, classes: Tensor, right: Tensor, frozen: Tensor) -> None:
        counted = classes != _UNSEEN
        leave = self._targets(index, right, frozen)
        self.leave[index] = leave.where(counted[:, None], self.leave[index])
        self.right[index] = right.where(counted[:, None], self.right[index])
        self.classes[index] = classes.where(counted, self.classes[index])

    def _accuracy(self, num_classes: int) -> Tensor:
        # Unseen samples are summed in a first column, which is then dropped.
        rows = F.pad(self.right.T.float(), (0, 0, 1, 0), value=1.0)
        totals = rows.new_zeros(len(rows), 1 + num_classes)
        totals = totals.scatter_add(1, (self.classes + 1).expand_as(rows), rows)[:, 1:]
        counts, hits = totals[0], totals[1:]
        return (hits / counts.clamp(min=1)).sum(dim=1) / (counts > 0).sum().clamp(min=1)

    def _make_room(self, index: Tensor, num_exits: int) -> None:
        rows, recorded_exits = self.right.shape
        if rows and recorded_exits != num_exits:
            raise ValueError(
                f"This loss has a record for {recorded_exits} exits, but the model has "
                f"{num_exits}. Give each model its own OccamLoss."
            )
        missing = max(0, int(index.max()) + 1 - rows) if len(index) else 0
        if missing or not rows:
            blank = self.right.new_zeros(missing, num_exits)
            self.classes = F.pad(self.classes, (0, missing), value=_UNSEEN)
            self.right = torch.cat([self.right.reshape(rows, num_exits), blank])
            self.leave = torch.cat([self.leave.reshape(rows, num_exits), blank])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers():
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _total(terms: dict[str, Tensor]) -> Tensor:
    return terms["output"] + terms["cam"] + terms["gate"]


def _losses_of(
    criterion: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Labels
) -> Tensor:
    losses = criterion(logits, labels.target[:, 1:] if logits.shape[1] == 1 else labels.target)
    if losses.shape[:1] != labels.counted.shape:
        raise ValueError(
            "criterion must give one loss for each sample, or for each sample and class, "
            f"not the shape {tuple(losses.shape)}. Build it with reduction='none'."
        )
    return losses if losses.ndim == 1 else losses.flatten(1).mean(dim=1)


def _check_not_regression(criterion: Callable[[Tensor, Tensor], Tensor], ones: Tensor) -> None:
    """Refuse a loss that, as MSE does, wants the output to equal the label and not to pass it."""
    if not criterion(ones, ones).any() and criterion(2 * ones, ones).any():
        raise ValueError(
            f"This criterion makes the model's one output a regression. {ONE_CLASS} For yes or "
            "no, leave it out or use nn.BCEWithLogitsLoss()."
        )


def _label_scores(logits: Tensor, labels: Labels) -> Tensor:
    return labels.score(probabilities(logits.detach()).transpose(1, 2))


def _most_confident(scores: Tensor, labels: Labels, taus: Tensor) -> Tensor:
    """Mark, at each exit, the share `tau` of the batch whose labels have the highest scores."""
    ascending = labels.only_counted(scores, fill=torch.inf).sort(dim=0).values
    position = (1 - taus) * (labels.counted.sum() - 1).clamp(min=0)
    # A score reaches the interpolated quantile when it reaches the next score up. The slack
    # keeps 0.3 * 10 from rounding up to 4.
    rank = (position * (1 - 1e-5)).ceil().long()
    return scores >= ascending.gather(0, rank[None])


def _balanced_gate_loss(gate_logits: Tensor, leave: Tensor, labels: Labels, beta: float) -> Tensor:
    """`(B, E)` binary cross-entropy, with the rarer of leaving and staying weighted up."""
    targets = leave.to(gate_logits.dtype)
    leaving = labels.only_counted(targets).sum(dim=0)
    staying = labels.counted.sum() - leaving
    own_count = torch.where(leave, leaving, staying).clamp(min=1)
    balance = (torch.maximum(leaving, staying) / own_count) ** beta
    return balance * F.binary_cross_entropy_with_logits(gate_logits, targets, reduction="none")
