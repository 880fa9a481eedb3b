"""Run a cascade's original beside it, on the same images."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from occamnets._common.batches import images_and_labels
from occamnets.evaluation.outcomes import Outcomes, outcomes_of, plain_outcomes
from occamnets.serve.cascade import Cascade
from occamnets.serve.engine import by_thresholds
from occamnets.tune.timer import time_in_turn


class Contest(NamedTuple):
    outcomes: Outcomes  # the original's
    seconds: float  # for an image, as is the next
    cascade_seconds: float
    verdict: str


def outcomes_and_contest(
    model: nn.Module, batches: Iterable[Any]
) -> tuple[Outcomes, Contest | None]:
    """Reads the batches once. Only a cascade that has its original gives a contest."""
    if not isinstance(model, Cascade) or (original := model.original()) is None:
        return outcomes_of(model, batches), None
    parts: list[Outcomes] = []
    logits: dict[Cascade, Tensor] = {}
    seconds: dict[Cascade, float] = defaultdict(float)

    def run(router: Cascade, images: Tensor) -> None:
        """Past the audit, which is for images in service."""
        logits[router] = router.engine.route(images, by_thresholds(router.thresholds)).logits

    def timing() -> Iterator[tuple[Tensor, Any]]:
        for images, labels in map(images_and_labels, batches):
            yield images, labels
            if len(images):
                runs = {router: partial(run, router, images) for router in (original, model)}
                times = time_in_turn(
                    runs, model.engine.device, warmup=int(not parts), repeats=1, progress=False
                )
                for router, each in times.items():
                    seconds[router] += each
                parts.append(plain_outcomes(logits[original], labels))

    outcomes = outcomes_of(model, timing())
    images = len(outcomes.labels)
    return outcomes, Contest(
        Outcomes.join(parts),
        seconds[original] / images,
        seconds[model] / images,
        model.report.verdict,
    )
