"""See in service whether a cascade still behaves as it did on its calibration images."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.intervals import Interval, share_interval
from occamnets._common.table import Table
from occamnets.serve.engine import Prediction

if TYPE_CHECKING:
    from occamnets.tune.report import Report


class Drawn(NamedTuple):
    rows: Tensor
    images: Tensor  # a copy, since the source may reuse its buffer before the answers are ready


def check_share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(f"audit is a share from 0 to 1, not {share}: 0.01 is one answer in 100.")
    return share


class Audit:
    """Sends a share of the early answers to the last step too, and counts who answered.

    It needs no labels, and changes no answer. While `share` is 0 it counts nothing.
    """

    def __init__(self, report: Report, share: float) -> None:
        self.share = share
        self.calibrated_exit_rates = tuple(step.share for step in report.steps)
        self._calibrated = report.early_agreeing, report.early_answers
        self._generator = torch.Generator().manual_seed(0)
        self._lock = threading.Lock()
        self.reset()

    @property
    def share(self) -> float:
        """Of the early answers that are checked. Set it at any time."""
        return self._share

    @share.setter
    def share(self, share: float) -> None:
        self._share = check_share(share)

    def reset(self) -> None:
        """Forget the images so far, to watch a new period."""
        with self._lock:
            self._answered = [0] * len(self.calibrated_exit_rates)
            self.checked = self._agreeing = 0

    @property
    def images(self) -> int:
        return sum(self._answered)

    @property
    def exit_rates(self) -> tuple[float, ...]:
        return tuple(count / max(self.images, 1) for count in self._answered)

    @property
    def agreement(self) -> float | None:
        """Of the early answers that were checked, with the last step."""
        return self._agreeing / self.checked if self.checked else None

    @property
    def calibrated_agreement(self) -> float | None:
        agreeing, early = self._calibrated
        return agreeing / early if early else None

    @property
    def holds(self) -> bool:
        """False once agreement is below the calibrated one by more than chance explains."""
        return self._interval[1] >= share_interval(*self._calibrated)[0]

    @property
    def _interval(self) -> Interval:
        return share_interval(self._agreeing, self.checked)

    def draw(self, images: Tensor) -> Drawn | None:
        """Before routing: the rows to check if they leave early."""
        if not self.share:
            return None
        with self._lock:
            chances = torch.rand(len(images), generator=self._generator, device="cpu")
        rows = (chances < self.share).nonzero()[:, 0]
        return Drawn(rows, images.detach()[rows])

    def record(
        self, prediction: Prediction, drawn: Drawn | None, last_step: Callable[[Tensor], Tensor]
    ) -> None:
        if drawn is None:
            return
        exits, agreeing = prediction.exit.cpu(), 0
        early = exits[drawn.rows] < len(self._answered) - 1
        if early.any():
            answers = prediction.logits[drawn.rows[early]].argmax(dim=1)
            agreeing = int((answers == last_step(drawn.images[early])).sum())
        counts = exits.bincount(minlength=len(self._answered)).tolist()
        self._count(counts, int(early.sum()), agreeing)

    def add(self, other: Audit) -> None:
        """Count what the same cascade's audit saw in another process."""
        self._count(other._answered, other.checked, other._agreeing)

    def _count(self, answered: list[int], checked: int, agreeing: int) -> None:
        with self._lock:
            self._answered = [sum(pair) for pair in zip(self._answered, answered, strict=True)]
            self.checked += checked
            self._agreeing += agreeing

    def to_dict(self) -> dict[str, Any]:
        names = ["share", "images", "checked", "holds", "agreement", "calibrated_agreement"]
        names += ["exit_rates", "calibrated_exit_rates"]
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        if not self.images:
            return "No image has been audited." + " Set audit.share, as to 0.01." * (not self.share)
        pairs = zip(self.exit_rates, self.calibrated_exit_rates, strict=True)
        rates = {f"answered by step {step}": pair for step, pair in enumerate(pairs)}
        shares = {**rates, "early answers that agree": (self.agreement, self.calibrated_agreement)}
        rows = [
            (name, *("-" if share is None else f"{share:.1%}" for share in pair))
            for name, pair in shares.items()
        ]
        table = Table((f"{self.images:,} images", "in service", "calibrated"), list(rows))
        return f"{table}\n\n{self._verdict()}"

    def _verdict(self) -> str:
        if not self.checked:
            return "No early answer has been checked."
        low, high = self._interval
        found = (
            f"{self.checked:,} early answer(s) were checked against the last step: the 95% "
            f"interval is {low:.1%} to {high:.1%}."
        )
        if self.holds:
            return f"{found} That fits the calibration."
        return f"{found} That is too low. Run speed_up again, on images like these."

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
