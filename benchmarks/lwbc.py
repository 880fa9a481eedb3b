"""Measure the biased committee, and fill in the tables of docs/committee.md.

    python benchmarks/lwbc.py --mnist MNIST/raw --bar BAR

It trains only what results/lwbc.json lacks, and skips a data set that is not given.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from committee import joins, on_features
from committee.on_features import ABLATIONS, ERM, FULL, ORACLE
from common import DOCS, RESULTS, fill_marked, markdown_table
from ledger import SEEDS, Figures, Ledger

PAGE = DOCS / "committee.md"
RATES = (0.001, 0.003, 0.01)
BACKBONES = {"imagenet": "ImageNet", "byol": "BYOL", "supervised": "Supervised"}
VARIANTS = (ERM, *ABLATIONS, ORACLE)


def best(ledger: Ledger, name: str, choices: Sequence[float]) -> float:
    """The choice that validates best with the first seed."""
    return max(choices, key=lambda choice: ledger.figures(f"{name}, {choice}", "val", SEEDS[:1]))


def tune_and_repeat(
    ledger: Ledger, name: str, choices: Sequence[float], measure: Callable[..., Figures]
) -> None:
    for choice in choices:
        ledger.run(f"{name}, {choice}", SEEDS[0], partial(measure, choice))
    choice = best(ledger, name, choices)
    for seed in SEEDS[1:]:
        ledger.run(f"{name}, {choice}", seed, partial(measure, choice))


def run_digits(ledger: Ledger, mnist: Path, work: Path) -> None:
    for backbone in BACKBONES:
        for variant in VARIANTS:
            measure = partial(on_features.on_digits, mnist, work, backbone, variant)
            tune_and_repeat(ledger, f"{backbone}, {variant}", RATES, measure)
    for name, join in joins.JOINS.items():
        tune_and_repeat(ledger, name, join.strengths, partial(joins.measure, mnist, work, join))


def table(ledger: Ledger, title: str) -> str:
    def cell(name: str, choices: Sequence[float], figure: str = "test", scale: float = 100) -> str:
        return ledger.cell(f"{name}, {best(ledger, name, choices)}", figure, scale)

    def by_backbone(variant: str, *figure: str | float) -> dict[str, str]:
        cells = {text: cell(f"{key}, {variant}", RATES, *figure) for key, text in BACKBONES.items()}
        return {"": variant} | cells

    tables = {
        "accuracy": [by_backbone(variant) for variant in VARIANTS],
        "enrichment": [
            by_backbone(v, "enrichment", 1) for v in ABLATIONS if v != "No distillation"
        ],
        "bar": [{"": v, "Test accuracy": ledger.cell(f"bar, {v}", "test")} for v in (ERM, FULL)],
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="DIR", help="MNIST's four files")
    parser.add_argument("--bar", type=Path, metavar="DIR", help="as published")
    parser.add_argument("--work", type=Path, default=Path("runs/lwbc"), help="for features")
    arguments = parser.parse_args()
    ledger = Ledger(RESULTS / "lwbc.json", arguments.work)
    if arguments.mnist:
        run_digits(ledger, arguments.mnist, arguments.work)
    for variant in (ERM, FULL) if arguments.bar else ():
        for seed in SEEDS:
            ledger.run(f"bar, {variant}", seed, partial(on_features.on_bar, arguments.bar, variant))
    PAGE.write_text(fill_marked(PAGE.read_text("utf-8"), partial(table, ledger)), "utf-8")


if __name__ == "__main__":
    main()
