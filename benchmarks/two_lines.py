"""One ordinary loop, with and without `wrap` and `OccamLoss()`. It fails if a target is missed.

    python benchmarks/two_lines.py --cifar100 DIR --trashnet DIR --cifar10 DIR ...
    python benchmarks/two_lines.py --time

The first trains the loops whose data is given, on a GPU if there is one, and goes on where it
stopped. The second needs an idle CPU, and times those loops at the exit rates that they reached.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import (
    DOCS,
    RESULTS,
    cpu_name,
    fill_marked,
    markdown_table,
    mean_and_spread,
    write_results,
)
from loops import LOOPS, SOURCES, Loop
from torch import Tensor, nn

import occamnets
from occamnets.tune.measure import time_in_turn

Figures = dict[str, Any]


def set_up(loop: Loop, two_lines: bool, device: str) -> tuple[nn.Module, nn.Module]:
    model, criterion = (
        loop.model().to(device, memory_format=torch.channels_last),
        nn.CrossEntropyLoss(),
    )
    if two_lines:
        model = occamnets.wrap(model, **loop.wrap_options)
        criterion = occamnets.OccamLoss()
    for norm in model.train().modules():
        if isinstance(norm, nn.BatchNorm2d) and not norm.weight.requires_grad:
            norm.eval()
    return model, criterion


def step(
    model: nn.Module, criterion: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor
) -> None:
    optimizer.zero_grad()
    output = model(x)
    is_hugging_faces = isinstance(output, dict)
    criterion(output.logits if is_hugging_faces else output, y).backward()
    optimizer.step()


def trained(loop: Loop, two_lines: bool, images: Tensor, labels: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model, criterion = set_up(loop, two_lines, str(images.device))
    optimizer = torch.optim.AdamW(model.parameters(), loop.lr, fused=True)
    steps = len(labels) // loop.batch_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, loop.lr, loop.epochs * steps)
    generator = torch.Generator().manual_seed(seed)  # the same batches for both models
    for _ in range(loop.epochs):
        order = torch.randperm(len(labels), generator=generator).to(images.device)
        flips = (torch.rand(len(labels), generator=generator) < loop.flip).to(images.device)
        for rows in order.split(loop.batch_size)[:steps]:
            batch = images[rows].flip(3).where(flips[rows, None, None, None], images[rows])
            step(model, criterion, optimizer, loop.prepare(batch), labels[rows])
            schedule.step()
    return model.eval()


def measure(name: str, folder: Path, seed: int, threads: int, train_plain: bool = True) -> Figures:
    torch.set_num_threads(threads)
    loop, device = LOOPS[name], "cuda" if torch.cuda.is_available() else "cpu"
    images, labels, test_images, truth = (each.to(device) for each in loop.data(folder))
    test = list(zip(map(loop.prepare, test_images.split(100)), truth.split(100), strict=True))

    def scores(two_lines: bool) -> Any:
        return occamnets.evaluation.evaluate(trained(loop, two_lines, images, labels, seed), test)

    ours = scores(two_lines=True)
    return {
        "plain": scores(two_lines=False).accuracy if train_plain else ours.exit_accuracy[-1],
        "plain_is_last_exit": not train_plain,
        "ours": ours.accuracy,
        "exit_accuracy": ours.exit_accuracy,
        "exit_rates": ours.exit_rates,
        "device": torch.cuda.get_device_name() if device == "cuda" else cpu_name(),
        "torch": torch.__version__,
    }


def time_on_cpu(loop: Loop, runs: list[Figures]) -> Figures:
    images = torch.randn(loop.batch_size, 3, loop.size, loop.size)
    steps = {}
    for two_lines in (False, True):
        model, criterion = set_up(loop, two_lines, "cpu")
        optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)
        labels = torch.randint(loop.classes, (len(images),))
        steps[two_lines] = partial(step, model, criterion, optimizer, images, labels)
    seconds = time_in_turn(steps, torch.device("cpu"), warmup=2, repeats=9, progress=False)
    rates = _mean_rates(runs)
    model.thresholds.copy_(torch.tensor([0.5 if rate else 2.0 for rate in rates]))
    served = torch.randn(128, *images.shape[1:])
    routed = occamnets.benchmark(model, served, exit_rates=rates[1:], repeats=5)
    return {"step": seconds[True] / seconds[False], "speedup": routed.speedup, "cpu": cpu_name()}


def _mean_rates(runs: list[Figures]) -> list[float]:
    rates = [fmean(each) for each in zip(*(run["exit_rates"] for run in runs), strict=True)]
    return [rate / sum(rates) for rate in rates]


def table(results: Figures) -> str:
    rows = []
    for name in filter(results.get, LOOPS):
        runs, times = list(results[name]["seeds"].values()), results[name].get("times")
        rows.append(
            {
                "Loop": name,
                "Seeds": str(len(runs)),
                "Plain": mean_and_spread([100 * run["plain"] for run in runs])
                + "†" * any(run["plain_is_last_exit"] for run in runs),
                "Two lines": mean_and_spread([100 * run["ours"] for run in runs]),
                "Last exit": f"{100 * fmean(run['exit_accuracy'][-1] for run in runs):.1f}",
                "Leave early": f"{1 - _mean_rates(runs)[-1]:.0%}",
                "Serving speed": f"{times['speedup']:.2f}x" if times else "",
                "Training time": f"{times['step']:.2f}x" if times else "",
            }
        )
    return markdown_table(rows) if rows else ""


def missed(results: Figures) -> list[str]:
    misses = []
    for name, figures in results.items():
        loop, runs = LOOPS[name], figures["seeds"].values()
        if (gain := 100 * fmean(run["ours"] - run["plain"] for run in runs)) < loop.least_gain:
            misses.append(f"{name}: {gain:+.1f} points, for {loop.least_gain:+}")
        if "times" in figures and (speedup := figures["times"]["speedup"]) < loop.least_speedup:
            misses.append(f"{name}: {speedup:.2f}x, for {loop.least_speedup}x")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for source, help in SOURCES.items():
        add(f"--{source}", type=Path, metavar="DIR", help=help)
    add("--loops", nargs="+", choices=LOOPS, default=list(LOOPS), metavar="NAME", help="only these")
    add("--seeds", type=int, default=3)
    add("--processes", type=int, default=1, help="that train side by side")
    add("--halve", action="store_true", help="take a kept classifier for the plain model, its twin")
    add("--time", action="store_true", help="time what has been trained")
    add("--out", type=Path, default=RESULTS, metavar="DIR", help="for the JSON")
    arguments = parser.parse_args()
    file = arguments.out / "two_lines.json"
    results = json.loads(file.read_bytes())["results"] if file.exists() else {}

    def trains_plain(name: str) -> bool:
        return not (arguments.halve and LOOPS[name].has_twin)

    threads = max(1, torch.get_num_threads() // arguments.processes)
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            pool.submit(measure, name, folder, seed, threads, trains_plain(name)): (name, str(seed))
            for seed in range(arguments.seeds)
            for name in arguments.loops
            if (folder := getattr(arguments, LOOPS[name].source))
            and str(seed) not in results.get(name, {}).get("seeds", ())
        }
        for job in as_completed(jobs):
            name, seed = jobs[job]
            results.setdefault(name, {"seeds": {}})["seeds"][seed] = job.result()
            write_results("two_lines", results, arguments.out)
    for name in filter(results.get, arguments.loops) if arguments.time else ():
        results[name]["times"] = time_on_cpu(LOOPS[name], list(results[name]["seeds"].values()))
        write_results("two_lines", results, arguments.out)

    print(table(results))
    if arguments.out == RESULTS:
        page = DOCS / "results.md"
        page.write_text(
            fill_marked(page.read_text("utf-8"), lambda _: table(results), "two "), "utf-8"
        )
    if misses := missed(results):
        sys.exit("Missed:\n" + "\n".join(misses))


if __name__ == "__main__":
    main()
