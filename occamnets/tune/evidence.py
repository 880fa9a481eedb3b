"""What every pass made of every image, and the report that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import NEVER, first_met
from occamnets.risk.bounds import Tally, difference_interval, share_interval
from occamnets.risk.control import RiskController
from occamnets.risk.observations import Observations, at_exits, fit_temperatures, harmed_and_helped
from occamnets.risk.thresholds import Costs, Search
from occamnets.serve.passes import CascadeStep, Pass
from occamnets.serve.results import Score
from occamnets.tune.groups import Grouping

_CURVE_POINTS = 60
# Each step holds a copy of the weights, so it must save this share of the original's time.
_WORTH_A_STEP = 0.005


def with_step_prices(costs: Costs) -> Costs:
    """For ranking: a step that saves next to nothing is then not worth having."""
    prices = torch.full_like(costs.heads, _WORTH_A_STEP * costs.plain)
    prices[-1, 0] = 0  # the original is there for free if nobody reaches it
    return replace(costs, heads=costs.heads + prices)


class Findings(NamedTuple):
    passes: list[Pass]
    fields: dict[str, Any]  # of the `Report`


@dataclass(frozen=True)
class Evidence:
    """The last of the passes is the original."""

    passes: Sequence[Pass]
    seen: Observations
    costs: Costs
    batch_size: int

    def findings(
        self, controller: RiskController, grouping: Grouping, plain_int8: int | None
    ) -> Findings:
        """Scores are on the images that tested the promise."""
        thresholds, path, tested = controller.kept()[-1], controller.path, controller.tested
        score = partial(self._score, tested)
        used = self._used(thresholds)
        singles = torch.full((len(self.passes),) * 2, NEVER, device="cpu").fill_diagonal_(0)
        singles[:, -1] = NEVER
        tried = [score(str(p), each) for p, each in zip(self.passes, singles, strict=True)]
        safe = [each for each, alone in zip(tried, singles, strict=True) if controller.keeps(alone)]
        spread = torch.linspace(0, len(path) - 1, _CURVE_POINTS).round().long().unique()
        exits = first_met(self.seen.probability, thresholds).clamp(max=used[-1])
        early = exits < used[-1]
        agreeing = at_exits(self.seen.answers, exits) == self.seen.answers[:, used[-1]]
        exact = used == [len(self.passes) - 1]
        temperatures = fit_temperatures(self.seen, exits)
        steps = tuple(
            CascadeStep(
                **vars(self.passes[j]),
                threshold=0.0 if j == used[-1] else float(thresholds[j]),
                share=float((exits == j).double().mean()),
                seconds=tried[j].seconds,
                temperature=temperatures[j],
            )
            for j in used
        )
        fields = {
            "steps": steps,
            "cascade": score(f"{len(used)} step{'s' * (len(used) > 1)}", thresholds),
            "original": tried[-1],
            "plain_int8": None if plain_int8 is None else tried[plain_int8],
            "best_single": min([*safe, tried[-1]], key=lambda each: each.seconds),
            "tried": tuple(tried),
            "curve": tuple(score("", each) for each in path[spread]),
            "search_images": len(self.seen.source_numbers[: tested.start].unique()),
            "held_out_images": len(self.seen.source_numbers[tested].unique()),
            "early_answers": int(early.sum()),
            "early_agreeing": int((early & agreeing).sum()),
            **self._losses(exits, tested, exact),
            **grouping.losses(self.seen, exits, controller.too_small() & (not exact)),
            **vars(controller.promise),
        }
        return Findings([self.passes[j] for j in used], fields)

    def _used(self, thresholds: Tensor) -> list[int]:
        """The open passes, up to the first that takes every image."""
        used = [j for j, each in enumerate(thresholds[:-1].tolist()) if each < NEVER]
        last = next((j for j in used if thresholds[j] == 0), len(self.passes) - 1)
        return [*(j for j in used if j < last), last]

    def _score(self, tested: slice, name: str, thresholds: Tensor) -> Score:
        """Time needs no label and is steadier on more images, so it is over all of them."""
        tallies = Search(self.seen.probability, self.seen.right, self.costs).tallies(
            thresholds[None]
        )
        exits = first_met(self.seen.probability, thresholds)
        accuracy, agreement = (
            float(at_exits(each, exits)[tested].double().mean())
            for each in (self.seen.right, self.seen.agrees)
        )
        seconds = float(tallies.seconds) / self.batch_size
        return Score(name, seconds, None if self.seen.labels is None else accuracy, agreement)

    def _losses(self, exits: Tensor, tested: slice, exact: bool) -> dict[str, Any]:
        if exact:  # the original loses nothing against itself, on any number of images
            return {"loss": 0.0, "loss_interval": (0.0, 0.0), "agreement_interval": (1.0, 1.0)}
        held, exits = self.seen.take(tested), exits[tested]
        tally = Tally(held.source_numbers)
        kinds = (*harmed_and_helped(held.right, exits), at_exits(held.agrees, exits))
        harmed, helped, agreeing = (float(tally(each)) for each in kinds)
        total = float(tally.sizes)
        return {
            "loss": (harmed - helped) / total,
            "loss_interval": share_interval(harmed, total)
            if held.labels is None
            else difference_interval(harmed, helped, total),
            "agreement_interval": share_interval(agreeing, total),
        }
