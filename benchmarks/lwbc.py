"""Measure the biased committee, and fill in the tables of docs/results.md.

    python benchmarks/lwbc.py --mnist MNIST/raw --bar BAR

It trains only what results/committee.json lacks, and skips a data set that is not given.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

from committee import joins, on_features
from committee.on_features import ABLATIONS, ERM, FULL, ORACLE
from common import markdown_table
from recorded import SEEDS, Recorded, command

RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01)
BACKBONES = {"imagenet": "ImageNet", "byol": "BYOL", "supervised": "Supervised"}
VARIANTS = (ERM, *ABLATIONS, ORACLE)


def run(recorded: Recorded, mnist: Path | None, bar: Path | None, work: Path) -> None:
    for variant, seed in product((ERM, FULL), SEEDS) if bar else ():
        recorded.run(f"bar, {variant}", seed, partial(on_features.on_bar, bar, variant))
    if mnist:
        for backbone, variant in product(BACKBONES, VARIANTS):
            measure = partial(on_features.on_digits, mnist, work, backbone, variant)
            recorded.tune_and_repeat(f"{backbone}, {variant}", RATES, measure)
        for name, join in joins.JOINS.items():
            recorded.tune_and_repeat(
                name, join.strengths, partial(joins.measure, mnist, work, join)
            )


def table(recorded: Recorded, title: str) -> str:
    def cell(name: str, choices: Sequence[float], figure: str = "test", scale: float = 100) -> str:
        return recorded.cell(f"{name}, {recorded.best(name, choices)}", figure, scale)

    def by_backbone(variant: str, *figure: str | float) -> dict[str, str]:
        cells = {text: cell(f"{key}, {variant}", RATES, *figure) for key, text in BACKBONES.items()}
        return {"": variant} | cells

    tables = {
        "accuracy": [by_backbone(variant) for variant in VARIANTS],
        "enrichment": [
            by_backbone(v, "enrichment", 1) for v in ABLATIONS if v != "No distillation"
        ],
        "bar": [{"": v, "Test accuracy": recorded.cell(f"bar, {v}", "test")} for v in (ERM, FULL)],
        "joins": [
            {
                "": name,
                "Test accuracy": cell(name, join.strengths),
                "Of the hard group, bias-conflicting": cell(name, join.strengths, "purity"),
            }
            for name, join in joins.JOINS.items()
        ],
    }
    return markdown_table(tables[title])


if __name__ == "__main__":
    command(__doc__, "committee", run, table, Path("runs/committee"), ("mnist", "bar"))
