"""Time routed ResNet-18 at the paper's exit rates. Fails if it misses the speed that we promise.

    python benchmarks/speed.py

Run it on an otherwise idle machine.
"""

import json
import sys
from pathlib import Path

import timm
import torch

import occamnets

RESULTS = Path(__file__).parent / "results/speed.json"
PAPER_RATES = (0.598, 0.269, 0.133)
OVER_EAGER, OVER_OPTIMIZED = 2.2, 1.3


def main() -> None:
    model = occamnets.wrap(timm.create_model("resnet18"))
    images = torch.randn(64, 3, 224, 224)
    result = occamnets.benchmark(model, images, exit_rates=PAPER_RATES, progress=True)
    print(result)
    RESULTS.write_text(
        json.dumps({"torch": torch.__version__, **result.to_dict()}, indent=1) + "\n"
    )
    if result.speedup_over_eager < OVER_EAGER or result.speedup < OVER_OPTIMIZED:
        sys.exit(f"Below the targets of {OVER_EAGER}x and {OVER_OPTIMIZED}x.")


if __name__ == "__main__":
    main()
