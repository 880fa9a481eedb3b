"""Train a model's small passes to answer as it does at full size, within a time budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.display import with_progress
from occamnets._common.probe import placement, probing
from occamnets.serve.passes import Classifier, Resize

_ROWS = 16
_ANSWERING_SHARE = 1 / 3  # of the time, at most
_MOST_EPOCHS = 20
_RATE = 1e-3  # Adam's at its peak, as a share of each tensor's typical weight
_WARM_UP = 0.1
_SHIFT = 1 / 16  # of the side. Any flip or crop could change what the original would answer.


class Teacher:
    """Teaches on as many of `images` as `model` answers in a third of the `seconds`.

    Attributes:
        used: those images, once it has taught.
        spent: seconds, on answering and teaching.
    """

    def __init__(self, model: nn.Module, images: Tensor, seconds: float, progress: bool) -> None:
        self._model, self._images, self._seconds, self._progress = model, images, seconds, progress
        self._answers: list[Tensor] = []
        self.used, self.spent = images[:0], 0.0

    @torch.inference_mode(False)
    def teach(self, student: nn.Module, resize: Resize, share: float) -> int:
        """For that share of the time that is left, or less. Returns the number of steps taken.

        `student` ends in float32.
        """
        if not self._answers:
            self._ask()
        start, seconds = perf_counter(), share * (self._seconds - self.spent)
        device = placement(student)[0]
        resize = resize.to(device, torch.float32)
        weights = [each.requires_grad_() for each in student.float().parameters()]
        peaks = [_RATE * float(each.detach().square().mean().sqrt()) for each in weights]
        optimizer = torch.optim.Adam([{"params": each} for each in weights], fused=True)
        generator = torch.Generator().manual_seed(0)
        steps = _MOST_EPOCHS * math.ceil(len(self.used) / _ROWS)
        title = f"Teaching for up to {max(seconds, 0):.0f} s"
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            for step in with_progress(range(steps), title, self._progress):
                done = max((step + 0.5) / steps, (perf_counter() - start) / max(seconds, 1e-9))
                if done >= 1:
                    steps = step
                    break
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                rows = torch.randperm(len(self.used), generator=generator, device="cpu")[:_ROWS]
                images = resize(_shifted(self.used[rows].to(device).float(), generator))
                self._loss(_answer(student, images), rows).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.spent += perf_counter() - start
        return steps

    def _ask(self) -> None:
        start, answers, model = perf_counter(), [], self._model
        batches = with_progress(self._images.split(_ROWS), "Asking the original", self._progress)
        with probing(model):
            for rows in batches:
                found = _answer(Classifier(model), rows.to(*placement(model), copy=True))
                answers.append([each.float().cpu() for each in found])
                if perf_counter() - start > _ANSWERING_SHARE * self._seconds:
                    break
        self._answers = [torch.cat(each) for each in zip(*answers, strict=True)]
        self.used, self.spent = self._images[: len(self._answers[0])], perf_counter() - start

    def _loss(self, answers: Sequence[Tensor], rows: Tensor) -> Tensor:
        """Directions alone count. Under a squared error or a cross-entropy, a CNN learns first to
        shrink its features, and ends worse than it began.
        """
        pairs = zip(answers, self._answers, strict=True)
        return -torch.stack([F.cosine_similarity(a, b[rows].to(a)).mean() for a, b in pairs]).sum()


def _answer(classifier: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The centred logits, and the vectors that the last linear layer read, or else the logits."""
    read: dict[int, Tensor] = {}  # by their number of axes
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: read.update({t.ndim: t for t in inputs}))
        for layer in classifier.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        logits = classifier(images)
    finally:
        for hook in hooks:
            hook.remove()
    return logits - logits.mean(dim=1, keepdim=True), read.get(2, logits)


def _shifted(images: Tensor, generator: torch.Generator) -> Tensor:
    most = round(_SHIFT * min(images.shape[2:]))
    shifts = torch.randint(-most, most + 1, (len(images), 2), generator=generator, device="cpu")
    pairs = zip(images, shifts.tolist(), strict=True)
    return torch.stack([image.roll(shift, dims=(1, 2)) for image, shift in pairs])
