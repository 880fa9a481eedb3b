"""Write a CSV that divides BAR's training photos: 70% to train, 15% to calibrate, 15% to report.

python benchmarks/bar_split.py BAR runs/bar.csv
"""

import random
import sys
from pathlib import Path

from occamnets.data.dataset import read_splits
from occamnets.data.table import write_table


def main(bar: Path, out: Path) -> None:
    samples = sorted(read_splits(bar.resolve())["train"])
    random.Random(0).shuffle(samples)
    held_out = round(0.15 * len(samples))
    splits = ["val"] * held_out + ["test"] * held_out + ["train"] * (len(samples) - 2 * held_out)
    rows = [(str(s.path), s.label, split) for s, split in zip(samples, splits, strict=True)]
    write_table(out, ("path", "label", "split"), rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
