"""The loss that trains an OccamNet."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.labels import Labels, check_probabilities, read_labels
from occamnets.loss.gate_record import GateRecord
from occamnets.loss.gate_targets import harmless_targets, quantile_targets
from occamnets.loss.terms import balanced_gate_loss, exit_weights, suppression
from occamnets.model.output import OccamOutput

_TAU_0 = 0.85
_PAPER_TAU_0 = 0.5

# From `(B, E)` cross-entropies and `(B, E, C)` logits, the losses to use in their place.
Adjust = Callable[[Tensor, Tensor, Labels], Tensor]


class OccamLoss(nn.Module):
    """Takes the place of `nn.CrossEntropyLoss` in the loop that trains an OccamNet.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
    >>> output = model(torch.randn(2, 3, 64, 64))
    >>> OccamLoss()(output, torch.tensor([0, 5])).backward()

    Given plain logits, as an OccamNet returns in eval mode, it is cross-entropy.

    Args:
        weight, ignore_index, label_smoothing: as in `nn.CrossEntropyLoss`.
        criterion: `(logits, target) -> (B,)` losses, in place of each exit's cross-entropy.
        gamma: exit 0 weights a sample by its label's softmax score to this power.
        weight_offset: added to every sample's weight, so that none is zero.
        weight_eps: added to the batch's largest weight before dividing by it.
        cam_weight: scales the suppression term.
        gate_weight: scales the gate term.
        beta: the power of the ratio by which a gate's rarer target is weighted up. With
            neither `tau_0` nor `index=`, only gate 0's is.
        tau_0, tau_step, tau_max: gate j learns to let a share of about
            `min(tau_0 + j * tau_step, tau_max)` of the training samples leave. Take a `tau_0` of
            0.2 for a pretrained backbone. With none, which suits training from scratch, a gate
            lets out all but the samples on which the last exit does better. With none and
            `index=`, it is the paper's 0.5.
    """

    weight: Tensor | None
    _has_read_probabilities = False

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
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
        super().__init__()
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
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight))
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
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

    def forward(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of a batch.

        Args:
            output: what the model returned.
            target: `(B,)` classes or `(B, C)` probabilities. Multi-hot and regression targets
                are refused, unless there is a `criterion`.
            index: each sample's position in the data set. Selects the paper's gate targets,
                which are remembered for each sample, over those that need only the batch.
            sample_weight: `(B,)` factors on each sample's classification loss.
        """
        terms = self.terms(output, target, index=index, sample_weight=sample_weight)
        return terms["output"] + terms["cam"] + terms["gate"]

    def terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        *,
        index: Tensor | Sequence[int] | None = None,
        sample_weight: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The weighted terms `output`, `cam` and `gate`, which sum to the loss."""
        if isinstance(output, Tensor) and output.requires_grad and output.ndim == 2:
            self._warn_of_plain_logits()
        return self.adjusted_terms(output, target, index, sample_weight, adjust=None)

    def adjusted_terms(
        self,
        output: OccamOutput | Tensor,
        target: Tensor,
        index: Tensor | Sequence[int] | None,
        sample_weight: Tensor | None,
        adjust: Adjust | None,
    ) -> dict[str, Tensor]:
        if isinstance(output, Tensor):
            return self._plain_terms(_full_precision(output), target, sample_weight, adjust)
        if not isinstance(output, OccamOutput):
            raise TypeError(
                f"OccamLoss takes what an OccamNet returns, not {type(output).__name__}. "
                "Pass model(images) as it is."
            )
        logits = _full_precision(output.exit_logits)
        gate_logits = _full_precision(output.gate_logits)
        labels = self._labels(target, logits[:, 0])
        rows, num_exits = gate_logits.shape

        label_scores = labels.score(logits.detach().softmax(dim=2).transpose(1, 2))
        right = logits.argmax(dim=2) == labels.classes[:, None]
        taus = self._taus(num_exits, index is not None, logits.device)
        # Even with an empty batch, since the other ranks wait for this one.
        leave = None if index is None else self.record(index, right, labels, taus, logits.shape[2])
        losses = self._exit_losses(logits, labels, adjust)
        if rows == 0:
            return dict.fromkeys(("output", "cam", "gate"), logits.sum() + gate_logits.sum())
        beta = torch.full_like(taus, self.beta)
        if leave is None:
            leave = quantile_targets(right, label_scores, labels, taus)
            if self.tau_0 is None:
                leave = harmless_targets(leave, right, logits, labels)
                beta[1:] = 0  # weighting up the rare stays would hold back every doubtful image

        weights = exit_weights(
            label_scores,
            gate_logits,
            labels,
            gamma=self.gamma,
            offset=self.weight_offset,
            eps=self.weight_eps,
        )
        cam = torch.zeros_like(losses)
        if self.cam_weight:  # at many classes the maps are most of the loss's work
            cam = torch.stack([suppression(output, j, labels) for j in range(num_exits)], dim=1)
        gate = balanced_gate_loss(gate_logits, leave, labels, beta)
        return {
            "output": self._weighted_mean((weights * losses).sum(dim=1), labels, sample_weight),
            "cam": self.cam_weight * labels.mean(cam),
            "gate": self.gate_weight * labels.mean(gate),
        }

    def _taus(self, num_exits: int, recorded: bool, device: torch.device) -> Tensor:
        default = _PAPER_TAU_0 if recorded else _TAU_0
        first = default if self.tau_0 is None else self.tau_0
        return (first + self.tau_step * torch.arange(num_exits, device=device)).clamp(
            0, self.tau_max
        )

    def _labels(self, target: Tensor, logits: Tensor) -> Labels:
        labels = read_labels(target, logits, self.ignore_index)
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
            raise ValueError(f"Expected logits of shape (B, C), not {tuple(logits.shape)}.")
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
            if losses.shape != labels.counted.shape:
                raise ValueError(
                    "criterion must give one loss for each sample. Build it with reduction='none'."
                )
            return losses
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
        if self.weight is None or labels.soft:  # as in torch, soft targets divide by the count
            return labels.mean(losses)
        total = labels.only_counted(self.weight.to(losses)[labels.target]).sum()
        return labels.only_counted(losses).sum() / total.where(total > 0, 1)


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
