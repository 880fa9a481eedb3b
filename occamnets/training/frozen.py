"""A backbone that gives features: from a NAME, from `occamnets pretrain`, or from a plain run."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from occamnets._common.files import read_json, reporting_damage, write_json
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.model.blueprint import Blueprint
from occamnets.model.saving import WEIGHTS_FILE
from occamnets.model.weights import write_weights
from occamnets.training.models import build_plain, names_a_folder
from occamnets.training.plain_files import OnFeatures, holds_plain, load_plain, load_weights
from occamnets.training.run import load_run

FORMAT_VERSION = 1
BACKBONE_FILE = "backbone.json"


class Backbone(NamedTuple):
    model: nn.Module
    preprocessing: Preprocessing
    blueprint: Blueprint  # of the model with a classifier

    def blueprint_for(self, num_classes: int) -> Blueprint:
        return replace(
            self.blueprint, arguments=self.blueprint.arguments | {"num_classes": num_classes}
        )


def open_backbone(name: str, pretrained: bool, size: int | None) -> Backbone:
    if Path(name).parent.name not in ("", "torchvision") and not Path(name).is_dir():
        raise FileNotFoundError(f"There is no folder {name}. Check --model.")
    if not names_a_folder(name):
        model, preprocessing, blueprint = build_plain(name, 2, pretrained=pretrained, size=size)
        return Backbone(without_classifier(model), preprocessing, blueprint)
    folder = Path(name)
    if (folder / BACKBONE_FILE).exists():
        backbone = _read_backbone(folder)
    elif holds_plain(folder):
        model, blueprint = load_plain(folder)
        model = model.backbone if isinstance(model, OnFeatures) else without_classifier(model)
        backbone = Backbone(model, load_run(folder).preprocessing, blueprint)
    else:
        raise ValueError(
            f"{folder} holds no backbone. Give the --out folder of `occamnets pretrain`, or of "
            "`occamnets train --plain`."
        )
    if pretrained or size not in (None, backbone.preprocessing.size):
        raise ValueError(f"{folder} has its own weights and size. Drop --pretrained and --size.")
    return backbone


def write_backbone(backbone: Backbone, folder: Path, options: dict[str, Any]) -> None:
    write_weights(folder / WEIGHTS_FILE, backbone.model.state_dict(), signature=torch.zeros(0))
    fields = {"recipe": asdict(backbone.blueprint), "preprocessing": asdict(backbone.preprocessing)}
    write_json(folder / BACKBONE_FILE, fields | {"options": options}, FORMAT_VERSION)


def _read_backbone(folder: Path) -> Backbone:
    fields = read_json(folder / BACKBONE_FILE, FORMAT_VERSION)
    with reporting_damage(folder / BACKBONE_FILE):
        blueprint, preprocessing = (
            Blueprint(**fields["recipe"]),
            Preprocessing(**fields["preprocessing"]),
        )
        model = without_classifier(blueprint.build())
    load_weights(model, folder)
    return Backbone(model, preprocessing, blueprint)
