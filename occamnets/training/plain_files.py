"""Save and load a model with no exits, in the two files that an OccamNet takes."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.files import read_json, reporting_damage, write_json
from occamnets.debias import without_classifier
from occamnets.debias.committee.heads import Head
from occamnets.model.blueprint import Blueprint
from occamnets.model.saving import CONFIG_FILE, FORMAT_VERSION, PLAIN_KEY, WEIGHTS_FILE
from occamnets.model.weights import read_weights, write_weights


class OnFeatures(nn.Module):
    """LWBC's main classifier, on the backbone whose features it learned from."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).flatten(1))


def write_plain(model: nn.Module, folder: Path, blueprint: Blueprint) -> None:
    config: dict[str, Any] = {PLAIN_KEY: asdict(blueprint)}
    if isinstance(model, OnFeatures):
        config["head"] = model.head.arguments
    write_weights(folder / WEIGHTS_FILE, model.state_dict(), signature=torch.zeros(0))
    write_json(folder / CONFIG_FILE, config, FORMAT_VERSION)


def holds_plain(folder: Path) -> bool:
    file = folder / CONFIG_FILE
    return file.is_file() and PLAIN_KEY in read_json(file, FORMAT_VERSION)


def load_plain(folder: Path) -> tuple[nn.Module, Blueprint]:
    """In eval mode."""
    config = read_json(folder / CONFIG_FILE, FORMAT_VERSION)
    with reporting_damage(folder / CONFIG_FILE), torch.random.fork_rng([]):
        blueprint = Blueprint(**config[PLAIN_KEY])
        model = blueprint.build()
        if "head" in config:
            model = OnFeatures(without_classifier(model), Head(**config["head"]))
    load_weights(model, folder)
    return model.eval(), blueprint


def load_weights(model: nn.Module, folder: Path) -> None:
    state, _ = read_weights(folder / WEIGHTS_FILE)
    with reporting_damage(folder / WEIGHTS_FILE):
        model.load_state_dict(state)
