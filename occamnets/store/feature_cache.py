"""Cache a frozen backbone's features in a file, under a hash of each image's content."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from occamnets._common.display import with_progress
from occamnets._common.files import replacing
from occamnets._common.probe import noise, probing
from occamnets.data.dataset import ImageFiles
from occamnets.data.images import has_transparency, hash_of, image_hashes
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import extract_features
from occamnets.store.formats import checksum, read_weights, write_weights
from occamnets.store.model import Backbone

FORMAT_VERSION = 1


class Features(NamedTuple):
    rows: Tensor
    hashes: list[int]
    computed: int  # the number of images that were not in the file


def cached_features(
    backbone: Backbone,
    paths: Sequence[Path],
    file: Path,
    *,
    may_replace: bool,
    batch_size: int,
    workers: int,
) -> Features:
    """Give the features of these images in order, and compute and add those that the file lacks.

    A file that is damaged, or is from another backbone, is refused unless `may_replace`.
    """
    made_by = torch.tensor([FORMAT_VERSION, _backbone_hash(backbone)])
    with probing(model := backbone.model):  # an older file may hold less of each image
        width = model(noise(model, (3, *[backbone.preprocessing.size] * 2)))[0].numel()
    rows = {key: row for key, row in _read(file, made_by, may_replace).items() if len(row) == width}
    hashes = image_hashes(paths)
    # Flattening changes only the images with transparency, so the rest keep their rows.
    flattened = [backbone.preprocessing.flatten and has_transparency(path) for path in paths]
    keys = [~key if changed else key for key, changed in zip(hashes, flattened, strict=True)]
    missing = {key: path for key, path in zip(keys, paths, strict=True) if key not in rows}
    if missing:
        images = ImageFiles(list(missing.values()), backbone.preprocessing)
        batches = with_progress(DataLoader(images, batch_size, num_workers=workers), "Features")
        rows.update(zip(missing, extract_features(backbone.model, batches).cpu(), strict=True))
        state = {"images": torch.tensor(list(rows)), "features": torch.stack(list(rows.values()))}
        with replacing(file) as partial:
            write_weights(partial, state | {"made_by": made_by})
    return Features(torch.stack([rows[key] for key in keys]), hashes, len(missing))


def _read(file: Path, made_by: Tensor, may_replace: bool) -> dict[int, Tensor]:
    if not file.exists():
        return {}
    try:
        state = read_weights(file)
    except ValueError:
        state = {}
    if "made_by" in state and state["made_by"].equal(made_by):
        return dict(zip(state["images"].tolist(), state["features"], strict=True))
    if may_replace:
        return {}
    problem = (
        "holds features from another backbone, or from other weights or preprocessing"
        if "made_by" in state
        else "is not a feature cache, or is damaged"
    )
    raise ValueError(f"{file} {problem}. Give --features a new file's name.")


def _backbone_hash(backbone: Backbone) -> int:
    settings = asdict(backbone.preprocessing)
    del settings["flatten"]
    for name in ("fit", "white_level"):  # as version 0.1.0 hashed it, where they change nothing
        if settings[name] == getattr(Preprocessing, name):
            del settings[name]
    parts = [
        backbone.blueprint.name,
        settings,
        checksum({key: value.cpu() for key, value in backbone.model.state_dict().items()}),
    ]
    return hash_of(json.dumps(parts).encode())
