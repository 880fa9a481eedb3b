"""A backbone with no classifier, as `occamnets pretrain` writes it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from occamnets._common.files import reporting_damage
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.model.blueprint import Blueprint
from occamnets.store.formats import BACKBONE, WEIGHTS_FILE
from occamnets.store.weights import load_weights, write_weights


class Backbone(NamedTuple):
    """A model that gives features."""

    model: nn.Module
    preprocessing: Preprocessing
    blueprint: Blueprint  # of the model with a classifier

    def blueprint_for(self, num_classes: int) -> Blueprint:
        return self.blueprint.for_classes(num_classes)


@dataclass(frozen=True)
class _Description:
    recipe: Blueprint
    preprocessing: Preprocessing
    options: Any = None


def write_backbone(backbone: Backbone, draft: Path, options: dict[str, Any]) -> None:
    write_weights(draft / WEIGHTS_FILE, backbone.model.state_dict())
    BACKBONE.write(draft, _Description(backbone.blueprint, backbone.preprocessing, options))


def read_backbone(folder: Path) -> Backbone:
    saved = BACKBONE.read(folder, _Description)
    with reporting_damage(folder / BACKBONE.name):
        model = without_classifier(saved.recipe.build())
    return Backbone(load_weights(model, folder / WEIGHTS_FILE), saved.preprocessing, saved.recipe)
