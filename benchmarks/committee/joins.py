"""An OccamNet trained from scratch, with what the committee or JTT made of the samples."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from paper.tasks import in_order
from recorded import Figures

import occamnets
from committee import digits
from committee.on_features import DIGITS
from occamnets import debias
from occamnets._common.devices import make_accelerator
from occamnets._common.inputs import Groups
from occamnets.evaluation import evaluate
from occamnets.training.backprop import infer_groups
from occamnets.training.loop import MethodChoice, MethodName, Trainer, build_objective


class Join(NamedTuple):
    method: MethodName = "erm"
    source: str | None = None
    strengths: tuple[float, ...] = (0.0,)


JOINS = {
    "OccamNet": Join(),
    "With the committee's sample weights": Join("erm", "committee"),
    "PGI, JTT's groups": Join("pgi", "jtt", (0.05, 0.5, 5.0)),
    "PGI, the committee's groups": Join("pgi", "committee", (0.05, 0.5, 5.0)),
    "Group DRO, JTT's groups": Join("gdro", "jtt", (0.001, 0.01)),
    "Group DRO, the committee's groups": Join("gdro", "committee", (0.001, 0.01)),
}


def measure(mnist: Path, work: Path, join: Join, strength: float, seed: int) -> Figures:
    """The last epoch is scored."""
    splits, accelerator = digits.splits(mnist), make_accelerator()
    batches, groups, weights = digits.held(splits["train"]), None, None
    if join.source == "jtt":
        plain, ordered = digits.resnet(seed), in_order(splits["train"])
        groups = infer_groups(plain, batches, ordered, digits.SCHEDULE, accelerator, seed)
    elif join.source and join.method == "erm":
        weights = _consensus(mnist, work, seed).weights
    elif join.source:
        groups = Groups.of_two(_consensus(mnist, work, seed).groups.bool())
    model = occamnets.wrap(
        digits.resnet(seed),
        ["layer1", "layer2", "layer3", "layer4"],
        example_input=torch.empty(1, 3, digits.SIZE, digits.SIZE),
        keep_head=False,
        min_head_width=16,
    )
    objective = build_objective(
        MethodChoice(join.method, strength),
        model,
        occamnets.OccamLoss(tau_0=0.85),
        groups,
        weights=weights,
        total_steps=digits.SCHEDULE.epochs * len(batches),
        record_gate_targets=False,
    )
    trainer = Trainer(model, objective, batches, digits.SCHEDULE, accelerator, seed=seed)
    digits.train(trainer, digits.SCHEDULE.epochs)
    figures = {name: evaluate(model, in_order(splits[name])).accuracy for name in ("val", "test")}
    if groups:
        figures["purity"] = float(
            digits.conflicting(splits["train"])[groups.minority].double().mean()
        )
    return figures


@cache
def _consensus(mnist: Path, work: Path, seed: int) -> debias.Consensus:
    """From BYOL's features, so that it uses no more outside data than JTT does."""
    features, labels = digits.features("byol", mnist, work), digits.splits(mnist)["train"].labels
    return debias.LWBC(features["train"], labels, seed=seed, **DIGITS).fit().consensus
