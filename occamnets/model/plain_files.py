"""Save and load a model with no exits, in the two files that an OccamNet takes."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from occamnets.model.files import read_json, reporting_damage, write_json
from occamnets.model.recipe import Recipe
from occamnets.model.saving import CONFIG_FILE, FORMAT_VERSION, PLAIN_KEY, WEIGHTS_FILE
from occamnets.model.weights import read_weights, write_weights


def write_plain(model: nn.Module, folder: Path, recipe: Recipe) -> None:
    write_weights(folder / WEIGHTS_FILE, model.state_dict(), signature=torch.zeros(0))
    write_json(folder / CONFIG_FILE, {PLAIN_KEY: asdict(recipe)}, FORMAT_VERSION)


def holds_plain(folder: Path) -> bool:
    file = folder / CONFIG_FILE
    return file.is_file() and PLAIN_KEY in read_json(file, FORMAT_VERSION)


def load_plain(folder: Path) -> tuple[nn.Module, int]:
    """The model, in eval mode, and its number of classes."""
    config = read_json(folder / CONFIG_FILE, FORMAT_VERSION)
    with reporting_damage(folder / CONFIG_FILE), torch.random.fork_rng([]):
        recipe = Recipe(**config[PLAIN_KEY])
        model, num_classes = recipe.build(), recipe.arguments["num_classes"]
    state, _ = read_weights(folder / WEIGHTS_FILE)
    with reporting_damage(folder / WEIGHTS_FILE):
        model.load_state_dict(state)
    return model.eval(), num_classes
