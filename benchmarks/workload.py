"""An untrained OccamNet and noise images, with thresholds that give chosen exit rates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import timm
import torch
from torch import Tensor, nn

import occamnets

Run = Callable[[], object]


@dataclass
class Workload:
    name: str
    plain: nn.Module
    images: Tensor

    @classmethod
    def of(cls, name: str, count: int, device: str = "cpu", size: int = 224) -> "Workload":
        torch.manual_seed(0)
        # Unlike each other in colour, so that untrained gates can tell them apart.
        images = torch.randn(count, 3, size, size) + torch.randn(count, 3, 1, 1)
        plain, images = timm.create_model(name).to(device), images.to(device)
        _set_statistics(plain, images[:4])
        return cls(name, plain, images)

    @torch.no_grad()
    def wrap(self, **options: object) -> occamnets.OccamNet:
        model = occamnets.wrap(self.plain, example_input=self.images, **options).eval()
        gate_logits = model.forward_exits(self.images[:8]).gate_logits
        for head, logits in zip(model.exits, gate_logits.T, strict=True):
            head.gate[-1].bias.sub_(logits.mean()).div_(logits.std())
            head.gate[-1].weight.div_(logits.std())
        model.thresholds.fill_(0.5)
        return model


@torch.no_grad()
def gate_probabilities(model: occamnets.OccamNet, images: Tensor) -> list[Tensor]:
    """At exits 1 to E - 1."""
    return list(model.forward_exits(images).gate_logits[:, 1:].sigmoid().cpu().T)


def thresholds_for(probabilities: list[Tensor], rates: Sequence[float]) -> list[float]:
    thresholds, staying = [2.0], torch.ones(len(probabilities[0]), dtype=torch.bool)
    for probability, gone in zip(probabilities[:-1], accumulate(rates), strict=False):
        leaving = max(0, round(gone * len(staying)) - int((~staying).sum()))
        ranked = [1.0, *probability[staying].sort(descending=True).values.tolist(), 0.0]
        thresholds.append((ranked[leaving] + ranked[leaving + 1]) / 2 if leaving else 1.0)
        staying &= probability < thresholds[-1]
    return [*thresholds, 2.0]


def ideal_over_plain(timed: occamnets.Benchmark, rates: Sequence[float]) -> float:
    """The time that the steps alone take at these exit rates, over the optimised plain model's."""
    ideal = sum(sum(rates[exit:]) * each for exit, each in enumerate(timed.step_seconds))
    return ideal / timed.seconds["optimized"]


def over(batches: Sequence[Tensor], function: Callable[[Tensor], object]) -> Run:
    return lambda: [function(batch) for batch in batches]


@torch.no_grad()
def _set_statistics(model: nn.Module, images: Tensor) -> None:
    """With the initial ones, the features of a deep model fade to nothing."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(images)
    model.eval()
