"""The data, models and settings of two_lines.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor

from occamnets._common.probe import classifier_of
from occamnets.data.biased_digits import UNBIASED, biased_digits, mnist_glyphs
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.paper.demo import P_BIAS

SOURCES = {
    "cifar100": "train/ and test/, with a folder for each class",
    "cifar10": "the same",
    "trashnet": "a folder for each class",
    "fashion": "Fashion-MNIST's four files",
    "mnist": "MNIST's",
}
Data = tuple[Tensor, Tensor, Tensor, Tensor]  # uint8 images and labels, to train on and to test


def photos(folder: Path, pick: Callable[[list[Path]], list[Path]], size: int) -> list[Tensor]:
    classes = sorted(each for each in folder.iterdir() if each.is_dir())
    files = [(f, y) for y, each in enumerate(classes) for f in pick(sorted(each.iterdir()))]
    images = [pil_to_tensor(Image.open(f).convert("RGB").resize((size, size))) for f, _ in files]
    return [torch.stack(images), torch.tensor([y for _, y in files])]


def _cifar(folder: Path, per_class: int) -> Data:
    """Files are sorted by their subclass, so they are taken at even steps. 5,000 are tested."""
    train = photos(folder / "train", lambda f: f[:: len(f) // per_class][:per_class], 32)
    return (*train, *photos(folder / "test", lambda files: files[::2], 32))


def _trashnet(folder: Path, size: int) -> Data:
    train = photos(folder, lambda files: [f for i, f in enumerate(files) if i % 4], size)
    return (*train, *photos(folder, lambda files: files[::4], size))


def _fashion(folder: Path) -> Data:
    parts = mnist_glyphs(folder, "train").take(0, 20_000), mnist_glyphs(folder, "t10k")
    return tuple(each for x, y in parts for each in (x[:, None].expand(-1, 3, -1, -1), y))


def _biased(folder: Path) -> Data:
    glyphs = (
        mnist_glyphs(folder, "train").take(0, 50_000),
        mnist_glyphs(folder, "t10k").take(0, 5000),
    )
    train = biased_digits(glyphs[0], p_bias=P_BIAS, size=64, seed=0)
    test = biased_digits(glyphs[1], p_bias=UNBIASED, size=64, seed=1)
    return train.images, train.labels, test.images, test.labels


def _resnet18(classes: int) -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)


def _dinov2(classes: int) -> nn.Module:
    from transformers import AutoModelForImageClassification as Classifier

    return Classifier.from_pretrained("facebook/dinov2-small", num_labels=classes)


@dataclass(frozen=True)
class Loop:
    source: str
    data: Callable[[Path], Data]
    classes: int
    build: Callable[[int], nn.Module] = _resnet18
    frozen: bool = False
    size: int = 96
    epochs: int = 8
    batch_size: int = 32
    lr: float = 1e-3
    flip: float = 0.5
    normalise: bool = True
    wrap_options: dict[str, Any] = field(default_factory=dict)
    least_gain: float = -1  # in points, over the plain model
    least_speedup: float = 0

    @property
    def has_twin(self) -> bool:
        """Whether the last exit trains as the plain model does. A frozen ResNet's is focused."""
        return self.build is _dinov2 or (self.build is _resnet18 and not self.frozen)

    def model(self) -> nn.Module:
        model = self.build(self.classes).requires_grad_(not self.frozen)
        classifier_of(model)[1].requires_grad_()
        return model

    def prepare(self, images: Tensor) -> Tensor:
        images = F.interpolate(images / 255, self.size, mode="bilinear")
        if not self.normalise:
            return images
        mean, std = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
        return (images - mean.to(images, non_blocking=True)) / std.to(images, non_blocking=True)


_CIFAR100 = partial(Loop, "cifar100", partial(_cifar, per_class=30), 100)
_TRASHNET = partial(Loop, "trashnet", partial(_trashnet, size=96), 6)
_SMALL = {"build": partial(NarrowResNet, width=32, blocks=1, stem="light"), "batch_size": 128}
_SCRATCH = partial(Loop, **_SMALL, classes=10, lr=3e-3, least_speedup=1.2)
# The demo's model and settings.
_DEMO = partial(
    Loop,
    data=_biased,
    classes=10,
    build=partial(NarrowResNet, width=16, blocks=1, stem="light"),
    size=64,
    epochs=5,
    batch_size=128,
    lr=0.05,
    flip=0,
    normalise=False,
    wrap_options={"exits": [f"layer{i}" for i in range(1, 5)], "min_head_width": 16},
)
LOOPS = {
    "ResNet-18, TrashNet": _TRASHNET(least_speedup=1),
    "ResNet-18, CIFAR-100": _CIFAR100(),
    "ResNet-18, CIFAR-100, 10 a class": Loop(
        "cifar100", partial(_cifar, per_class=10), 100, epochs=40
    ),
    "Frozen ResNet-18, TrashNet": _TRASHNET(frozen=True),
    "Frozen ResNet-18, CIFAR-100": _CIFAR100(frozen=True),
    "Frozen DINOv2, TrashNet": _TRASHNET(build=_dinov2, frozen=True, size=98),
    "From scratch, CIFAR-10": _SCRATCH("cifar10", partial(_cifar, per_class=2000), size=32),
    "From scratch, CIFAR-10, 10,000 images": Loop(
        "cifar10",
        partial(_cifar, per_class=1000),
        10,
        partial(NarrowResNet, width=16, blocks=1, stem="small_images"),
        size=32,
        batch_size=128,
        lr=1e-2,
    ),
    "From scratch, Fashion-MNIST": _SCRATCH("fashion", _fashion, size=28),
    "Biased digits": _DEMO("mnist", least_gain=15),
    "Biased Fashion-MNIST": _DEMO("fashion", least_gain=10),
}
