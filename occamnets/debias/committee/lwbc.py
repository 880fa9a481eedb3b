"""Train the committee and the main classifier together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.labels import IGNORED, read_classes
from occamnets._common.progress import with_progress
from occamnets.debias.committee import losses
from occamnets.debias.committee.consensus import Consensus
from occamnets.debias.committee.heads import Head, Heads
from occamnets.debias.committee.recipes import settings_for

_DRAWS_FOR_EACH_CLASS = 10


class LWBC:
    """Debias a classifier on frozen features, with no group labels.

    ```python
    lwbc = debias.LWBC(features, labels, recipe="bar", epochs=30).fit()
    logits = lwbc.classifier(new_features)
    weights = lwbc.consensus.weights
    ```

    Each member of a committee learns from a small subset, and so takes the shortcuts. The samples
    that few members get right count for more in the main classifier's loss.

    Args:
        features: `(N, width)`, as from `extract_features`. Training runs on their device.
        labels: `(N,)` classes, from 0.
        recipe: "default", or the paper's "celeba", "bar", "nico" or "imagenet9".
        num_classes: by default, up to the highest label.
        classes: their names, for messages. They also give `num_classes`.
        seed: decides the subsets, the first weights and the batches.
        settings: in place of the recipe's: `members`, `draws`, `bootstrap`, `alpha`,
            `distillation`, `temperature`, `scale`, `lr`, `batch_size`, `warmup_epochs`, `epochs`.
    """

    classifier: Head
    """The main classifier, from features to logits."""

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
        num_classes = num_classes or len(classes) or None
        self._features, self._labels = _checked(features, labels, num_classes)
        count = num_classes or int(self._labels.max()) + 1
        self._consensus: Consensus | None = None
        self._generator = torch.Generator().manual_seed(seed)
        self._subsets = self._draw_subsets(
            self.settings.draws or _DRAWS_FOR_EACH_CLASS * count, classes
        )
        shape = (features.shape[1], count, self.settings.scale, self._generator)
        self.classifier = Head(*shape).to(features.device)
        self._committee = Heads(self.settings.members, *shape).to(features.device)
        self._main_optimizer, self._committee_optimizer = (
            torch.optim.Adam(heads.parameters(), self.settings.lr, fused=True)
            for heads in (self.classifier, self._committee)
        )

    @property
    def consensus(self) -> Consensus:
        """The committee's verdict on each sample at the end of the warm-up."""
        if self._consensus is None:
            raise RuntimeError("The committee has not voted yet. Call fit() first.")
        return self._consensus

    def fit(
        self, score: Callable[[nn.Module], float] | None = None, *, progress: bool = False
    ) -> LWBC:
        """Keeps the last epoch's classifier, or the last that `score(classifier)` rates highest."""
        if self._consensus is not None:
            raise RuntimeError("This LWBC is already trained. Make another to train again.")
        best, kept = -torch.inf, None
        for epoch in with_progress(range(self.settings.epochs), "Epochs", show=progress):
            if epoch == self.settings.warmup_epochs:
                self._consensus = self._vote()
            self._train_epoch(epoch)
            if score and epoch >= self.settings.warmup_epochs:
                with torch.no_grad():
                    if (latest := score(self.classifier)) >= best:
                        best, kept = latest, deepcopy(self.classifier.state_dict())
        if kept:
            self.classifier.load_state_dict(kept)
        return self

    def _draw_subsets(self, draws: int, classes: Sequence[str]) -> Tensor:
        """`(members, N)` on the CPU: whether each sample was drawn, with replacement."""
        members, labels = self.settings.members, self._labels.cpu()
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
    def _train_epoch(self, epoch: int) -> None:
        settings = self.settings
        order = torch.randperm(len(self._labels), generator=self._generator)
        for rows in order.split(settings.batch_size):
            if epoch < settings.warmup_epochs:
                self._warm_up(rows[self._subsets[:, rows].any(dim=0)])
            else:
                self._step(rows, distil=epoch > settings.warmup_epochs)

    def _warm_up(self, rows: Tensor) -> None:
        if len(rows):
            features, labels, own = self._batch(rows)
            loss = losses.cross_entropy(self._committee(features), labels, own)
            _descend(self._committee_optimizer, loss)

    def _step(self, rows: Tensor, distil: bool) -> None:
        settings, (features, labels, own) = self.settings, self._batch(rows)
        logits = self._committee(features)
        right = losses.count_right(logits, labels)
        weights = losses.sample_weights(right, settings.members, settings.alpha)
        each = F.cross_entropy(self.classifier(features), labels, reduction="none")
        _descend(self._main_optimizer, (weights * each).mean())

        loss = losses.cross_entropy(logits, labels, own)
        if distil and settings.distillation:
            with torch.no_grad():
                teacher = self.classifier(features)
            others = ~own if settings.bootstrap else own
            taught = losses.distillation(logits, teacher, others, settings.temperature)
            loss = loss.lerp(taught, settings.distillation)
        _descend(self._committee_optimizer, loss)

    def _batch(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        device = self._features.device
        own = self._subsets[:, rows].to(device, non_blocking=device.type == "cuda")
        rows = rows.to(device, non_blocking=device.type == "cuda")
        return self._features[rows], self._labels[rows], own

    @torch.no_grad()
    def _vote(self) -> Consensus:
        size = self.settings.batch_size
        batches = zip(self._features.split(size), self._labels.split(size), strict=True)
        right = torch.cat([losses.count_right(self._committee(x), y) for x, y in batches])
        return Consensus(right.cpu(), self.settings.members, self.settings.alpha)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _checked(features: Tensor, labels: Tensor, num_classes: int | None) -> tuple[Tensor, Tensor]:
    if not isinstance(features, Tensor) or features.ndim != 2 or not features.numel():
        raise ValueError("features must be a tensor with a row for each sample: (N, width).")
    if not features.isfinite().all():
        raise ValueError("The features hold NaN or infinity. Check the backbone and its input.")
    labels = read_classes(labels, len(features), num_classes or None)
    if (labels == IGNORED).any():
        raise ValueError("LWBC needs a label for every sample. Leave out the ignored ones.")
    return features.detach().float(), labels.to(features.device)
