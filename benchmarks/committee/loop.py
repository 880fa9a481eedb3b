"""LWBC as a loop over members: the baseline for speed, and the tests' reference."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets.debias import LWBC


class MemberLoop:
    """Starts from the weights, subsets and seed of an `LWBC` that has not been fitted."""

    def __init__(self, start: LWBC, fused: bool = False) -> None:
        self.settings, self.subsets = start.settings, start._subsets
        self.features, self.labels = start._features, start._labels
        self.generator = start._generator.clone_state()
        self.members = list(map(_layers, start._committee.first, start._committee.second))
        self.main = _layers(start.classifier.first[0], start.classifier.second[0])
        self.main_optimizer, self.committee_optimizer = (
            torch.optim.Adam(module.parameters(), self.settings.lr, fused=fused)
            for module in (self.main, nn.ModuleList(self.members))
        )

    def fit(self) -> "MemberLoop":
        for epoch in range(self.settings.epochs):
            order = torch.randperm(len(self.labels), generator=self.generator)
            for rows in order.split(self.settings.batch_size):
                self.step(rows, epoch - self.settings.warmup_epochs)
        return self

    def step(self, rows: Tensor, since_warmup: int) -> None:
        settings, subsets = self.settings, self.subsets[:, rows]
        if since_warmup < 0 and not subsets.any():
            return
        x, y = F.normalize(self.features[rows]), self.labels[rows]
        logits = [settings.scale * member(x) for member in self.members]
        if since_warmup >= 0:
            share_right = sum(z.argmax(dim=1) == y for z in logits) / len(logits)
            each = F.cross_entropy(settings.scale * self.main(x), y, reduction="none")
            _descend(self.main_optimizer, (each / (share_right + settings.alpha)).mean())
        loss = sum(
            F.cross_entropy(z[own], y[own], reduction="sum") / max(int(own.sum()), 1)
            for z, own in zip(logits, subsets, strict=True)
        )
        if since_warmup >= 1:
            tau, share = settings.temperature, settings.distillation
            taught = (settings.scale * self.main(x).detach() / tau).softmax(dim=1)
            divergence = sum(
                F.kl_div((z[~own] / tau).log_softmax(dim=1), taught[~own], reduction="sum")
                for z, own in zip(logits, subsets, strict=True)
            )
            loss = (1 - share) * loss + share * tau**2 * divergence / taught.numel()
        _descend(self.committee_optimizer, loss)


def _layers(first: Tensor, second: Tensor) -> nn.Module:
    layers = [nn.Linear(*weight.shape[::-1], bias=False) for weight in (first, second)]
    for layer, weight in zip(layers, (first, second), strict=True):
        layer.load_state_dict({"weight": weight})
    return nn.Sequential(layers[0], nn.ReLU(), layers[1])


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
