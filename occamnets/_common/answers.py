"""What a row of logits answers, how sure it is, and at which exit an image leaves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

NEVER = 2.0  # the threshold of an exit that is shut


def full_precision(tensor: Tensor) -> Tensor:
    """Cast a tensor to float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def class_count(num_logits: int) -> int:
    """The number of classes that this many logits tell apart. One logit tells no from yes."""
    return 2 if num_logits == 1 else num_logits


def class_logits(logits: Tensor, dim: int = -1) -> Tensor:
    """A logit for each class. A single logit z is two that are z apart, whose softmax is sigmoid.

    They are -z/2 and z/2, not 0 and z, so that "no" has a class map too.
    """
    return torch.cat([-logits, logits], dim) / 2 if logits.shape[dim] == 1 else logits


def top_class(logits: Tensor) -> Tensor:
    """The class that each row of `(..., C)` logits answers."""
    return class_logits(logits).argmax(dim=-1)


def probabilities(logits: Tensor) -> Tensor:
    """Each class's probability from `(..., C)` logits, in at least float32."""
    return class_logits(full_precision(logits)).softmax(dim=-1)


def log_probabilities(logits: Tensor) -> Tensor:
    return class_logits(full_precision(logits)).log_softmax(dim=-1)


def margin_logit(logits: Tensor) -> Tensor:
    """The log of the margin. Its sigmoid, margin / (1 + margin), saturates less than a softmax."""
    return margin_of(logits.detach()).clamp(min=1e-4).log()


def margin_of(logits: Tensor) -> Tensor:
    """By how much the top logit is above the next, along the last axis."""
    top = class_logits(logits).topk(2, dim=-1).values
    return top[..., 0] - top[..., 1]


def likeliest(logits: Tensor, classes: Sequence[str], count: int) -> list[list[tuple[str, Any]]]:
    """For each row, its `count` likeliest classes in order, with their rounded probabilities."""
    # A stable sort breaks ties as argmax does, and topk does not.
    ranked = probabilities(logits).sort(dim=1, descending=True, stable=True)
    rows = zip(*(each[:, :count].tolist() for each in ranked), strict=True)
    return [[(classes[n], round(p, 4)) for p, n in zip(*row, strict=True)] for row in rows]


def gate_probability(gate_logits: Tensor) -> Tensor:
    """In float32, because a bfloat16 sigmoid is 1.0 from a logit of 6.3."""
    return gate_logits.float().sigmoid()


def goes_on(probability: Tensor, threshold: Tensor | float) -> Tensor:
    return ~(probability >= threshold)  # and not `<`, so that NaN goes on


def choose_exits(gate_logits: Tensor, thresholds: Tensor) -> Tensor:
    return exits_taken(gate_probability(gate_logits), thresholds)


def exits_taken(probability: Tensor, thresholds: Tensor) -> Tensor:
    """For each row, the first exit after exit 0 whose gate meets its threshold, else the last."""
    return 1 + first_met(probability[:, 1:], thresholds[1:])


def first_met(probability: Tensor, thresholds: Tensor) -> Tensor:
    """Along the last axis, the position of the first threshold that is met, else the last."""
    met = probability[..., :-1] >= thresholds[..., :-1]
    return (met.long().cumsum(dim=-1) == 0).sum(dim=-1)


def exit_rates(exits: Tensor, num_exits: int) -> tuple[float, ...]:
    """The share of rows that left at each exit."""
    counts = torch.bincount(exits, minlength=num_exits).tolist()
    return tuple(count / max(len(exits), 1) for count in counts)


def as_thresholds(values: Sequence[float] | Tensor | float, num_exits: int) -> Tensor:
    thresholds = torch.as_tensor(values, dtype=torch.float32, device="cpu")
    if thresholds.shape not in ((), (num_exits,)) or thresholds.isnan().any():
        raise ValueError(
            f"thresholds must be one number, or one for each of the {num_exits} exits (the "
            f"first and last are ignored; 2.0 means never), not {thresholds.tolist()}."
        )
    return thresholds.expand(num_exits)
