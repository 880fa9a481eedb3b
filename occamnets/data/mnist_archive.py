"""Read Biased MNISTv2 as it is published, and write generated digits in the same layout."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from occamnets._common.files import reporting_damage
from occamnets._common.progress import with_progress
from occamnets.data.biased_digits import FACTORS, BiasedDigits
from occamnets.data.samples import DataSource, Sample, Splits

_PAPERS_BIAS = "full_0.95"
_VALIDATION_BIAS = "full_0.5"  # where the authors' code takes its validation images, at every level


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
