"""Digits whose one shortcut is their colour, and three kinds of frozen features of them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from filelock import FileLock
from held_batches import HeldBatches
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import StackDataset
from torchvision.transforms.functional import normalize, to_pil_image

from occamnets import debias
from occamnets._common.devices import make_accelerator
from occamnets.data import BiasedDigits, biased_mnist
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.sources.names import build_backbone
from occamnets.training.loop import LoadedBatches, Objective, Schedule, Trainer

SIZE, BATCH = 32, 128
SCHEDULE = Schedule(6, 0.02)
_P_BIAS = 0.98
_COUNTS = {"train": 10_000, "val": 2_000, "test": 4_000}
_OTHER_FACTORS = ("digit_scale", "digit_position", "texture", "letter")


@cache
def splits(mnist: Path) -> dict[str, BiasedDigits]:
    return {
        name: biased_mnist(
            mnist,
            name,
            p_bias=_P_BIAS if name == "train" else None,
            size=SIZE,
            without=_OTHER_FACTORS,
            count=count,
        )
        for name, count in _COUNTS.items()
    }


def conflicting(digits: BiasedDigits) -> Tensor:
    return ~digits.majority["digit_color"]


def resnet(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return NarrowResNet(10, 16, 1, "light")


def held(digits: BiasedDigits) -> HeldBatches:
    return HeldBatches(digits.images, digits.labels, BATCH, make_accelerator().device)


def train(trainer: Trainer, epochs: int) -> None:
    while trainer.epochs_done < epochs:
        trainer.train_epoch()


def _supervised(digits: BiasedDigits) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    model, objective = resnet(0), Objective(nn.CrossEntropyLoss())
    trainer = Trainer(model, objective, held(digits), SCHEDULE, make_accelerator(), seed=0)
    train(trainer, SCHEDULE.epochs)
    return debias.without_classifier(model), nn.Identity()


def _imagenet(digits: BiasedDigits) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    model, usual = build_backbone("resnet18.a1_in1k", pretrained=True)
    return (
        debias.without_classifier(model).to(memory_format=torch.channels_last),
        lambda x: normalize(F.interpolate(x, 2 * SIZE, mode="bilinear"), usual.mean, usual.std),
    )


def _byol(digits: BiasedDigits) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    from occamnets.paper.byol import BYOL, CosineDistance, TwoViews

    views = TwoViews(Preprocessing(SIZE, (0, 0, 0), (1, 1, 1)), least_crop=0.4)
    pictures = _Transformed(list(map(to_pil_image, digits.images)), views)
    accelerator, schedule = make_accelerator(), Schedule(10, 0.01, 0.01)
    batches = LoadedBatches(StackDataset(pictures, digits.labels), BATCH, 0, accelerator)
    backbone = debias.without_classifier(resnet(0))
    model, objective = (
        BYOL(backbone, SIZE, schedule.epochs * len(batches)),
        Objective(CosineDistance()),
    )
    train(Trainer(model, objective, batches, schedule, accelerator, seed=0), schedule.epochs)
    return backbone, nn.Identity()


class _Transformed:
    def __init__(self, pictures: list, transform: Callable) -> None:
        self.pictures, self.transform = pictures, transform

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(self.pictures[index])


BACKBONES = {"supervised": _supervised, "imagenet": _imagenet, "byol": _byol}


@cache
def features(kind: str, mnist: Path, work: Path) -> dict[str, Tensor]:
    """By split. All seeds share them."""
    file = work / f"{kind}.safetensors"
    with FileLock(work / f"{kind}.lock"):
        if not file.exists():
            save_file(_extract(kind, mnist), file)
    return load_file(file)


def _extract(kind: str, mnist: Path) -> dict[str, Tensor]:
    backbone, prepare = BACKBONES[kind](splits(mnist)["train"])
    return {
        name: debias.extract_features(
            backbone, (prepare(images / 255) for images in digits.images.split(BATCH))
        ).cpu()
        for name, digits in splits(mnist).items()
    }
