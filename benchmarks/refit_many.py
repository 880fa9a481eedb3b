"""Time `refit` on ResNet-18's widths, with 1,000 classes and 20,000 images, after the features.

The features are made up, since the time does not depend on what they show.
"""

import time

import timm
import torch
from common import write_results

import occamnets
from occamnets import debias

CLASSES, IMAGES = 1000, 20_000

if __name__ == "__main__":
    torch.manual_seed(0)
    model = occamnets.wrap(timm.create_model("resnet18", num_classes=CLASSES))
    one = debias.FrozenFeatures.of(model, [(torch.randn(1, 3, 64, 64), [0])])
    labels, width = torch.arange(IMAGES) % CLASSES, one.rows.shape[1]
    centres = torch.randn(CLASSES, width) * torch.linspace(0, 0.3, width)
    rows = centres[labels] + torch.randn(IMAGES, width)
    features = debias.FrozenFeatures(**vars(one) | {"rows": rows, "labels": labels})
    start = time.perf_counter()
    print(debias.refit(model, features))
    print(f"{(seconds := time.perf_counter() - start):.0f} s")
    write_results("refit_many", {"seconds": seconds})
