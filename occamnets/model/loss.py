"""The loss that trains an OccamNet."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from occamnets._common.inputs import Labels, check_probabilities, full_precision, read_labels
from occamnets.model.learned_gates import GateRecord, balanced_gate_loss, quantile_targets
from occamnets.model.output import NO_AUXILIARY, NamedOutput, OccamOutput, class_maps

_PAPER_TAU_0 = 0.5
_LEARNED_THRESHOLD = 0.5
_Terms = tuple[Tensor, Tensor, Tensor]  # each row's part in `output`, `cam` and `gate`

# From `(B, E)` cross-entropies and `(B, E, C)` logits, the losses to use in their place.
Adjust = Callable[[Tensor, Tensor, Labels], Tensor]

# Larger class maps are built this many numbers at a time, and again in the backward pass.
_CHUNK_SIZE = 2**23


class OccamLoss(nn.CrossEntropyLoss):  # by which skorch knows that the model gives logits
    """Takes the place of `nn.CrossEntropyLoss` in the loop that trains an OccamNet.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
    >>> output = model(torch.randn(2, 3, 64, 64))
    >>> OccamLoss()(output, torch.tensor([0, 5])).backward()

    Each training step also sets the model's thresholds, so that an exit opens only as far as it
    has shown that it loses next to nothing. Given plain logits, as an OccamNet returns in eval
    mode, it is cross-entropy.

    Args:
        weight, size_average, ignore_index, reduce, reduction, label_smoothing: as in
            `nn.CrossEntropyLoss`.
        criterion: a loss on `(logits, target)` to use at each exit in place of cross-entropy. It
            must not reduce over the batch: `(B,)` losses are taken as they are, and `(B, C)` ones,
            as from `nn.BCEWithLogitsLoss(reduction="none")`, are averaged over the classes.
        gamma: exit 0 weights a sample by its label's softmax score to this power.
        weight_offset: added to every sample's weight, so that none is zero.
        weight_eps: added to the batch's largest weight before dividing by it.
        cam_weight: scales the suppression term.
        tau_0, tau_step, tau_max: with a `tau_0`, the gates are learned: gate j is to let a share
            of about `min(tau_0 + j * tau_step, tau_max)` of the training samples leave, whatever
            that costs. With `index=` it is the paper's 0.5 by default.
        gate_weight: scales the loss of learned gates.
        beta: the power of the ratio by which a learned gate's rarer target is weighted up.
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
        for name, value in {
            "label_smoothing": label_smoothing,
            "tau_0": tau_0,
            "tau_max": tau_max,
        }.items():
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value}.")
        if criterion is not None and (weight is not None or label_smoothing):
            raise ValueError(
                "criterion= replaces the cross-entropy that weight= and label_smoothing= "
                "configure. Give those to the criterion."
            )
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
        """The loss of a batch: by default its mean.

        Args:
            input: what the model returned.
            target: `(B,)` classes or `(B, C)` probabilities. Multi-hot and regression targets
                are refused, unless there is a `criterion`.
            index: each sample's position in the data set. Selects the paper's learned gates,
                whose targets are remembered for each sample.
            sample_weight: `(B,)` factors on each sample's classification loss.
        """
        terms = self.terms(input, target, index=index, sample_weight=sample_weight)
        return terms["output"] + terms["cam"] + terms["gate"]

    def activation(self, logits: Tensor) -> Tensor:
        """Probabilities, for fastai's `predict` and `get_preds`."""
        return logits.softmax(dim=-1)

    def decodes(self, scores: Tensor) -> Tensor:
        """Classes, for the same."""
        return scores.argmax(dim=-1)

    def terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The weighted terms `output`, `cam` and `gate`, which sum to the loss."""
        output = output.logits if isinstance(output, NamedOutput) else output
        if isinstance(output, Tensor) and output.requires_grad and output.ndim == 2:
            self._warn_of_plain_logits()
        return self.adjusted_terms(output, target, index, sample_weight)

    def adjusted_terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
        adjust: Adjust | None = None,
    ) -> dict[str, Tensor]:
        if isinstance(output, Tensor):
            return self._plain_terms(full_precision(output), target, sample_weight, adjust)
        if not isinstance(output, OccamOutput):
            raise TypeError(
                f"OccamLoss takes what an OccamNet returns, not {type(output).__name__}. "
                "Pass model(images) as it is."
            )
        logits = full_precision(output.exit_logits)
        labels = self._labels(target, logits[:, 0])
        for model, _ in self._learners(output):
            model.note_training_size()
        if index is None and self.tau_0 is None:
            losses, cam, gate = self._ledger_terms(output, logits, labels, adjust)
        else:
            losses, cam, gate = self._learned_gate_terms(output, logits, labels, adjust, index)
        return {
            "output": self._weighted_mean(losses.sum(dim=1), labels, sample_weight),
            "cam": self.cam_weight * self._reduced(cam, labels),
            "gate": self.gate_weight * self._reduced(gate.sum(dim=1), labels),
        }

    def _ledger_terms(
        self, output: OccamOutput, logits: Tensor, labels: Labels, adjust: Adjust | None
    ) -> _Terms:
        """The gates learn nothing: they read the margin, against the ledger's thresholds."""
        losses, num_exits = self._exit_losses(logits, labels, adjust), logits.shape[1]
        for model, process_groups in self._learners(output):
            ledger, kept = model.ledger, model.cut.keeps_classifier
            if kept and not output.features[-1].requires_grad:  # the backbone is frozen
                model.exits[-1].focus_if_untrained(ledger.steps == 0)
            judged = _without_dropout(output, logits) if model.head_options.dropout else logits
            ledger.record(judged, labels, model.thresholds, kept, process_groups)
            model.set_gates(ledger.thresholds(kept)[1:-1], read_margin=True)
        # In the graph all the same, since DistributedDataParallel waits for every gradient.
        gate = output.gate_logits[:, :0].to(logits)
        if any(model.cut.keeps_classifier for model in output.learners):
            # It trains as it would without exits, and the others learn partly from its answers.
            answers = logits[:, -1:].detach().softmax(dim=2)
            following = -(answers * logits[:, :-1].log_softmax(dim=2)).sum(dim=2)
            losses = torch.cat([(losses[:, :-1] + following) / 2, losses[:, -1:]], dim=1)
            return losses, self._suppression(output, labels, range(1, num_exits - 1)), gate
        scores = _label_scores(logits, labels)
        # The last exit is what the others are judged by, so it gets the plain model's loss.
        weights = F.pad(self._exit_weights(scores, 1 - scores, labels)[:, :-1], (0, 1), value=1.0)
        return weights * losses, self._suppression(output, labels, range(num_exits - 1)), gate

    def _learned_gate_terms(
        self, output: OccamOutput, logits: Tensor, labels: Labels, adjust: Adjust | None, index: Any
    ) -> _Terms:
        gate_logits, scores = full_precision(output.gate_logits), _label_scores(logits, labels)
        right = logits.argmax(dim=2) == labels.classes[:, None]
        first = _PAPER_TAU_0 if self.tau_0 is None else self.tau_0
        steps = torch.arange(logits.shape[1], device=logits.device)
        taus = (first + self.tau_step * steps).clamp(0, self.tau_max)
        if index is not None:  # even with an empty batch, since the other ranks wait for this one
            leave = self.record(index, right, labels, taus, logits.shape[2])
        else:
            leave = quantile_targets(right, scores, labels, taus) if len(right) else right
        for model, _ in self._learners(output):
            model.set_gates(_LEARNED_THRESHOLD, read_margin=False)
        weights = self._exit_weights(scores, (-gate_logits).sigmoid(), labels)
        return (
            weights * self._exit_losses(logits, labels, adjust),
            self._suppression(output, labels, range(logits.shape[1])),
            balanced_gate_loss(gate_logits, leave, labels, self.beta),
        )

    def _learners(self, output: OccamOutput) -> Iterable[tuple[Any, Any]]:
        is_step = self.training and torch.is_grad_enabled() and output.exit_logits.requires_grad
        return output.learners.items() if is_step else ()

    def _exit_weights(self, scores: Tensor, doubts: Tensor, labels: Labels) -> Tensor:
        return exit_weights(
            scores, doubts, labels, gamma=self.gamma, offset=self.weight_offset, eps=self.weight_eps
        )

    def _suppression(self, output: OccamOutput, labels: Labels, exits: range) -> Tensor:
        total = torch.zeros_like(labels.counted, dtype=torch.float32)
        # At many classes the maps are most of the loss's work.
        for j in exits if self.cam_weight and len(total) else ():
            total = total + suppression(output, j, labels)
        return total

    def _labels(self, target: Tensor, logits: Tensor) -> Labels:
        labels = read_labels(target, logits, self.ignore_index)
        if self.weight is not None and self.weight.device != logits.device:
            # Once, since each copy waits for the device. Validation may come before training.
            with torch.inference_mode(False):
                self.weight = self.weight.to(logits.device)
        if labels.soft and self.criterion is None:
            # Waiting for the device gives the better message, so the first batch does.
            wait = not torch.compiler.is_compiling() and not self._has_read_probabilities
            check_probabilities(labels, wait)
            if wait:
                self._has_read_probabilities = True
        return labels

    def _plain_terms(
        self, logits: Tensor, target: Tensor, sample_weight: Tensor | None, adjust: Adjust | None
    ) -> dict[str, Tensor]:
        if logits.ndim != 2:
            raise ValueError(
                f"Expected logits of shape (B, C), not {tuple(logits.shape)}. {NO_AUXILIARY}"
            )
        labels = self._labels(target, logits)
        losses = self._exit_losses(logits[:, None], labels, adjust)[:, 0]
        loss = self._weighted_mean(losses, labels, sample_weight)
        return {"output": loss, "cam": torch.zeros_like(loss), "gate": torch.zeros_like(loss)}

    def _warn_of_plain_logits(self) -> None:
        if not self._warned and not torch.compiler.is_compiling():
            self._warned = True
            warnings.warn(
                "OccamLoss was given plain logits that need gradients, so it is only "
                "cross-entropy and trains no gates. To train, call model.train() and pass the "
                "whole output; to validate, use torch.no_grad().",
                stacklevel=2,
            )

    def _exit_losses(self, logits: Tensor, labels: Labels, adjust: Adjust | None) -> Tensor:
        losses = torch.stack([self._losses(each, labels) for each in logits.unbind(1)], dim=1)
        return losses if adjust is None else adjust(losses, logits, labels)

    def _losses(self, logits: Tensor, labels: Labels) -> Tensor:
        if self.criterion is not None:
            losses = self.criterion(logits, labels.target)
            if losses.shape[:1] != labels.counted.shape:
                raise ValueError(
                    "criterion must give one loss for each sample, or for each sample and class, "
                    f"not the shape {tuple(losses.shape)}. Build it with reduction='none'."
                )
            return losses if losses.ndim == 1 else losses.flatten(1).mean(dim=1)
        if self.weight is not None and self.weight.shape != logits.shape[1:]:
            raise ValueError(
                f"weight must have one entry for each of the {logits.shape[1]} classes, "
                f"not shape {tuple(self.weight.shape)}."
            )
        return F.cross_entropy(
            logits,
            labels.target,
            weight=None if self.weight is None else self.weight.to(logits),
            label_smoothing=self.label_smoothing,
            reduction="none",
        )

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


def _without_dropout(output: OccamOutput, logits: Tensor) -> Tensor:
    """Dropout makes the last exit look worse than it is, and so would flatter the others."""
    weight, bias = output.class_weights[-1][0], output.class_biases[-1][0]
    if weight.shape[0] == 0:  # it has no class maps to take the logits from
        return logits
    pooled = output.features[-1].detach().mean(dim=(2, 3))
    last = F.linear(*(each.detach().to(logits) for each in (pooled, weight, bias)))
    return torch.cat([logits[:, :-1], last[:, None].to(logits)], dim=1)


def _label_scores(logits: Tensor, labels: Labels) -> Tensor:
    return labels.score(logits.detach().softmax(dim=2).transpose(1, 2))


def exit_weights(
    label_scores: Tensor,
    doubts: Tensor,
    labels: Labels,
    *,
    gamma: float,
    offset: float,
    eps: float,
) -> Tensor:
    """`(B, E)`. Exit 0 favours what it finds easy; later exits, what the one before doubts."""
    weights = torch.cat([label_scores[:, :1] ** gamma, doubts[:, :-1]], dim=1)
    weights = labels.only_counted(weights.detach())
    largest = F.pad(weights, (0, 0, 0, 1)).amax(dim=0)  # also of an empty batch
    return weights / (largest + eps) + offset


def suppression(output: OccamOutput, exit: int, labels: Labels) -> Tensor:
    """`(B,)`: the mean over cells of KL(uniform || cell), where the label's logit is low.

    Cells that do not speak for the label should speak for no class.
    """
    features = output.features[exit]
    weight, bias = output.class_weights[exit][0], output.class_biases[exit][0]
    rows, _, height, width = features.shape
    if weight.shape[0] == 0:  # a kept classifier that has no class maps
        return torch.zeros_like(labels.counted, dtype=torch.float32)
    chunk_rows = max(1, _CHUNK_SIZE // (weight.shape[0] * height * width))
    if rows <= chunk_rows:
        return _suppression(features, weight, bias, *labels)
    chunks = zip(*(tensor.split(chunk_rows) for tensor in (features, *labels)), strict=True)
    return torch.cat(
        [
            checkpoint(_suppression, chunk, weight, bias, target, counted, use_reentrant=False)
            for chunk, target, counted in chunks
        ]
    )


def _suppression(
    features: Tensor, weight: Tensor, bias: Tensor, target: Tensor, counted: Tensor
) -> Tensor:
    maps = class_maps(features, weight, bias)
    # Classes outermost: reducing over a short innermost axis is slow.
    maps = full_precision(maps).contiguous()
    label_map = Labels(target, counted).score(maps.detach())
    suppressed = label_map <= label_map.mean(dim=(1, 2), keepdim=True)
    divergence = maps.logsumexp(dim=1) - maps.mean(dim=1) - math.log(maps.shape[1])
    return (divergence * suppressed).mean(dim=(1, 2))
