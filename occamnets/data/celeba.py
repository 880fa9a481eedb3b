"""Read CelebA (Liu et al., 2015) in torchvision's layout, as the task of hair colour by sex."""

from __future__ import annotations

from pathlib import Path

from occamnets._common.files import reporting_damage
from occamnets.data.samples import Sample, Splits

_ATTRIBUTES, _PARTITION = "list_attr_celeba.txt", "list_eval_partition.txt"
_IMAGES = "img_align_celeba"
_SPLITS = {"0": "train", "1": "val", "2": "test"}
_PRESENT = {"1": True, "-1": False}


def is_celeba(folder: Path) -> bool:
    """torchvision's root, or the `celeba` in it."""
    return (_base(folder) / _ATTRIBUTES).is_file()


def read_celeba(folder: Path, with_test: bool) -> Splits:
    base = _base(folder)
    for needed in (base / _PARTITION, base / _IMAGES):
        if not needed.exists():
            raise FileNotFoundError(f"{needed} is missing. Download and unpack all of CelebA.")
    with reporting_damage(base / _ATTRIBUTES):
        _, header, *rows = _rows(base / _ATTRIBUTES)
        blond, male = header.index("Blond_Hair"), header.index("Male")
        samples = {
            name: _sample(base / _IMAGES / name, _PRESENT[values[blond]], _PRESENT[values[male]])
            for name, *values in rows
        }
    splits: Splits = {}
    with reporting_damage(base / _PARTITION):
        for name, number in _rows(base / _PARTITION):
            splits.setdefault(_SPLITS[number], []).append(samples[name])
    return {name: each for name, each in splits.items() if with_test or name != "test"}


def _base(folder: Path) -> Path:
    return folder if (folder / _ATTRIBUTES).is_file() else folder / "celeba"


def _rows(file: Path) -> list[list[str]]:
    return [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]


def _sample(path: Path, blond: bool, male: bool) -> Sample:
    label, group = "blond" if blond else "not blond", "male" if male else "female"
    return Sample(path, label, group, conflicting=blond == male)
