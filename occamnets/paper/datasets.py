"""Read the papers' data sets as they are published: CelebA, COCO-on-Places and Biased MNISTv2."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from occamnets._common.display import with_progress
from occamnets._common.files import reporting_damage
from occamnets.data.biased_digits import FACTORS, BiasedDigits
from occamnets.data.samples import DataSource, Sample, Splits

_ATTRIBUTES, _PARTITION = "list_attr_celeba.txt", "list_eval_partition.txt"
_IMAGES = "img_align_celeba"
_SPLITS = {"0": "train", "1": "val", "2": "test"}
_PRESENT = {"1": True, "-1": False}
# Without the attribute, and with it.
_NAMES = {"blond_hair": ("not blond", "blond"), "male": ("female", "male")}
# The LWBC paper's tasks. In both, men with the attribute and women without it go against the bias.
_PAPERS_TASKS = {("blond_hair", "male"), ("heavy_makeup", "male")}

CLASSES = ("boat", "airplane", "truck", "dog", "zebra", "horse", "bird", "train", "bus")
ANOMALIES = "anotest.h5py"

_SUFFIX = ".h5py"
_SCORED_ANOMALIES = 100  # as in both papers: average precision depends on how rare they are
_GROUPS = ("majority", "minority")
# By split. The paper tunes and reports on backgrounds that are seen, but no longer spurious.
_TRAINING_FILES = {"train": "train", "val": "valsgtest"}
_OTHER_FILES = {"test": "sgtest"} | {n: n for n in ("idtest", "oodtest", "validtest", "valoodtest")}
# No image in these has its class's own background, though `g` is 0 throughout the first.
_SHIFTED_FILES = ("valsgtest", "sgtest", "valoodtest", "oodtest")

_PAPERS_BIAS = "full_0.95"
_VALIDATION_BIAS = "full_0.5"  # where the authors' code takes its validation images, at every level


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


def is_coco_on_places(folder: Path) -> bool:
    return any(map(is_part, _files(folder, with_test=True).values()))


def is_part(path: Path) -> bool:
    """Whether this is one of the set's HDF5 files."""
    return path.suffix == _SUFFIX and path.is_file()


def read_coco_on_places(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table()
    files = _files(source.path, with_test)
    splits = {name: _read(file) for name, file in files.items() if file.exists()}
    return {name: samples for name, samples in splits.items() if samples}


def rows(file: Path) -> list[Path]:
    """The paths of its images. Of the anomalies, those that the benchmark scores."""
    with _opened(file) as content:
        paths = [file / str(row) for row in range(len(content["images"]))]
    return paths[:_SCORED_ANOMALIES] if file.name == ANOMALIES else paths


def read_image(path: Path) -> Image.Image:
    with _opened(path.parent) as content:
        pixels = content["images"][int(path.name)]
        if not (pixels.min() >= -0.01 and pixels.max() <= 1.01):  # resizing can overshoot
            raise ValueError(f"image {path.name} has pixels outside 0 to 1")
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0))


def _files(folder: Path, with_test: bool) -> dict[str, Path]:
    stems = _TRAINING_FILES | (_OTHER_FILES if with_test else {})
    return {name: folder / f"{stem}{_SUFFIX}" for name, stem in stems.items()}


def _read(file: Path) -> list[Sample]:
    with _opened(file) as content:
        if "y" not in content:
            raise ValueError("it has no labels, 'y'")
        labels = _names(content, "y", CLASSES)
        if file.stem in _SHIFTED_FILES:
            groups = ["minority"] * len(labels)
        else:
            groups = _names(content, "g", _GROUPS) if "g" in content else []
    return [Sample(p, labels[i], groups[i] if groups else None) for i, p in enumerate(rows(file))]


def _names(content: Any, column: str, names: tuple[str, ...]) -> list[str]:
    numbers = content[column][()].ravel()
    if len(numbers) != len(content["images"]) or not np.isin(numbers, range(len(names))).all():
        raise ValueError(
            f"its {column!r} must be one integer for each image, from 0 to {len(names) - 1}"
        )
    return [names[int(number)] for number in numbers]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise ImportError(f'Reading {file} needs h5py: pip install "occamnets[hdf5]"') from error
    try:
        with h5py.File(file, "r", locking=False) as content:
            shape: tuple[int, ...] = getattr(content.get("images"), "shape", ())
            if len(shape) != 4 or shape[1] != 3:
                raise ValueError("it has no 'images' of shape (N, 3, height, width)")
            yield content
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{file} is not a COCO-on-Places file: {error}. Download or generate it again."
        ) from error


def is_archive(folder: Path) -> bool:
    """Its root, or the folder of one bias level."""
    return (folder / "trainval.json").exists() or any(folder.glob("full_*/trainval.json"))


def read_archive(source: DataSource, with_test: bool) -> Splits:
    source.check_needs_no_table()
    level = _bias_level(source.path)
    root = level.resolve().parent if level == source.path else source.path
    images = _read_part(level / "trainval")
    splits = {"train": _chosen(images, root / "train_ixs.json")}
    if (root / _VALIDATION_BIAS / "trainval.json").exists():
        images = _read_part(root / _VALIDATION_BIAS / "trainval")
    splits["val"] = _chosen(images, root / "val_ixs.json")
    if with_test:
        splits["test"] = list(_read_part(root / "full" / "test").values())
    return {name: samples for name, samples in splits.items() if samples}


def _chosen(images: dict[int, Sample], file: Path) -> list[Sample]:
    with reporting_damage(_existing(file)):
        return [images[index] for index in json.loads(file.read_bytes())]


def _bias_level(folder: Path) -> Path:
    if (folder / "trainval.json").exists():
        return folder
    levels = sorted(file.parent for file in folder.glob("full_*/trainval.json"))
    if len(levels) > 1 and folder / _PAPERS_BIAS not in levels:
        names = ", ".join(level.name for level in levels)
        raise ValueError(f"{folder} has several bias levels: {names}. Give one, as in {levels[0]}.")
    return levels[0] if len(levels) == 1 else folder / _PAPERS_BIAS


def _read_part(images: Path) -> dict[int, Sample]:
    file = images.with_suffix(".json")
    with reporting_damage(_existing(file)):
        return {
            record["index"]: Sample(
                images / f"{record['index']:d}.jpg",
                f"{record['digit']:d}",
                factors=_factors(record),
            )
            for record in json.loads(file.read_bytes())
        }


def _factors(record: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    names = [name for name in FACTORS if f"{name}_ix" in record]
    # Only the published records hold the digit's box. Their position's number is the scale's.
    if "digit_position" in record:
        names = [name for name in names if name != "digit_position"]
    return tuple((name, str(record[f"{name}_ix"])) for name in names)


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Unpack the whole Biased MNISTv2 archive.")
    return file


def write_archive(root: Path, splits: Mapping[str, BiasedDigits], p_bias: float) -> None:
    train, val, level = splits["train"], splits["val"], root / f"full_{p_bias:g}"
    _write_json(root / "full" / "test.json", _write_images(root / "full" / "test", splits["test"]))
    records = _write_images(level / "trainval", train)
    records += _write_images(level / "trainval", val, first=len(train))
    _write_json(root / "train_ixs.json", list(range(len(train))))
    _write_json(root / "val_ixs.json", list(range(len(train), len(records))))
    _write_json(level / "trainval.json", records)  # last, as it is what marks an archive


def _write_images(folder: Path, digits: BiasedDigits, first: int = 0) -> list[dict[str, int]]:
    masks = folder.with_name(f"{folder.name}_masks")
    for each in (folder, masks):
        each.mkdir(parents=True, exist_ok=True)
    for row in with_progress(range(len(digits)), "Writing images"):
        image = Image.fromarray(digits.images[row].permute(1, 2, 0).numpy())
        image.save(folder / f"{first + row}.jpg", quality=98, subsampling=0)
        Image.fromarray(digits.masks[row].numpy()).save(masks / f"{first + row}.png")
    columns = {"digit": digits.labels} | {f"{f}_ix": values for f, values in digits.factors.items()}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [
        {"index": i, **dict(zip(columns, row, strict=True))} for i, row in enumerate(rows, first)
    ]


def _write_json(file: Path, content: list[Any]) -> None:
    file.write_text(json.dumps(content), encoding="utf-8")
