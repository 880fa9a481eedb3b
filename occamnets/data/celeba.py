"""Read CelebA (Liu et al., 2015) in torchvision's layout: one attribute, grouped by another."""

from __future__ import annotations

from pathlib import Path

from occamnets._common.files import reporting_damage
from occamnets.data.samples import DataSource, Sample, Splits

_ATTRIBUTES, _PARTITION = "list_attr_celeba.txt", "list_eval_partition.txt"
_IMAGES = "img_align_celeba"
_SPLITS = {"0": "train", "1": "val", "2": "test"}
_PRESENT = {"1": True, "-1": False}
# Without the attribute, and with it.
_NAMES = {"blond_hair": ("not blond", "blond"), "male": ("female", "male")}
# The LWBC paper's tasks. In both, men with the attribute and women without it go against the bias.
_PAPERS_TASKS = {("blond_hair", "male"), ("heavy_makeup", "male")}


def is_celeba(folder: Path) -> bool:
    """torchvision's root, or the `celeba` in it."""
    return (_base(folder) / _ATTRIBUTES).is_file()


def read_celeba(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table(but=("label", "group"))
    base = _base(source.path)
    for needed in (base / _PARTITION, base / _IMAGES):
        if not needed.exists():
            raise FileNotFoundError(f"{needed} is missing. Download and unpack all of CelebA.")
    label = source.columns.get("label", "blond_hair").lower()
    group = source.columns.get("group", "male").lower()
    labels, groups = (_attribute(base / _ATTRIBUTES, name) for name in (label, group))

    def sample(file: str) -> Sample:
        conflicting = labels[file] == groups[file] if (label, group) in _PAPERS_TASKS else None
        names = _name(label, labels[file]), _name(group, groups[file])
        return Sample(base / _IMAGES / file, *names, conflicting=conflicting)

    splits: Splits = {}
    with reporting_damage(base / _PARTITION):
        for file, number in _rows(base / _PARTITION):
            splits.setdefault(_SPLITS[number], []).append(sample(file))
    return {name: each for name, each in splits.items() if with_test or name != "test"}


def _base(folder: Path) -> Path:
    return folder if (folder / _ATTRIBUTES).is_file() else folder / "celeba"


def _rows(file: Path) -> list[list[str]]:
    return [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]


def _attribute(file: Path, name: str) -> dict[str, bool]:
    """Whether each image has it."""
    with reporting_damage(file):
        _, header, *rows = _rows(file)
        if name in (known := [each.lower() for each in header]):
            column = known.index(name)
            return {image: _PRESENT[values[column]] for image, *values in rows}
    raise ValueError(f"CelebA has no attribute {name!r}. Choose from: {', '.join(header)}.")


def _name(attribute: str, present: bool) -> str:
    words = attribute.replace("_", " ")
    return _NAMES.get(attribute, (f"not {words}", words))[present]
