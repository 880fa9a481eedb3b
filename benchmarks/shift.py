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
PLAIN_RATES = (bar.RECIPE.schedule.lr, 0.01, 0.03, 0.1)
FAMILIAR = {
    "Familiar: accuracy": "familiar",
    "leaving early": "familiar, early",
    "points lost": "familiar, cost",
}


def run(ledger: Ledger, mnist: Path | None, photos: Path | None, work: Path) -> None:
    if photos:
        plain = partial(bar.measure_plain, photos, work)
        ledger.tune_and_repeat("bar, plain", PLAIN_RATES, plain)
        for seed in SEEDS:
            ledger.run(f"bar, plain, {PLAIN_RATES[0]}", seed, partial(plain, PLAIN_RATES[0]))
            ledger.run("bar, OccamNet", seed, partial(bar.measure_occamnet, photos, work))
    for setting, seed, loss in product(digits.SETTINGS, SEEDS, LOSSES) if mnist else ():
        measure = partial(digits.measure, mnist, work, setting, LOSSES[loss])
        ledger.run(f"{setting}, {loss}", seed, measure)


def table(ledger: Ledger, title: str) -> str:
    if title == "bar":
        tuned = ledger.best("bar, plain", PLAIN_RATES)
        columns = {"The third": "val", "The other two": "test", "All": "whole test"}
        columns["Best exit, on all"] = "whole test, best exit"
        rows = {
            "Plain, by the same recipe": (f"bar, plain, {PLAIN_RATES[0]}", ""),
            f"Plain, at its best rate ({tuned})": (f"bar, plain, {tuned}", ""),
            "OccamNet": ("bar, OccamNet", ""),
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
