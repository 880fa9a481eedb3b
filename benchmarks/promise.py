"""How often the default promise fails, and what its caution costs. It fails if a target is missed.

    python benchmarks/promise.py CIFAR10 FASHION_MNIST

Every step's answers on a pool of test images are kept in runs/promise. Each draw from a pool goes
through the controller as `calibrate` or `speed_up` calls it, and is judged on the whole pool.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import DOCS, cpu_name, fill_marked, markdown_table, write_results
from loops import LOOPS, photos
from two_lines import trained

import occamnets
from occamnets._common.answers import NEVER
from occamnets.backends.pytorch import Options
from occamnets.backends.segments import tuned_occamnet
from occamnets.risk.control import DEFAULT_DROP, RiskController, RiskTarget
from occamnets.risk.observations import Observations
from occamnets.risk.thresholds import Costs, Search
from occamnets.serve.routers import exit_engine, exit_steps
from occamnets.tune.calibrate import with_exit_0
from occamnets.tune.measure import observe
from occamnets.tune.speed_up import with_step_prices
from occamnets.tune.stage_costs import stage_costs

DRAWS, SIZES = 200, (300, 1000, 3000)
WORK = Path("runs/promise")
Pool = tuple[Observations, Costs]


def cached(name: str, make: Callable[[], Any]) -> Any:
    if not (file := WORK / f"{name}.pt").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        torch.save(make(), file)
    return torch.load(file, weights_only=False)


def of_passes(cifar10: Path) -> Pool:
    """Pretrained ResNet-18 at 96 px, with a last layer fitted to 2,000 training images."""
    loop = replace(LOOPS["ResNet-18, CIFAR-100"], classes=10)
    model = loop.model().eval()

    def batches(split: str, pick: slice) -> list[Any]:
        images, labels = photos(cifar10 / split, lambda files: files[pick], 32)
        return list(zip(map(loop.prepare, images.split(32)), labels.split(32), strict=True))

    occamnets.debias.refit(model, batches("train", slice(None, None, 25)), strength=0)
    with (
        patch("occamnets.tune.speed_up.RiskController", wraps=RiskController) as controller,
        patch("occamnets.tune.speed_up.with_step_prices", wraps=with_step_prices) as prices,
    ):
        occamnets.speed_up(model, batches("test", slice(700)))
    return controller.call_args.args[0], prices.call_args.args[0]


def of_exits(fashion: Path) -> Pool:
    loop = LOOPS["From scratch, Fashion-MNIST"]
    images, labels, test, truth = loop.data(fashion)
    model = occamnets.wrap(loop.model())
    state = cached("model", lambda: trained(loop, True, images, labels, seed=0).state_dict())
    model.load_state_dict(state)
    tuned = tuned_occamnet(model.eval())
    steps = exit_steps(tuned.model, model.thresholds.tolist(), range(1, len(model.exits)))
    engine = exit_engine(tuned, steps, Options())
    batches = zip(map(loop.prepare, test.split(128)), truth.split(128), strict=True)
    seen, first_batch = observe(engine, batches), loop.prepare(test[:128])
    return with_exit_0(seen), stage_costs(tuned, Options(), first_batch, progress=False)


def judge(pool: Observations, costs: Costs, ranking: Costs, images: int) -> dict[str, float]:
    search, draw = Search(pool.probability, pool.right, costs), torch.Generator().manual_seed(0)
    size, steps = pool.right.shape
    draws = (pool.take(torch.randperm(size, generator=draw)[:images]) for _ in range(DRAWS))
    chosen = torch.stack([RiskController(each, ranking, RiskTarget()).kept()[-1] for each in draws])
    ours, best, none = map(
        search.tallies, (chosen, search.frontier(), torch.full((1, steps), NEVER))
    )
    losses = (none.score - ours.score) / size
    least = best.seconds[none.score - best.score <= DEFAULT_DROP * size].min()
    return {
        "failed": float((losses > DEFAULT_DROP).double().mean()),
        "loss": float(losses.mean()),
        "saved": float((none.seconds - ours.seconds.mean()) / (none.seconds - least)),
        "best": float(none.seconds / least),
    }


def table(results: dict[str, Any]) -> str:
    return markdown_table(
        [
            {"Case": name, "Best": f"{by_size['1000']['best']:.2f}x"}
            | {
                f"{int(images):,} images": "{failed:.1%} fail; {saved:.0%} saved".format(**figures)
                for images, figures in by_size.items()
            }
            for name, by_size in results["cases"].items()
        ]
    )


def main(cifar10: Path, fashion: Path) -> None:
    passes, pass_costs = cached("passes", lambda: of_passes(cifar10))
    exits, exit_costs = cached("exits", lambda: of_exits(fashion))
    cases = {}
    for name, pool, costs, ranking in (
        ("`speed_up`", passes, pass_costs, with_step_prices(pass_costs)),
        ("`calibrate`", exits, exit_costs, exit_costs),
    ):
        for kind, seen in (("labels", pool), ("no labels", pool._replace(labels=None))):
            cases[f"{name}, {kind}"] = {str(n): judge(seen, costs, ranking, n) for n in SIZES}
    write_results("promise", results := {"cpu": cpu_name(), "cases": cases})
    print(table(results))
    page = DOCS / "speed.md"
    page.write_text(
        fill_marked(page.read_text("utf-8"), lambda _: table(results), "promise "), "utf-8"
    )
    missed = [name for name, each in cases.items() if max(f["failed"] for f in each.values()) > 0.1]
    missed += [n for n, each in cases.items() if "no" not in n and each["1000"]["saved"] < 0.75]
    if missed:
        sys.exit(f"Missed: {missed}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
