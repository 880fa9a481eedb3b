"""`occamnets demo`: a small ResNet and its OccamNet, trained alike on biased digits."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset

from occamnets.backbone.probe import placement
from occamnets.data.biased_digits import UNBIASED, biased_digits
from occamnets.data.dataset import ImageBytes
from occamnets.data.glyphs import Glyphs, font_glyphs, mnist_glyphs
from occamnets.evaluation.class_maps import draw_class_maps
from occamnets.evaluation.metrics import observe, summarize
from occamnets.inference.benchmark import benchmark
from occamnets.loss.occam_loss import OccamLoss
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.model.wrap import wrap
from occamnets.training.devices import make_accelerator
from occamnets.training.loop import Schedule, Trainer

P_BIAS = 0.75
_SIZE = 64
_TEST_IMAGES = 5000
_BATCH_SIZE = 128
# Chosen for both models on unbiased validation images; docs/results.md has the search.
_LEARNING_RATE = 0.05
_TAU_0 = 0.85  # on this task the first usable exit is the best one
_HEAD_WIDTH = 16  # the default would outweigh so small a backbone
_EXITS = ("layer1", "layer2", "layer3", "layer4")


def demo(
    digits: Path | None, picture: Path, *, seed: int, epochs: int, images: int
) -> dict[str, Any]:
    """Both models keep their last epoch, and are scored once, on unbiased images."""
    train_digits, test_digits = _glyphs(digits, images, seed)
    train_images = biased_digits(train_digits, p_bias=P_BIAS, size=_SIZE, seed=2 * seed)
    test_images = biased_digits(test_digits, p_bias=UNBIASED, size=_SIZE, seed=2 * seed + 1) / 255
    dataset = StackDataset(ImageBytes(train_images), train_digits.labels)  # type: ignore[arg-type]
    batches = list(zip(test_images.split(250), test_digits.labels.split(250), strict=True))

    torch.manual_seed(seed)
    plain = NarrowResNet(num_classes=10, width=16, blocks=1, stem="light")
    occam = wrap(plain, _EXITS, example_input=test_images, min_head_width=_HEAD_WIDTH)
    schedule = Schedule(epochs, _BATCH_SIZE, _LEARNING_RATE, weight_decay=0.0, seed=seed)
    for title, model, criterion in (
        ("Plain ResNet, epoch", plain, nn.CrossEntropyLoss()),
        ("OccamNet, epoch", occam, OccamLoss(tau_0=_TAU_0)),
    ):
        trainer = Trainer(model, criterion, dataset, schedule, make_accelerator())
        for _ in range(epochs):
            trainer.train_epoch(title)

    scores = summarize(observe(occam, batches))
    timing = benchmark(occam, test_images[:256], repeats=15)
    draw_class_maps(occam, test_images[:10], test_digits.labels[:10], picture)
    return {
        "digits": "fonts" if digits is None else "mnist",
        "p_bias": P_BIAS,
        "seed": seed,
        "erm": {"accuracy": _accuracy(plain, batches)},
        "occam": {
            "accuracy": scores.accuracy,
            "exit_rates": scores.exit_rates,
            "exit_accuracy": scores.exit_accuracy,
            "speedup": timing.speedup,
            "speedup_over_eager": timing.speedup_over_eager,
        },
        "picture": str(picture),
    }


def _glyphs(folder: Path | None, count: int, seed: int) -> tuple[Glyphs, Glyphs]:
    test_count = min(count, _TEST_IMAGES)
    if folder is None:
        digits = "0123456789"
        return font_glyphs(digits, count, 2 * seed), font_glyphs(digits, test_count, 2 * seed + 1)
    train, test = mnist_glyphs(folder, "train"), mnist_glyphs(folder, "t10k")
    return train.first(count), test.first(test_count)


@torch.no_grad()
def _accuracy(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    model.eval()
    right = [model(x.to(*placement(model))).argmax(dim=1).cpu() == y for x, y in batches]
    return float(torch.cat(right).double().mean())
