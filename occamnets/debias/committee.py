"""Learning with a biased committee (Kim et al., 2022), on a frozen backbone's features."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import top_class
from occamnets._common.display import with_progress
from occamnets._common.inputs import IGNORED, read_classes


class LWBC:
    """Debias a classifier on frozen features with a biased committee (Kim et al., 2022).

    ```python
    lwbc = debias.LWBC(features, labels, recipe="bar", epochs=30).fit()
    logits = lwbc.classifier(new_features)
    weights = lwbc.consensus.weights
    ```

    Each member of the committee learns from a small subset, and so relies on shortcuts. The samples
    that few members get right are weighted up in the loss of the main `classifier`. No group labels
    are needed.

    Args:
        features: `(N, width)` features, as from `extract_features`. Training runs on their device.
        labels: `(N,)` classes, numbered from 0.
        recipe: `"default"`, or the paper's `"celeba"`, `"bar"`, `"nico"` or `"imagenet9"`.
        num_classes: By default, the highest label plus one.
        classes: The class names, for messages. They also give `num_classes`.
        seed: The seed for the subsets, the initial weights and the batches.
        **settings: Overrides of the recipe's `members`, `draws`, `bootstrap`, `alpha`,
            `distillation`, `temperature`, `scale`, `lr`, `batch_size`, `warmup_epochs` or `epochs`.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        *,
        recipe: str = "default",
        num_classes: int | None = None,
        classes: Sequence[str] = (),
        seed: int = 0,
        **settings: Any,
    ) -> None:
        self.settings = settings_for(recipe, **settings)
        if not isinstance(features, Tensor) or features.ndim != 2 or not features.numel():
            raise ValueError("features must be a tensor with a row for each sample: (N, width).")
        if not features.isfinite().all():
            raise ValueError("The features hold NaN or infinity. Check the backbone and its input.")
        num_classes = num_classes or len(classes) or None
        labels = read_classes(labels, len(features), num_classes)
        if (labels == IGNORED).any():
            raise ValueError("LWBC needs a label for every sample. Leave out the ignored ones.")
        num_classes = num_classes or int(labels.max()) + 1

        self._features, self._labels = features.detach().float(), labels.to(features.device)
        self._consensus: Consensus | None = None
        self._generator = torch.Generator().manual_seed(seed)
        self._subsets = self._draw_subsets(labels, num_classes, classes)
        shape = (features.shape[1], num_classes, self.settings.scale, self._generator)
        self.classifier = Head(*shape).to(features.device)
        self._committee = Heads(self.settings.members, *shape).to(features.device)
        self._main_optimizer, self._committee_optimizer = (
            torch.optim.Adam(heads.parameters(), self.settings.lr, fused=True)
            for heads in (self.classifier, self._committee)
        )

    @property
    def consensus(self) -> Consensus:
        """How the committee voted on each sample at the end of the warm-up."""
        if self._consensus is None:
            raise RuntimeError("The committee has not voted yet. Call fit() first.")
        return self._consensus

    def fit(
        self, score: Callable[[nn.Module], float] | None = None, *, progress: bool = False
    ) -> LWBC:
        """Train the committee and the main classifier. Returns `self`.

        Args:
            score: Rates the classifier after each epoch, to keep the best. By default the last is
                kept.
            progress: Show a progress bar.
        """
        if self._consensus is not None:
            raise RuntimeError("This LWBC is already trained. Make another to train again.")
        best, kept = -torch.inf, None
        for epoch in with_progress(range(self.settings.epochs), "Epochs", show=progress):
            if epoch == self.settings.warmup_epochs:
                self._consensus = self._vote()
            order = torch.randperm(len(self._labels), generator=self._generator)
            for rows in order.split(self.settings.batch_size):
                self._step(rows, epoch - self.settings.warmup_epochs)
            if score and epoch >= self.settings.warmup_epochs:
                with torch.no_grad():
                    if (latest := score(self.classifier)) >= best:
                        best, kept = latest, deepcopy(self.classifier.state_dict())
        if kept:
            self.classifier.load_state_dict(kept)
        return self

    def _draw_subsets(self, labels: Tensor, num_classes: int, classes: Sequence[str]) -> Tensor:
        """Draw each member's samples with replacement, as a `(members, N)` mask on the CPU."""
        members, draws = self.settings.members, self.settings.draws or 10 * num_classes
        drawn = torch.randint(len(labels), (members, draws), generator=self._generator)
        subsets = torch.full((members, len(labels)), not self.settings.bootstrap)
        subsets.scatter_(1, drawn, True)
        if unseen := sorted({*labels.tolist()} - {*labels[subsets.any(dim=0)].tolist()}):
            named = [classes[i] for i in unseen] if classes else f"numbered {unseen}"
            warnings.warn(
                f"No member drew a sample of the classes {named}, so all of their "
                "samples count as hard. Raise the draws or the members.",
                stacklevel=3,
            )
        return subsets

    @torch.enable_grad()
    def _step(self, rows: Tensor, since_warmup: int) -> None:
        """Train the members on their own samples and, after the warm-up, the main classifier."""
        settings, device = self.settings, self._features.device
        if since_warmup < 0 and not len(rows := rows[self._subsets[:, rows].any(dim=0)]):
            return
        own = self._subsets[:, rows].to(device, non_blocking=device.type == "cuda")
        rows = rows.to(device, non_blocking=device.type == "cuda")
        features, labels = self._features[rows], self._labels[rows]
        logits = self._committee(features)
        if since_warmup >= 0:
            share_right = (top_class(logits) == labels).sum(dim=0) / settings.members
            weights = 1 / (share_right + settings.alpha)
            losses = F.cross_entropy(self.classifier(features), labels, reduction="none")
            _descend(self._main_optimizer, (weights * losses).mean())

        losses = F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none")
        loss = ((losses * own).sum(dim=1) / own.sum(dim=1).clamp(min=1)).sum()
        if since_warmup > 0 and settings.distillation:
            teacher = self.classifier(features).detach()
            others = ~own if settings.bootstrap else own
            distilled = _distillation_loss(logits, teacher, others, settings.temperature)
            loss = loss.lerp(distilled, settings.distillation)
        _descend(self._committee_optimizer, loss)

    @torch.no_grad()
    def _vote(self) -> Consensus:
        batches = self._features.split(self.settings.batch_size)
        votes = torch.cat([top_class(self._committee(batch)) for batch in batches], dim=1)
        right = (votes == self._labels).sum(dim=0)
        return Consensus(right.cpu(), self.settings.members, self.settings.alpha)


@dataclass(frozen=True)
class Consensus:
    """How a biased committee voted. Its tensors are `(N,)`, on the CPU, in the samples' order.

    Examples:
        >>> consensus = Consensus(torch.tensor([4, 4, 4, 0]), members=4, alpha=0.5)
        >>> consensus.weights, consensus.groups
        (tensor([0.6667, 0.6667, 0.6667, 2.0000]), tensor([0, 0, 0, 1]))

    Attributes:
        right: For each sample, how many members predicted its label.
        members: The size of the committee.
        alpha: The constant in `weights`, which limits the largest weight.
    """

    right: Tensor
    members: int
    alpha: float

    @property
    def weights(self) -> Tensor:
        """Sample weights of `1 / (right / members + alpha)`, scaled to a mean of 1."""
        weights = 1 / (self.right / self.members + self.alpha)
        return weights / weights.mean()

    @property
    def groups(self) -> Tensor:
        """Groups for `PGI` or `GroupDRO`: 1 where most members are wrong, and otherwise 0."""
        return (2 * self.right < self.members).long()

    def histogram(self, among: Tensor | Sequence[bool] | None = None) -> Tensor:
        """Count the samples, or those in the mask `among`, by how many members got them right."""
        right = self.right if among is None else self.right[self._marks(among)]
        return right.bincount(minlength=self.members + 1)

    def enrichment(self, conflicting: Tensor | Sequence[bool]) -> float:
        """The `conflicting` samples' share of the weight, over their share of the samples."""
        if not (marks := self._marks(conflicting)).any():
            raise ValueError("Enrichment needs at least one sample marked as conflicting.")
        return float(self.weights[marks].mean())

    def _marks(self, marks: Tensor | Sequence[bool]) -> Tensor:
        marks = torch.as_tensor(marks, device="cpu")
        if marks.shape != self.right.shape or (marks.bool() != marks).any():
            raise ValueError(f"Give True or False for each of the {len(self.right):,} samples.")
        return marks.bool()


@dataclass(frozen=True)
class Settings:
    members: int = 30
    draws: int | None = None  # for each member's subset; by default ten times the classes
    bootstrap: bool = True  # else every member has every sample
    alpha: float = 0.02
    distillation: float = 0.6  # the paper's lambda
    temperature: float = 1.0
    scale: float = 64.0
    lr: float = 1e-3
    batch_size: int = 64
    warmup_epochs: int = 3
    epochs: int = 30  # including the warm-up

    def __post_init__(self) -> None:
        for name in ("members", "draws", "alpha", "temperature", "scale", "lr", "batch_size"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        if not 0 <= self.distillation <= 1:
            raise ValueError(f"distillation must be from 0 to 1, not {self.distillation}.")
        if not 0 <= self.warmup_epochs < self.epochs:
            raise ValueError(
                f"The main classifier trains only after {self.warmup_epochs} warm-up epoch(s), so "
                f"{self.epochs} epoch(s) leave it none. Train for more."
            )


RECIPES = {
    "default": Settings(),
    "celeba": Settings(
        members=40, draws=600, temperature=2.5, scale=150, lr=6e-3, batch_size=256, warmup_epochs=5
    ),
    "bar": Settings(draws=60, distillation=0.9, epochs=350),
    "nico": Settings(draws=100, epochs=100),
    "imagenet9": Settings(
        draws=720, scale=180, lr=1e-4, batch_size=128, warmup_epochs=5, epochs=100
    ),
}


def settings_for(recipe: str, **changes: Any) -> Settings:
    if recipe not in RECIPES:
        raise ValueError(f"LWBC has no recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
    known = vars(RECIPES[recipe])
    if unknown := changes.keys() - known:
        raise TypeError(f"LWBC has no setting {min(unknown)!r}. Choose from: {', '.join(known)}.")
    return replace(RECIPES[recipe], **changes)


class Heads(nn.Module):
    """Two-layer classifiers that run as one, from `(B, width)` to `(members, B, classes)`."""

    def __init__(
        self, members: int, width: int, classes: int, scale: float, draw: torch.Generator | None
    ) -> None:
        super().__init__()
        self.scale, hidden = scale, max(width // 2, 1)
        self.first = _initial_weight((members, hidden, width), draw)
        self.second = _initial_weight((members, classes, hidden), draw)

    def forward(self, features: Tensor) -> Tensor:
        # Samples run along the last axis, so that only the small input is copied to transpose it.
        hidden = (self.first.flatten(0, 1) @ F.normalize(features).T.contiguous()).relu_()
        return self.scale * (self.second @ hidden.unflatten(0, self.first.shape[:2])).mT


class Head(Heads):
    """The main classifier, which is a single member and gives `(B, classes)` logits."""

    def __init__(
        self, width: int, classes: int, scale: float, draw: torch.Generator | None = None
    ) -> None:
        super().__init__(1, width, classes, scale, draw)
        self.arguments = {"width": width, "classes": classes, "scale": scale}

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features)[0].contiguous()


class OnFeatures(nn.Module):
    """LWBC's main classifier, on the backbone whose features it learned from."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).flatten(1))


def _initial_weight(shape: tuple[int, ...], draw: torch.Generator | None) -> nn.Parameter:
    bound = shape[-1] ** -0.5  # as in nn.Linear
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound, generator=draw))


def _distillation_loss(logits: Tensor, teacher: Tensor, rows: Tensor, temperature: float) -> Tensor:
    """KL(teacher || member), summed over members and their `rows`, and divided by B and C."""
    # The classes are not on the last axis, so that the members' logits need no transposed copy.
    taught = (teacher.T / temperature).log_softmax(dim=0)
    learned = (logits.mT / temperature).log_softmax(dim=1)
    divergence = (taught.exp() * (taught - learned)).sum(dim=1)
    return temperature**2 * (divergence * rows).sum() / teacher.numel()


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
