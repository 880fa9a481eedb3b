"""The sweep and the overheads on a GPU, in bfloat16. `make gpu` runs it after the GPU tests.

    python benchmarks/gpu.py [FOLDER]

It downloads nothing, and rewrites FOLDER/gpu.json after each case. It starts no case after its time
is up, so the most telling ones come first and the file lists any that were left out.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import overhead
import sweep
import torch
from common import RESULTS, write_results

from occamnets.inference.runtimes.runner import Options

SECONDS = 240
SHARE_OF_CEILING = 0.9
GRAPHS = Options(cuda_graphs=True)
CASES = [
    *(("resnet18", size, options) for size in (256, 32, 1) for options in (GRAPHS, Options())),
    *((name, size, GRAPHS) for size in (256, 32, 1) for name in sweep.MODELS[1:]),
    ("resnet18", 256, Options(compile=True, cuda_graphs=True)),
]


def main(folder: Path = RESULTS) -> None:
    deadline = time.monotonic() + SECONDS
    with_peers = all(map(find_spec, ("earlyon", "onnxruntime")))
    results: dict[str, Any] = {"overhead": overhead.measure("cuda", 128), "sweep": []}
    for done, (name, batch_size, options) in enumerate(CASES, start=1):
        case = sweep.measure(
            name,
            batch_size,
            device="cuda",
            dtype=torch.bfloat16,
            options=options,
            stream_batches=32 if batch_size > 1 else 4,
            with_peers=with_peers,
        )
        results["sweep"].append(case)
        results["left_out"] = [str(each) for each in CASES[done:]]
        write_results("gpu", results, folder)
        if time.monotonic() > deadline:
            break

    for device in dict.fromkeys(case["device"] for case in results["sweep"]):
        print(device)
        sweep.print_tables([case for case in results["sweep"] if case["device"] == device])
    missed, seconds = overhead.report(results["overhead"]), results["sweep"][0]["seconds"]
    print(f"ResNet-18's stream reaches {seconds['ideal'] / seconds['stream']:.0%} of its ceiling.")
    missed += ["share of the ceiling"] * (seconds["ideal"] / seconds["stream"] < SHARE_OF_CEILING)
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
