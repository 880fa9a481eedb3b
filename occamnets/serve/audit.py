"""See in service whether a cascade still behaves as it did on its calibration images."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import top_class
from occamnets._common.display import Table, percent
from occamnets.risk.observations import Interval, share_interval
from occamnets.serve.engine import Prediction
from occamnets.serve.results import Report

# Pixels are on another scale if their range, over the calibrated one, is beyond these.
_TOO_WIDE, _TOO_NARROW = 4, 0.5
_IMAGES_TO_FILL_RANGE = 32
_NO_RANGE = (math.inf, -math.inf)


class Drawn(NamedTuple):
    rows: Tensor
    images: Tensor  # a copy, since the source may reuse its buffer before the answers are ready
    extremes: tuple[Tensor, ...]  # of the whole batch, unless we scale it ourselves


def check_share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"audit is a share from 0 to 1, not {share}: 0.01 is one answer in 100.")
    return share


class Audit:
    """Sends a share of the early answers to the last step too, and counts who answered.

    It needs no labels, and changes no answer. While `share` is 0 it counts nothing.
    """

    # Defaults for pickles that lack them.
    pixel_range: Interval = _NO_RANGE
    calibrated_pixel_range: Interval | None = None

    def __init__(self, report: Report) -> None:
        self.share = 0.0
        self.calibrated_exit_rates = tuple(step.share for step in report.steps)
        self.calibrated_pixel_range = report.pixel_range
        self._calibrated = report.early_agreeing, report.early_answers
        self._generator = torch.Generator().manual_seed(0)
        self._lock = threading.Lock()
        self.reset()

    @property
    def share(self) -> float:
        """The share of the early answers that are checked. Set it at any time."""
        return self._share

    @share.setter
    def share(self, share: float) -> None:
        self._share = check_share(share)

    def reset(self) -> None:
        """Forget the images so far, to watch a new period."""
        with self._lock:
            self._answered = [0] * len(self.calibrated_exit_rates)
            self.checked = self._agreeing = 0
            self.pixel_range = _NO_RANGE

    @property
    def images(self) -> int:
        return sum(self._answered)

    @property
    def exit_rates(self) -> tuple[float, ...]:
        return tuple(count / max(self.images, 1) for count in self._answered)

    @property
    def agreement(self) -> float | None:
        """The share of the checked answers that the last step agrees with."""
        return self._agreeing / self.checked if self.checked else None

    @property
    def calibrated_agreement(self) -> float | None:
        agreeing, early = self._calibrated
        return agreeing / early if early else None

    @property
    def holds(self) -> bool:
        """False once agreement is lower than chance explains, or pixels are on another scale."""
        agrees = self._interval[1] >= share_interval(*self._calibrated)[0]
        return agrees and not self._wrong_scale()

    def _wrong_scale(self) -> str | None:
        """Describe any mismatch in pixel scale. Every step may then agree on a wrong answer."""
        if self.calibrated_pixel_range is None or self.pixel_range == _NO_RANGE:
            return None
        (low, high), (least, most) = self.pixel_range, self.calibrated_pixel_range
        wide = max(high, most) - min(low, least) > _TOO_WIDE * (most - least)
        narrow = high - low < _TOO_NARROW * (most - least) and self.images >= _IMAGES_TO_FILL_RANGE
        if not (wide or narrow):
            return None
        return (
            f"The pixels run from {low:.3g} to {high:.3g}, and the calibration's ran from "
            f"{least:.3g} to {most:.3g}. Scale and normalise the images as those were."
        )

    @property
    def _interval(self) -> Interval:
        return share_interval(self._agreeing, self.checked)

    def draw(self, images: Tensor) -> Drawn | None:
        """Before routing, pick at random the rows to check if they leave early."""
        if not self.share:
            return None
        with self._lock:
            chances = torch.rand(len(images), generator=self._generator, device="cpu")
        rows = (chances < self.share).nonzero()[:, 0]
        images = images.detach()
        extremes = tuple(images.aminmax()) if images.is_floating_point() and len(images) else ()
        return Drawn(rows, images[rows], extremes)

    def record(
        self, prediction: Prediction, drawn: Drawn | None, last_step: Callable[[Tensor], Tensor]
    ) -> None:
        if drawn is None:
            return
        exits, agreeing = prediction.exit.cpu(), 0
        early = exits[drawn.rows] < len(self._answered) - 1
        if early.any():
            answers = top_class(prediction.logits[drawn.rows[early]])
            agreeing = int((answers == last_step(drawn.images[early])).sum())
        counts = exits.bincount(minlength=len(self._answered)).tolist()
        self._count(counts, int(early.sum()), agreeing, [*map(float, drawn.extremes)] or _NO_RANGE)

    def add(self, other: Audit) -> None:
        """Count what the same cascade's audit saw in another process."""
        self._count(other._answered, other.checked, other._agreeing, other.pixel_range)

    def _count(
        self, answered: list[int], checked: int, agreeing: int, pixels: Sequence[float]
    ) -> None:
        with self._lock:
            self._answered = [sum(pair) for pair in zip(self._answered, answered, strict=True)]
            self.checked += checked
            self._agreeing += agreeing
            low, high = self.pixel_range
            self.pixel_range = min(low, pixels[0]), max(high, pixels[1])

    def to_dict(self) -> dict[str, Any]:
        names = ["share", "images", "checked", "holds", "agreement", "calibrated_agreement"]
        names += ["exit_rates", "calibrated_exit_rates"]
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        if not self.images:
            return "No image has been audited." + " Try audit.share = 0.01." * (not self.share)
        pairs = zip(self.exit_rates, self.calibrated_exit_rates, strict=True)
        rates = {f"answered by step {step}": pair for step, pair in enumerate(pairs)}
        shares = {**rates, "early answers that agree": (self.agreement, self.calibrated_agreement)}
        rows = [(name, *map(percent, pair)) for name, pair in shares.items()]
        table = Table((f"{self.images:,} images", "in service", "calibrated"), rows)
        return f"{table}\n\n{self._wrong_scale() or self._verdict()}"

    def _verdict(self) -> str:
        if not self.checked:
            return "No early answer has been checked."
        low, high = self._interval
        found = (
            f"{self.checked:,} early answer(s) were checked against the last step. The 95% "
            f"interval of their agreement is {low:.1%} to {high:.1%}."
        )
        if self.holds:
            return f"{found} That is consistent with the calibration set."
        return f"{found} That is too low. Run speed_up again, on recent images."

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
