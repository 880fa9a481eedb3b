"""Set our defaults against the paper's method on shifted data, and fill in docs/shift.md.

    python benchmarks/shift.py --mnist MNIST/raw --bar BAR

It trains only what results/shift.json lacks, and skips a data set that is not given.
"""

from functools import partial
from itertools import product
from pathlib import Path

from common import markdown_table
from ledger import SEEDS, Ledger, command
from shifted import bar, digits

LOSSES = {"The paper's loss": True, "The default loss": False}
# On BAR. Each grid starts at the recipe's rate.
ON_BAR = {
    "plain": (bar.measure_plain, (bar.RECIPE.schedule.lr, 0.01, 0.03, 0.1, 0.3)),
    "OccamNet": (bar.measure_occamnet, (bar.RECIPE.schedule.lr, 0.01, 0.03)),
}
FAMILIAR = {
    "Familiar: accuracy": "familiar",
    "leaving early": "familiar, early",
    "points lost": "familiar, cost",
}


def run(ledger: Ledger, mnist: Path | None, photos: Path | None, work: Path) -> None:
    for model, (on_bar, rates) in ON_BAR.items() if photos else ():
        measure = partial(on_bar, photos, work)
        ledger.tune_and_repeat(f"bar, {model}", rates, measure)
        for seed in SEEDS:
            ledger.run(f"bar, {model}, {rates[0]}", seed, partial(measure, rates[0]))
    for setting, seed, loss in product(digits.SETTINGS, SEEDS, LOSSES) if mnist else ():
        measure = partial(digits.measure, mnist, work, setting, LOSSES[loss])
        ledger.run(f"{setting}, {loss}", seed, measure)


def table(ledger: Ledger, title: str) -> str:
    if title == "bar":
        columns = {"The third": "val", "The other two": "test", "All": "whole test"}
        columns["Best exit, on all"] = "whole test, best exit"
        rows = {
            f"{model[0].upper()}{model[1:]}, at {rate}": (f"bar, {model}, {rate}", "")
            for model, (_, rates) in ON_BAR.items()
            for rate in (rates[0], ledger.best(f"bar, {model}", rates))
        }
    else:
        columns = {"Unbiased test": "test", "Best exit": "test, best exit"}
        rows = {
            loss + suffix: (f"{title}, {loss}", prefix)
            for loss in LOSSES
            for suffix, prefix in (("", ""), (", calibrated", "calibrated "))
        }
    return markdown_table(
        [
            {"": row} | {c: ledger.cell(name, prefix + f) for c, f in (columns | FAMILIAR).items()}
            for row, (name, prefix) in rows.items()
        ]
    )


if __name__ == "__main__":
    command(__doc__, "shift", run, table, work=Path("runs/reproduce"))
