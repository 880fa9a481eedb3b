"""How often the default risk control fails, and how much speed its caution costs.

    python benchmarks/risk_control.py INTEL_SCENES

The model is speed_up.py's ResNet-18 for those photos. Every step answers a pool of unseen photos
once. Each draw from the pool chooses thresholds as `speed_up` does, and the whole pool judges them.
It fails if more than one draw in ten loses over a point.
"""

import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from cascades.jobs import JOBS
from common import DOCS, cpu_name, fill_marked, markdown_table, write_results
from torch.utils.data import DataLoader

import occamnets
from occamnets.risk.control import DEFAULT_CONFIDENCE, DEFAULT_DROP, RiskController, RiskTarget
from occamnets.risk.observations import Observations
from occamnets.risk.thresholds import Costs, Search, alone
from occamnets.tune.speed_up import with_step_prices

JOB, WORK = "resnet18_intel", Path("runs/speed_up")
DRAWS, SIZES = 100, (500, 1000, 3000)
AS_FAST = 0.97


def observed(folder: Path) -> tuple[Observations, Costs]:
    """What `speed_up` hands to its controller."""
    job = JOBS[JOB]
    splits = job.data(folder)
    model = job.train(job.weights, splits, WORK / f"{JOB}.pt")
    with (
        patch("occamnets.tune.speed_up.RiskController", wraps=RiskController) as controller,
        patch("occamnets.tune.speed_up.with_step_prices", wraps=with_step_prices) as prices,
    ):
        occamnets.speed_up(model, DataLoader(splits.calibration + splits.test, 32))
    return controller.call_args.args[0]._replace(sources=None), prices.call_args.args[0]


def judge(pool: Observations, costs: Costs, images: int) -> dict[str, float]:
    search, generator = Search(pool.probability, pool.right, costs), torch.manual_seed(0)
    size, steps = pool.right.shape
    singles, chosen, single_seconds = search.tallies(alone(steps)), [], []
    for rows in torch.randint(size, (DRAWS, images), generator=generator):
        controller = RiskController(pool.take(rows), with_step_prices(costs), RiskTarget())
        chosen.append(controller.kept()[-1])
        passes = torch.tensor([*map(controller.keeps, alone(steps)[:-1]), True])
        single_seconds.append(singles.seconds[passes].min())
    ours, best = search.tallies(torch.stack(chosen)), search.tallies(search.frontier())
    score, seconds = singles.score[-1], singles.seconds[-1]
    losses = (score - ours.score) / size
    return {
        "failed": float((losses > DEFAULT_DROP).double().mean()),
        "loss": float(losses.mean()),
        "speedup": float(seconds / ours.seconds.median()),
        "best": float(seconds / best.seconds[score - best.score <= DEFAULT_DROP * size].min()),
        "as_fast": float((torch.stack(single_seconds) / ours.seconds >= AS_FAST).double().mean()),
    }


def table(results: dict[str, Any]) -> str:
    return markdown_table(
        [
            {
                "Calibration set": name,
                "Draws that lose over a point": f"{figures['failed']:.0%}",
                "Mean loss, in points": f"{100 * figures['loss']:.2f}",
                "Median speed over float": f"{figures['speedup']:.2f}x",
                "In hindsight": f"{figures['best']:.2f}x",
                "As fast as a single step": f"{figures['as_fast']:.0%}",
            }
            for name, figures in results["cases"].items()
        ]
    )


def main(folder: Path) -> None:
    if not (file := WORK / "pool.pt").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        torch.save(observed(folder), file)
    pool, costs = torch.load(file, weights_only=False)
    cases = {f"{images:,} labelled": judge(pool, costs, images) for images in SIZES}
    cases["1,000 unlabelled"] = judge(pool._replace(labels=None), costs, 1000)
    write_results("risk_control", results := {"cpu": cpu_name(), "cases": cases})
    print(table(results))
    page = DOCS / "speed.md"
    filled = fill_marked(page.read_text("utf-8"), lambda _: table(results), "risk ")
    page.write_text(filled, "utf-8")
    if missed := [n for n, x in cases.items() if x["failed"] > round(1 - DEFAULT_CONFIDENCE, 9)]:
        sys.exit(f"Missed: {missed}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
