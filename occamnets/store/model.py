"""A run's model: an OccamNet, a plain classifier, or a committee's head on frozen features."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from occamnets._common.files import reporting_damage
from occamnets.debias import without_classifier
from occamnets.debias.committee.heads import Head, OnFeatures
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.store.formats import CONFIG, WEIGHTS_FILE
from occamnets.store.occamnet import read_occamnet, write_occamnet
from occamnets.store.weights import load_weights, write_weights


@dataclass(frozen=True)
class _PlainConfig:
    plain: Blueprint | None = None  # an OccamNet's config has none
    head: dict[str, int | float] | None = None


def write_model(model: nn.Module, draft: Path, blueprint: Blueprint) -> None:
    """Into a folder from `writing`."""
    if isinstance(model, OccamNet):
        write_occamnet(model, draft, blueprint)
        return
    head = {"head": model.head.arguments} if isinstance(model, OnFeatures) else {}
    write_weights(draft / WEIGHTS_FILE, model.state_dict())
    CONFIG.write(draft, {"plain": asdict(blueprint)} | head)


def read_model(folder: Path, backbone: nn.Module | None = None) -> tuple[nn.Module, Blueprint]:
    """In eval mode. Only an OccamNet may need a `backbone`."""
    config: Any = CONFIG.read(folder, _PlainConfig)
    if config.plain is None:
        return read_occamnet(folder, backbone)
    with reporting_damage(folder / CONFIG.name), torch.random.fork_rng([]):
        model = config.plain.build()
        if config.head is not None:
            model = OnFeatures(without_classifier(model), Head(**config.head))
    return load_weights(model, folder / WEIGHTS_FILE), config.plain
