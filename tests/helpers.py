"""Small models and data that many tests use."""

import shutil
import socket
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import occamnets
from occamnets.model.paper_backbones import NarrowResNet

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
LAYERS = ["layer1", "layer2", "layer3", "layer4"]
CLASSES = 5


def needs(relative_path):
    return pytest.mark.skipif(
        not (SHARED / relative_path).exists(), reason=f"needs ../shared/{relative_path}"
    )


def images(rows=8, height=48, width=None, channels=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(rows, channels, height, width or height, generator=generator)
    return noise * (0.5 + 2 * torch.rand(rows, 1, 1, 1, generator=generator))


def labels(rows=8, seed=0):
    return torch.randint(CLASSES, (rows,), generator=torch.Generator().manual_seed(seed))


def tinted(rows):
    """Noise whose tint is its class, and the labels."""
    target = torch.randint(CLASSES, (rows,))
    tints = torch.cat([torch.eye(3), -torch.eye(3)])[target, :, None, None]
    return torch.randn(rows, 3, 32, 32) + tints, target


def train(model, criterion, steps, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-3)
    for _ in range(steps):
        batch, target = tinted(32)
        optimizer.zero_grad()
        criterion(model(batch), target).backward()
        optimizer.step()
        after_step()
    return model


def tiny_resnet():
    return NarrowResNet(CLASSES, width=8, blocks=1, stem="light")


def tiny_occamnet(**options):
    return occamnets.wrap(tiny_resnet(), LAYERS, example_input=images(1), **options)


def stock(name, **arguments):
    if name.startswith("torchvision/"):
        name = name.removeprefix("torchvision/")
        if name in ("googlenet", "inception_v3"):
            arguments["init_weights"] = False
        return torchvision.models.get_model(name, num_classes=CLASSES, **arguments)
    return timm.create_model(name, num_classes=CLASSES, **arguments)


@torch.no_grad()
def as_if_trained(model, batch):
    """Fresh norms are identities or zeros, which would hide a wrong fold or a wrong branch."""
    momenta = {}
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            momenta[module], module.momentum = module.momentum, 1.0
            if module.affine:
                module.weight.uniform_(0.5, 1.0)
                module.bias.normal_(0, 0.1)
    model.train()(batch)
    for module, momentum in momenta.items():
        module.momentum = momentum
        module.running_var += 0.01 * module.running_var.mean()
    return model.eval()


@torch.no_grad()
def spread_over_exits(model, batch):
    """Sets the gates so that some rows leave at each exit. Returns each row's exit."""
    last = len(model.exits) - 1
    model.set_gates(0.5, read_margin=False)
    gate_logits = model.eval().forward_exits(batch).gate_logits.double()
    exits = torch.full((len(batch),), last)
    for j in range(1, last):
        staying = (exits == last).nonzero()[:, 0]
        ranked = gate_logits[staying, j].sort(descending=True)
        leaving = len(staying) // (last - j + 1)
        above, below = ranked.values[leaving - 1 : leaving + 1]
        assert above > below, "the gate cannot tell these rows apart"
        # A logit of 1 and -1 on the two sides of the threshold, so rounding decides nothing.
        layer = model.exits[j].gate[-1]
        layer.bias -= (above + below) / 2
        layer.weight *= 2 / (above - below)
        layer.bias *= 2 / (above - below)
        exits[staying[ranked.indices[:leaving]]] = j
    return exits


def gradient_holders(model):
    return {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


class HostReads(TorchDispatchMode):
    """Lists the operators that, on a GPU, would make the host wait for their result."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:  # only with a mask
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.operators += [func] * bool(reads or func is torch.ops.aten.is_nonzero.default)
        return func(*args, **(kwargs or {}))


def write_photo(path, color, seed=0, size=(40, 36)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + color).clip(0, 255).astype(np.uint8)).save(path, "PNG")
    return path


COLORS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def write_class_folders(root, per_class=4, classes=COLORS):
    first = {"val": 1000, "test": 2000}.get(root.name, 0)  # no image is in two splits
    for name in classes:
        for i in range(per_class):
            write_photo(root / name / f"{i}.png", COLORS[name], seed=first + i)
    return root


def write_coco_on_places(root, rows=18):
    """Small files in the published layout. Red rises with the class, and `g` is on every third."""
    root.mkdir(parents=True, exist_ok=True)
    y = np.arange(rows, dtype=np.int32) // 2 % 9
    for name in ("train", "valsgtest", "sgtest", "idtest", "oodtest", "anotest"):
        seed = int(name == "train")  # no command scores a training image
        with h5py.File(root / f"{name}.h5py", "w") as file:
            pixels = np.random.default_rng(seed).random((rows, 3, 64, 64), dtype=np.float32)
            pixels[:, 0] = y[:, None, None] / 8
            file["images"] = pixels
            if name != "anotest":
                file["y"] = y
            if name in ("train", "idtest"):
                file["g"] = (np.arange(rows) % 3 == 2).astype(np.int32)
    return root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def left_by_each_kill(folder, write):
    """Copies of `folder` as a kill would leave it, before each rename or deletion, and after."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    def copying_first(operation):
        def operate(path, *args, **kwargs):
            if path.is_relative_to(folder):
                copy()
            return operation(path, *args, **kwargs)

        return operate

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        write()
    copy()
    return copies
