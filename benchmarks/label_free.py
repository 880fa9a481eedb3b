"""Speed up pretrained ResNet-50 without labels, on BAR's photos.

    python benchmarks/label_free.py train runs/bar.csv runs/label-free
    python benchmarks/label_free.py measure runs/bar.csv runs/label-free

bar_split.py writes the CSV. There are two trained models to speed up: `imagenet`, as published,
and `actions`, whose last layer is first fitted to BAR's six classes. Measure on an idle machine.
"""

import sys
from pathlib import Path

import torch
from calibrated import at_each_target
from common import write_results
from torch import nn
from torch.utils.data import DataLoader

import occamnets
from occamnets.data.dataset import ImageFiles, read_splits
from occamnets.data.samples import Splits, class_names
from occamnets.training.models import build_backbone

NAME, SIZE = "resnet50.a1_in1k", 160
EXITS = ["layer1", "layer2", "layer3.2", "layer3", "layer4"]


def photos(splits: Splits, name: str) -> torch.Tensor:
    _, preprocessing = build_backbone(NAME, size=SIZE)
    return torch.stack(list(ImageFiles([sample.path for sample in splits[name]], preprocessing)))


def fit_last_layer(model: nn.Module, images: torch.Tensor, splits: Splits) -> None:
    classes = class_names(splits)
    labels = torch.tensor([classes.index(sample.label) for sample in splits["train"]])
    with torch.no_grad():
        features = torch.cat([model.forward_features(x).mean(dim=(2, 3)) for x in images.split(8)])
    model.reset_classifier(len(classes))
    optimizer = torch.optim.AdamW(model.fc.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.fc(features), labels).backward()
        optimizer.step()


def train(splits: Splits, folder: Path) -> None:
    images = photos(splits, "train")
    for task in ("imagenet", "actions"):
        torch.manual_seed(0)
        trained = build_backbone(NAME, pretrained=True)[0].eval()
        trained.to(memory_format=torch.channels_last)
        if task == "actions":
            fit_last_layer(trained, images, splits)
        model = occamnets.wrap(
            trained, EXITS, example_input=images, keep_head=True, max_head_width=64
        )
        print(task, occamnets.distill(model, DataLoader(images, 16, shuffle=True), progress=True))
        occamnets.save(model, folder / task)


def measure(splits: Splits, folder: Path) -> None:
    validation, held_out = photos(splits, "val"), photos(splits, "test")
    results = {
        task: at_each_target(occamnets.load(folder / task), (validation,), (held_out,))
        for task in ("imagenet", "actions")
    }
    write_results("label_free", results)


if __name__ == "__main__":
    action, table, out = sys.argv[1:]
    {"train": train, "measure": measure}[action](read_splits(Path(table)), Path(out))
