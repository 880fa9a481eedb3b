"""What every pass made of every image, and the report that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.intervals import difference_interval, share_interval
from occamnets.inference.passes import CascadeStep, Pass
from occamnets.inference.report import Score
from occamnets.inference.search.costs import Costs
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.groups import Grouping
from occamnets.inference.search.observations import Observations
from occamnets.inference.search.promise import Promise, single_passes
from occamnets.model.routing import NEVER, first_met

_CURVE_POINTS = 60


class Findings(NamedTuple):
    passes: list[Pass]
    fields: dict[str, Any]  # of the `Report`


@dataclass(frozen=True)
class Evidence:
    """The last of the passes is the original."""

    passes: Sequence[Pass]
    seen: Observations
    held_out: Tensor  # (N,)
    costs: Costs
    batch_size: int

    def findings(self, promise: Promise, grouping: Grouping, plain_int8: int | None) -> Findings:
        """Chooses on the images that are not held out, and scores on those that are."""
        choosing, held = self.seen.take(~self.held_out), self.seen.take(self.held_out)
        choice = promise.choose(choosing, self.costs)
        used = self._used(choice.thresholds)
        singles = single_passes(len(self.passes))
        tried = [self._score(str(p), each) for p, each in zip(self.passes, singles, strict=True)]
        spread = torch.linspace(0, len(choice.line) - 1, _CURVE_POINTS).round().long().unique()
        exits = first_met(self.seen.probability, choice.thresholds).clamp(max=used[-1])
        early = exits < used[-1]
        agreeing = _at(self.seen.answers, exits) == self.seen.answers[:, used[-1]]
        exact = used == [len(self.passes) - 1]
        steps = tuple(
            CascadeStep(
                **vars(self.passes[j]),
                threshold=0.0 if j == used[-1] else float(choice.thresholds[j]),
                share=float((exits == j).double().mean()),
                seconds=tried[j].seconds,
            )
            for j in used
        )
        fields = {
            "steps": steps,
            "cascade": self._score(f"{len(used)} step{'s' * (len(used) > 1)}", choice.thresholds),
            "original": tried[-1],
            "plain_int8": None if plain_int8 is None else tried[plain_int8],
            "best_single": tried[choice.best_single],
            "tried": tuple(tried),
            "curve": tuple(self._score("", each) for each in choice.line[spread]),
            "search_images": int((~self.held_out).sum()),
            "held_out_images": int(self.held_out.sum()),
            "early_answers": int(early.sum()),
            "early_agreeing": int((early & agreeing).sum()),
            **self._losses(exits, exact),
            "groups": grouping.losses(
                choosing, held, exits[self.held_out], 0 if exact else promise.images_for_a_group
            ),
            **vars(promise),
        }
        return Findings([self.passes[j] for j in used], fields)

    def _used(self, thresholds: Tensor) -> list[int]:
        """The open passes, up to the first that takes every image."""
        used = [j for j, each in enumerate(thresholds[:-1].tolist()) if each < NEVER]
        last = next((j for j in used if thresholds[j] == 0), len(self.passes) - 1)
        return [*(j for j in used if j < last), last]

    def _score(self, name: str, thresholds: Tensor) -> Score:
        """Time needs no label and is steadier on more images, so it is over all of them."""
        tallies = Search(self.seen.probability, self.seen.right, self.costs).tallies(
            thresholds[None]
        )
        exits = first_met(self.seen.probability, thresholds)
        accuracy, agreement = (
            float(_at(each, exits)[self.held_out].double().mean())
            for each in (self.seen.right, self.seen.agrees)
        )
        seconds = float(tallies.seconds) / self.batch_size
        return Score(name, seconds, None if self.seen.labels is None else accuracy, agreement)

    def _losses(self, exits: Tensor, exact: bool) -> dict[str, Any]:
        if exact:  # the original loses nothing against itself, on any number of images
            return {"loss": 0.0, "loss_interval": (0.0, 0.0), "agreement_interval": (1.0, 1.0)}
        held, exits = self.seen.take(self.held_out), exits[self.held_out]
        was_right, is_right, total = held.right[:, -1], _at(held.right, exits), len(exits)
        harmed, helped = int((was_right & ~is_right).sum()), int((~was_right & is_right).sum())
        return {
            "loss": (harmed - helped) / total,
            "loss_interval": share_interval(harmed, total)
            if held.labels is None
            else difference_interval(harmed, helped, total),
            "agreement_interval": share_interval(int(_at(held.agrees, exits).sum()), total),
        }


def _at(by_pass: Tensor, exits: Tensor) -> Tensor:
    return by_pass.take_along_dim(exits[:, None], dim=1)[:, 0]
