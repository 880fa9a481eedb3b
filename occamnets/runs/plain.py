"""Models with no exits: a plain classifier, one on frozen features, and a bare backbone."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.files import read_json, reporting_damage, write_json
from occamnets._common.records import as_record
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.debias.committee.heads import Head
from occamnets.model.blueprint import Blueprint
from occamnets.model.saving import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE
from occamnets.model.weights import read_weights, write_weights
from occamnets.runs.folder import BACKBONE_FILE

PLAIN_KEY = "plain"


class OnFeatures(nn.Module):
    """LWBC's main classifier, on the backbone whose features it learned from."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).flatten(1))


class Backbone(NamedTuple):
    """A model that gives features."""

    model: nn.Module
    preprocessing: Preprocessing
    blueprint: Blueprint  # of the model with a classifier

    def blueprint_for(self, num_classes: int) -> Blueprint:
        arguments = self.blueprint.arguments | {"num_classes": num_classes}
        return replace(self.blueprint, arguments=arguments)


def write_plain(model: nn.Module, draft: Path, blueprint: Blueprint) -> None:
    """The two files that an OccamNet takes."""
    config: dict[str, Any] = {PLAIN_KEY: asdict(blueprint)}
    if isinstance(model, OnFeatures):
        config["head"] = model.head.arguments
    write_weights(draft / WEIGHTS_FILE, model.state_dict())
    write_json(draft / CONFIG_FILE, config, FORMAT_VERSION)


def holds_plain(folder: Path) -> bool:
    file = folder / CONFIG_FILE
    return file.is_file() and PLAIN_KEY in read_json(file, FORMAT_VERSION)


def read_plain(folder: Path) -> tuple[nn.Module, Blueprint]:
    """In eval mode."""
    config = read_json(folder / CONFIG_FILE, FORMAT_VERSION)
    with reporting_damage(folder / CONFIG_FILE), torch.random.fork_rng([]):
        blueprint = as_record(Blueprint, config[PLAIN_KEY])
        model = blueprint.build()
        if "head" in config:
            as_record(dict[str, float], config["head"])
            model = OnFeatures(without_classifier(model), Head(**config["head"]))
    _load_weights(model, folder)
    return model.eval(), blueprint


def write_backbone(backbone: Backbone, draft: Path, options: dict[str, Any]) -> None:
    write_weights(draft / WEIGHTS_FILE, backbone.model.state_dict())
    fields = {"recipe": asdict(backbone.blueprint), "preprocessing": asdict(backbone.preprocessing)}
    write_json(draft / BACKBONE_FILE, fields | {"options": options}, FORMAT_VERSION)


def read_backbone(folder: Path) -> Backbone:
    fields = read_json(folder / BACKBONE_FILE, FORMAT_VERSION)
    with reporting_damage(folder / BACKBONE_FILE):
        blueprint = as_record(Blueprint, fields["recipe"])
        preprocessing = as_record(Preprocessing, fields["preprocessing"])
        model = without_classifier(blueprint.build())
    _load_weights(model, folder)
    return Backbone(model, preprocessing, blueprint)


def _load_weights(model: nn.Module, folder: Path) -> None:
    if not (folder / WEIGHTS_FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS_FILE}. Copy the whole folder.")
    state, _ = read_weights(folder / WEIGHTS_FILE)
    with reporting_damage(folder / WEIGHTS_FILE):
        model.load_state_dict(state)
