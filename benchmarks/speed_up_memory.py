"""The peak memory of `speed_up` on 1,000 images and on 10,000, each in a process of its own.

    python benchmarks/speed_up_memory.py

The model is tiny and the images are noise at 224 px, so that growth has nothing to hide behind. It
fails if the larger run takes over a tenth more.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from common import write_results
from torch import nn
from torch.utils.data import DataLoader, Dataset

import occamnets


class Noise(Dataset[torch.Tensor]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        coarse = torch.randn(3, 7, 7, generator=torch.Generator().manual_seed(index))
        return coarse.repeat_interleave(32, dim=1).repeat_interleave(32, dim=2)


def peak_gb(count: int) -> float:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    occamnets.speed_up(nn.Sequential(*layers, nn.Linear(32, 1000)), DataLoader(Noise(count), 32))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    peaks = {}
    for count in (1_000, 10_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks[count] = process.submit(peak_gb, count).result()
        print(f"{count:,} images: {peaks[count]:.2f} GB")
    write_results("speed_up_memory", peaks)
    if peaks[10_000] > 1.1 * peaks[1_000]:
        sys.exit("Missed: the same memory at 10,000 images")


if __name__ == "__main__":
    main()
