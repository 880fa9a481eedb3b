"""Calibrate a trained run on its validation split, then score and time it on its test split.

    python benchmarks/calibrated.py runs/bar-resnet50 runs/bar.csv

Run it on an idle machine. It fails unless allowing one point gives 1.4x the equally optimised plain
model, and loses at most that point.
"""

import statistics
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import print_table, write_results
from torch.utils.data import DataLoader

import occamnets
from occamnets.data.dataset import labelled_images, read_splits
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.inference.search.choice import Target, choose, points, with_exit_0
from occamnets.inference.search.costs import stage_costs
from occamnets.inference.search.frontier import Search
from occamnets.inference.search.observations import observe
from occamnets.inference.search.timing import time_in_turn
from occamnets.inference.stages import optimized_plain, routed_engine

BATCH_SIZE = 32
SPLITS = 20
TARGETS = {
    "1.4x": {"speedup": 1.4},
    "no drop": {"max_accuracy_drop": 0.0},
    "1 point": {"max_accuracy_drop": 0.01},
    "5 points": {"max_accuracy_drop": 0.05},
    "5 points, 95% confidence": {"max_accuracy_drop": 0.05, "confidence": 0.95},
}
Tensors = tuple[torch.Tensor, ...]  # images, and perhaps their labels


def at_each_target(model: occamnets.OccamNet, validation: Tensors, held_out: Tensors) -> Any:
    """Without labels, accuracy is agreement with the last exit."""
    batches = list(zip(*(tensor.split(BATCH_SIZE) for tensor in validation), strict=True))
    served = held_out[0].split(BATCH_SIZE)

    def serve(router: occamnets.EarlyExit) -> tuple[torch.Tensor, torch.Tensor]:
        logits, exits, _ = map(torch.cat, zip(*map(router, served), strict=True))
        return logits.argmax(dim=1), exits

    last_answers, _ = serve(occamnets.EarlyExit(model, thresholds=2.0))
    truth = held_out[1] if len(held_out) > 1 else last_answers
    plain = optimized_plain(tuned_copy(model), Options())
    runs = {"plain": lambda: [plain.steps[0](plain.enter(images)) for images in served]}
    results: dict[str, Any] = {}
    losses = _losses_over_splits(
        model, [*batches, *zip(*(t.split(BATCH_SIZE) for t in held_out), strict=True)]
    )
    for name, target in TARGETS.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the table shows what is slower than plain
            try:
                point = occamnets.calibrate(model, batches, **target)
            except ValueError as refusal:
                print(f"{name}: {refusal}")
                continue
        runs[name] = partial(serve, occamnets.EarlyExit(model))
        answers, exits = runs[name]()
        results[name] = {
            "calibration": {k: v for k, v in point.to_dict().items() if k != "curve"},
            "losses_over_splits": losses(Target(**target)),
            "accuracy": float((answers == truth).double().mean()),
            "last_exit_accuracy": float((last_answers == truth).double().mean()),
            "exit_rates": (exits.bincount(minlength=len(model.exits)) / len(exits)).tolist(),
        }
    with torch.inference_mode():
        seconds = time_in_turn(runs, plain.device, warmup=0, repeats=3, progress=True)
    for name, result in results.items():
        result["speedup"] = seconds["plain"] / seconds[name]
    print_table([_row(name, result) for name, result in results.items()])
    return results


def _losses_over_splits(model: occamnets.OccamNet, batches: list[Tensors]) -> Any:
    """One split of a few hundred photos is noisy, so also pool them and halve them at random."""
    tuned = tuned_copy(model)
    engine = routed_engine(tuned, range(1, len(model.exits)), Options())
    seen, first_batch = observe(engine, batches)
    probability, right = with_exit_0(seen)
    costs = stage_costs(tuned, Options(), first_batch, progress=False)

    def losses(target: Target) -> dict[str, float]:
        generator, found = torch.Generator().manual_seed(0), []
        for _ in range(SPLITS):
            choosing, scoring = torch.randperm(len(right), generator=generator).chunk(2)
            point, _ = choose(probability[choosing], right[choosing], costs, target)
            search = Search(probability[scoring], right[scoring], costs)
            (scored,) = points(search, torch.tensor([point.thresholds]))
            found.append(float(right[scoring, -1].double().mean()) - scored.accuracy)
        return {"mean": statistics.mean(found), "deviation": statistics.stdev(found)}

    return losses


def _row(name: str, result: Any) -> dict[str, str]:
    return {
        "Target": name,
        "Predicted": f"{result['calibration']['speedup']:.2f}x",
        "Measured": f"{result['speedup']:.2f}x",
        "Routed": f"{result['accuracy']:.1%}",
        "Last exit": f"{result['last_exit_accuracy']:.1%}",
        "Points lost over splits": "{:.1f} ± {:.1f}".format(
            *(100 * x for x in result["losses_over_splits"].values())
        ),
        "Leaving": "/".join(f"{100 * rate:.0f}" for rate in result["exit_rates"][1:]) + "%",
    }


def main(folder: Path, data: Path) -> None:
    run, splits = occamnets.load_run(folder), read_splits(data)
    datasets = [labelled_images(splits[n], run.classes, run.preprocessing) for n in ("val", "test")]
    validation, held_out = (tuple(next(iter(DataLoader(d, len(d))))) for d in datasets)
    results = at_each_target(run.model, validation, held_out)
    write_results("calibrated", {"options": run.options, "targets": results})
    result = results["1 point"]
    if result["speedup"] < 1.4 or result["last_exit_accuracy"] - result["accuracy"] > 0.01:
        sys.exit("The target of 1.4x within one point is missed.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
