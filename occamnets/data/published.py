"""Read the papers' data sets as they are published: Biased MNISTv2, COCO-on-Places and CelebA."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from occamnets._common.files import reporting_damage
from occamnets.data.biased_digits import FACTORS
from occamnets.data.images import hdf5_images, open_hdf5
from occamnets.data.samples import NUMBERED_SPLITS, DataSource, Sample, Splits

_PAPERS_BIAS = "full_0.95"
_VALIDATION_BIAS = "full_0.5"  # where the authors' code takes its validation images, at every level

_COCO_CLASSES = ("boat", "airplane", "truck", "dog", "zebra", "horse", "bird", "train", "bus")
# Each split's file. The paper tunes and reports on backgrounds that are seen, but not spurious.
_COCO_FILES = {"train": "train", "val": "valsgtest", "test": "sgtest"}
_COCO_FILES |= {name: name for name in ("idtest", "oodtest", "validtest", "valoodtest")}
# No image in these has its class's own background, though `g` is 0 throughout the first.
_SHIFTED_FILES = ("valsgtest", "sgtest", "valoodtest", "oodtest")

_CELEBA_ATTRIBUTES = "list_attr_celeba.txt"
# The names for lacking an attribute and for having it.
_CELEBA_NAMES = {"blond_hair": ("not blond", "blond"), "male": ("female", "male")}
# The LWBC paper's tasks. In both, men with the attribute and women without it go against the bias.
_CELEBA_TASKS = {("blond_hair", "male"), ("heavy_makeup", "male")}


def _read_biased_mnist(source: DataSource, with_test: bool) -> Splits:
    """Read the archive from its root, or from the folder of one bias level."""
    source.check_needs_no_table()
    level = _bias_level(source.path)
    root = level.resolve().parent if level == source.path else source.path
    digits = _digits(level / "trainval")
    splits = {"train": _indexed(digits, root / "train_ixs.json")}
    if (root / _VALIDATION_BIAS / "trainval.json").exists():
        digits = _digits(root / _VALIDATION_BIAS / "trainval")
    splits["val"] = _indexed(digits, root / "val_ixs.json")
    if with_test:
        splits["test"] = list(_digits(root / "full" / "test").values())
    return {name: samples for name, samples in splits.items() if samples}


def _bias_level(folder: Path) -> Path:
    if (folder / "trainval.json").exists():
        return folder
    levels = sorted(file.parent for file in folder.glob("full_*/trainval.json"))
    if len(levels) > 1 and folder / _PAPERS_BIAS not in levels:
        names = ", ".join(level.name for level in levels)
        raise ValueError(f"{folder} has several bias levels: {names}. Give one, as in {levels[0]}.")
    return levels[0] if len(levels) == 1 else folder / _PAPERS_BIAS


def _digits(folder: Path) -> dict[int, Sample]:
    """Read the records beside a folder of images, by index."""
    samples = {}
    with reporting_damage(file := folder.with_suffix(".json")):
        for record in _archive_json(file):
            if "digit_position" in record:  # a published record, whose number repeats the scale's
                record.pop("digit_position_ix", None)
            factors = tuple((f, str(record[f"{f}_ix"])) for f in FACTORS if f"{f}_ix" in record)
            path = folder / f"{record['index']:d}.jpg"
            samples[record["index"]] = Sample(path, f"{record['digit']:d}", factors=factors)
    return samples


def _indexed(digits: dict[int, Sample], file: Path) -> list[Sample]:
    with reporting_damage(file):
        return [digits[index] for index in _archive_json(file)]


def _archive_json(file: Path) -> Any:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Unpack the whole Biased MNISTv2 archive.")
    return json.loads(file.read_bytes())


def _read_coco_on_places(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table()
    names = _COCO_FILES if with_test else ("train", "val")
    files = {name: source.path / f"{_COCO_FILES[name]}.h5py" for name in names}
    return {name: found for name, f in files.items() if f.exists() and (found := _coco_samples(f))}


def _coco_samples(file: Path) -> list[Sample]:
    with open_hdf5(file) as content:
        if "y" not in content:
            raise ValueError("it has no labels, 'y'")
        labels = _coco_column(content, "y", _COCO_CLASSES)
        groups: list[Any] = [None] * len(labels)
        if file.stem in _SHIFTED_FILES:
            groups = ["minority"] * len(labels)
        elif "g" in content:
            groups = _coco_column(content, "g", ("majority", "minority"))
    return list(map(Sample, hdf5_images(file), labels, groups))


def _coco_column(content: Any, column: str, names: tuple[str, ...]) -> list[str]:
    numbers = content[column][()].ravel()
    if len(numbers) != len(content["images"]) or not np.isin(numbers, range(len(names))).all():
        raise ValueError(
            f"its {column!r} must be one integer for each image, from 0 to {len(names) - 1}"
        )
    return [names[int(number)] for number in numbers]


def _read_celeba(source: DataSource, with_test: bool) -> Splits:
    """Read CelebA from torchvision's root, or from the `celeba` folder in it."""
    source.check_needs_no_table(but=("label", "group"))
    base = source.path if (source.path / _CELEBA_ATTRIBUTES).is_file() else source.path / "celeba"
    partition, images = base / "list_eval_partition.txt", base / "img_align_celeba"
    for needed in (partition, images):
        if not needed.exists():
            raise FileNotFoundError(f"{needed} is missing. Download and unpack all of CelebA.")
    label = source.columns.get("label", "blond_hair").lower()
    group = source.columns.get("group", "male").lower()
    labels, groups = (_has_attribute(base / _CELEBA_ATTRIBUTES, name) for name in (label, group))
    splits: Splits = {}
    with reporting_damage(partition):
        for file, number in _words_by_line(partition):
            conflicting = labels[file] == groups[file] if (label, group) in _CELEBA_TASKS else None
            names = _celeba_name(label, labels[file]), _celeba_name(group, groups[file])
            sample = Sample(images / file, *names, conflicting=conflicting)
            splits.setdefault(NUMBERED_SPLITS[number], []).append(sample)
    return {name: each for name, each in splits.items() if with_test or name != "test"}


def _has_attribute(file: Path, name: str) -> dict[str, bool]:
    with reporting_damage(file):
        _, header, *rows = _words_by_line(file)
        if name in (known := [each.lower() for each in header]):
            column, present = known.index(name), {"1": True, "-1": False}
            return {image: present[values[column]] for image, *values in rows}
    raise ValueError(f"CelebA has no attribute {name!r}. Choose from: {', '.join(header)}.")


def _words_by_line(file: Path) -> list[list[str]]:
    return [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]


def _celeba_name(attribute: str, present: bool) -> str:
    words = attribute.replace("_", " ")
    return _CELEBA_NAMES.get(attribute, (f"not {words}", words))[present]


# The reader for a folder that holds a file of this pattern.
READERS = {
    "trainval.json": _read_biased_mnist,
    "full_*/trainval.json": _read_biased_mnist,
    **{f"{stem}.h5py": _read_coco_on_places for stem in _COCO_FILES.values()},
    _CELEBA_ATTRIBUTES: _read_celeba,
    f"celeba/{_CELEBA_ATTRIBUTES}": _read_celeba,
}
