"""What the user's own model answers on a sample, to hold every pass against."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from occamnets._common.probe import agree, model_name, placement, probing
from occamnets.serve.passes import Classifier
from occamnets.tune.observations import check_finite

_ROWS = 8


class Reference:
    """Calls `model` itself, and no copy. It must be a classifier that treats images separately."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self._name = model_name(model)

        def call(rows: Tensor) -> Tensor:
            return Classifier(model)(rows.to(*placement(model), copy=True))

        with probing(model), torch.compiler.set_stance("force_eager"):
            try:
                logits, alone = torch.cat([*map(call, images.split(_ROWS))]), call(images[1:2])
            except (RuntimeError, AssertionError, TypeError) as error:
                raise ValueError(
                    f"{self._name} does not run on images of shape {tuple(images.shape[1:])}: "
                    f"{error}\nPrepare the batches as the model takes them."
                ) from error
        check_finite(logits)
        self._logits, self.num_classes = logits.float(), logits.shape[1]
        # Accelerate's mixed precision rounds to 16 bits within, and returns float32.
        self._rounding = torch.bfloat16 if hasattr(model, "_original_forward") else logits.dtype
        if not agree(alone, logits[1:2].to(self._rounding)):
            raise ValueError(
                f"In eval mode, {self._name}'s answer for an image is random or depends on "
                "the rest of its batch, as with BatchNorm that tracks no running statistics. A "
                "cascade regroups images, so give it a model that treats them separately."
            )

    def distance(self, logits: Tensor) -> float:
        """Between the probabilities: the mean total variation."""
        return float((logits.softmax(dim=1) - self._logits.softmax(dim=1)).abs().sum(1).mean() / 2)

    def check(self, logits: Tensor) -> None:
        """That these are the model's. One image may differ, as where it lies at a threshold."""
        rows = (logits - self._logits).norm(dim=1).argsort()[:-1]
        if not agree(logits[rows], self._logits[rows].to(self._rounding)):
            raise ValueError(
                f"On your images, a copy of {self._name} does not give the model's own logits. "
                "Make its forward depend only on its input and its own modules, and not on hooks "
                "or state that are kept elsewhere."
            )
