"""Run the GPU tests and benchmarks for a few minutes. Run it again to go on where it stopped.

    python benchmarks/gpu.py [--kit DIR] [--out DIR]

It downloads nothing, and rewrites gpu.json after each case. Each case has a process of its own, so
that one which spoils CUDA, or is stopped when the time is up, takes no other with it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from common import RESULTS, UNFINISHED, print_table, write_results
from gpu_cases import FULL, REHEARSAL, Figures, cases

LEAST_SECONDS = 90  # with fewer left, a case is not worth starting
TESTS = [Path(__file__).parents[1] / "tests" / name for name in ("test_gpu.py", "test_devices.py")]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--kit", type=Path, default=Path("runs/gpu-kit"), metavar="DIR", help="from gpu_kit.py")
    add("--out", type=Path, metavar="DIR", help="for gpu.json, from which it also goes on")
    add("--minutes", type=float, default=8.25, help="stop after")
    add("--rehearse", action="store_true", help="on the CPU at a tiny scale, judging no target")
    add("--case", help="run only this one, in this process")
    arguments = parser.parse_args(argv)
    arguments.out = arguments.out or (Path("runs/rehearsal") if arguments.rehearse else RESULTS)
    return arguments


def work_through(
    names: Sequence[str],
    run: Callable[[str, float], Figures],
    folder: Path,
    deadline: float,
) -> dict[str, Figures]:
    """Goes on from the folder's gpu.json. Cases that failed before are tried last."""
    file = folder / "gpu.json"
    results = json.loads(file.read_bytes())["results"] if file.exists() else {}
    write_results("gpu", results, folder)
    untried = [name for name in names if name not in results]
    for name in untried + [name for name in results if "error" in results[name] and name in names]:
        if (seconds := deadline - time.monotonic()) < LEAST_SECONDS:
            break
        results.pop(name, None)
        results[name] = run(name, seconds)
        write_results("gpu", results, folder)
    return results


def in_own_process(argv: Sequence[str], work: Path, name: str, seconds: float) -> Figures:
    print(f"\n== {name}", flush=True)
    command = [sys.executable, __file__, *argv, "--case", name, "--out", str(work)]
    start = time.monotonic()
    if name == "tests":
        command = [sys.executable, "-m", "pytest", "-q", *map(str, TESTS)]
    # Warnings are errors in the tests, and this Python may have any plugins.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    try:
        subprocess.run(command, env=environment, timeout=seconds, check=True)
    except subprocess.TimeoutExpired:
        return {"error": f"stopped after {seconds:.0f} s"}
    except subprocess.CalledProcessError as error:
        return {"error": f"failed with status {error.returncode}"}
    figures = {} if name == "tests" else json.loads((work / "case.json").read_bytes())["results"]
    return figures | {"seconds_taken": time.monotonic() - start}


def report(names: Sequence[str], results: dict[str, Figures], judge: bool) -> int:
    """Prints the targets and what is left, and returns the exit status."""
    targets = {n: t for figures in results.values() for n, t in figures.get("targets", {}).items()}
    verdicts = ("missed", "met") if judge else ("rehearsal",) * 2
    rows = [
        {"": n, "Measured": f"{t['value']:.2f}", "Target": t["target"], " ": verdicts[t["met"]]}
        for n, t in targets.items()
    ]
    if rows:
        print_table(rows)
    errors = {name: figures["error"] for name, figures in results.items() if "error" in figures}
    for name, error in errors.items():
        print(f"{name}: {error}.")
    if left := [name for name in names if name not in results or name in errors]:
        print(f"{len(left)} of {len(names)} cases are unfinished. Run this again to go on.")
    missed = judge and not all(target["met"] for target in targets.values())
    if missed or any(error.startswith("failed") for error in errors.values()):
        return 1
    return UNFINISHED if left else 0


def main(argv: Sequence[str]) -> int:
    arguments = parse(argv)
    deadline = time.monotonic() + 60 * arguments.minutes
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit("There is no GPU here. `make gpu REHEARSE=1` tries the commands on the CPU.")
    known = cases(REHEARSAL if arguments.rehearse else FULL, arguments.kit)
    if arguments.case:
        torch.backends.cudnn.benchmark = True
        write_results("case", known[arguments.case](), arguments.out)
        return 0
    names = ["tests", *known]
    with tempfile.TemporaryDirectory() as work:
        run = partial(in_own_process, argv, Path(work))
        results = work_through(names, run, arguments.out, deadline)
    return report(names, results, judge=not arguments.rehearse)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
