"""Time `occamnets predict` on JPEG files against what decoding and the model allow.

    python benchmarks/from_files.py CASCADE PHOTOS

CASCADE is a folder that `occamnets speed-up` wrote. Run it on an idle machine. The ceiling is the
model's time plus the decoding time shared among all cores, since both need the same cores. It fails
below 80% of that.
"""

import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from common import cpu_name, write_results

import occamnets
from occamnets.commands.app import app
from occamnets.tune.measure import time_in_turn

TARGET = 0.8


def main(folder: Path, photos: Path) -> None:
    run, cores = occamnets.load_run(folder), torch.get_num_threads()
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    batches = run.read(*paths).split(64)

    def decode() -> None:
        torch.set_num_threads(1)
        for path in paths:
            run.read(path)
        torch.set_num_threads(cores)

    def predict(path: Path) -> None:
        with tempfile.TemporaryDirectory() as out, redirect_stdout(None):
            app(["predict", str(folder), str(path), "--out", f"{out}/p.csv"], standalone_mode=False)

    runs = {
        "decoding on one core": decode,
        "model": lambda: list(run.model.stream(batches)),
        "predict": partial(predict, photos),
    }
    seconds = time_in_turn(runs, torch.device("cpu"), warmup=0, repeats=3, progress=True)
    share = (seconds["decoding on one core"] / cores + seconds["model"]) / seconds["predict"]
    for name, each in seconds.items():
        print(f"{name}: {1e3 * each / len(paths):.1f} ms for an image")
    print(f"predict, loading included, reaches {share:.0%} of the ceiling.")
    results = {"cpu": cpu_name(), "images": len(paths), "seconds": seconds, "share": share}
    write_results("from_files", results)
    if share < TARGET:
        sys.exit(f"Missed: {TARGET:.0%} of the ceiling")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
