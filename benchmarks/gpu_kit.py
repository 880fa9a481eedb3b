"""Pack a trained ResNet-50 and its photos small enough to carry to a GPU that has no network.

    python benchmarks/gpu_kit.py ImageNet-20 runs/gpu-kit

The model keeps the photos' 20 classes, and its convolutions are stored in 8 bits for each channel.
It takes the photos in val/ to calibrate on, and those in test/ to test on.
It also holds msgspec's wheels for Linux on x86-64, since that machine's Python may lack it.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

MODEL = "resnet50.a1_in1k"
_WEIGHTS = "weights.safetensors"
_PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def pack(photos: Path, kit: Path) -> None:
    val, test = (ImageFolder(photos / split) for split in ("val", "test"))
    splits = {"calibration": val.samples, "test": test.samples}
    for split, samples in splits.items():
        for number, (file, label) in enumerate(samples):
            (folder := kit / split / val.classes[label]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / f"{number}{Path(file).suffix}")
    names = timm.data.ImageNetInfo().label_names()
    state = timm.create_model(MODEL, pretrained=True).state_dict()
    rows = [names.index(name) for name in val.classes]
    state |= {key: state[key][rows] for key in ("fc.weight", "fc.bias")}
    save_file(in_8_bits(state), kit / _WEIGHTS)
    download_wheels(kit / "wheels")


def download_wheels(folder: Path) -> None:
    """One for each Python, since the GPU's may not be this one."""
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    pip += ["--platform=manylinux2014_x86_64", "--platform=manylinux_2_28_x86_64"]
    for python in _PYTHONS:
        subprocess.run([*pip, f"--python-version={python}", "-d", folder, "msgspec"], check=True)


def in_8_bits(state: dict[str, Tensor]) -> dict[str, Tensor]:
    packed = dict(state)
    for name, weight in state.items():
        if weight.ndim == 4:
            scale = weight.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-30) / 127
            packed[name], packed[f"{name}.scale"] = (weight / scale).round().to(torch.int8), scale
    return packed


def in_float(packed: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: value * packed[f"{name}.scale"] if value.dtype == torch.int8 else value
        for name, value in packed.items()
        if not name.endswith(".scale")
    }


def read_model(kit: Path) -> nn.Module:
    if not (kit / _WEIGHTS).is_file():
        raise FileNotFoundError(f"{kit} holds no kit. Make one with benchmarks/gpu_kit.py.")
    state = in_float(load_file(kit / _WEIGHTS))
    model = timm.create_model(MODEL, num_classes=len(state["fc.bias"]))
    model.load_state_dict(state)
    return model.eval()


def read_photos(kit: Path, split: str, size: int, every: int = 1) -> tuple[Tensor, Tensor]:
    """Shuffled, and prepared as the model takes them."""
    config = timm.data.resolve_data_config(
        {"input_size": (3, size, size)}, timm.get_pretrained_cfg(MODEL).to_dict()
    )
    photos = ImageFolder(kit / split, timm.data.create_transform(**config))
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))[::every]
    images, labels = zip(*(photos[row] for row in order.tolist()), strict=True)
    return torch.stack(images), torch.tensor(labels)


if __name__ == "__main__":
    pack(*map(Path, sys.argv[1:]))
