"""A run's model: an OccamNet, a plain classifier, or a committee's head on frozen features."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets.debias import without_classifier
from occamnets.debias.committee.heads import Head, OnFeatures
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.store.formats import CONFIG, WEIGHTS_FILE
from occamnets.store.occamnet import read_occamnet, write_occamnet
from occamnets.store.weights import read_weights, write_weights


@dataclass(frozen=True)
class _PlainConfig:
    plain: Blueprint | None = None  # an OccamNet's config has none
    head: dict[str, int | float] | None = None
    num_classes: int | None = None  # an OccamNet's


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
    state, _ = read_weights(folder / WEIGHTS_FILE)
    _check_num_classes(config, state, folder)
    if config.plain is None:
        return read_occamnet(folder, backbone)
    with reporting_damage(folder / CONFIG.name), torch.random.fork_rng([]):
        model = config.plain.build()
        if config.head is not None:
            model = OnFeatures(without_classifier(model), Head(**config.head))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _mismatch(folder, str(error).splitlines()[1].strip(" \t.")[:300]) from error
    return model.eval(), config.plain


def _check_num_classes(config: _PlainConfig, state: dict[str, Tensor], folder: Path) -> None:
    """Before anything is built, since a wrong number can take all of the memory."""
    count, layers = config.num_classes, "exits.0.classifier."
    if config.plain is not None:
        count, layers = config.plain.arguments.get("num_classes"), ""
    axes = 1 if config.head is None else 2  # a committee's layers are stacked
    widths = {n for k, value in state.items() if k.startswith(layers) for n in value.shape[:axes]}
    if count is not None and widths and count not in widths:
        raise _mismatch(
            folder, f"num_classes is {count!r:.20}, and no classifier there has as many"
        )


def _mismatch(folder: Path, cause: str) -> ValueError:
    return ValueError(
        f"{folder / CONFIG.name} is damaged, or was edited: it does not describe {WEIGHTS_FILE} "
        f"({cause}). Restore it. For other classes, load the model and train a new classifier."
    )
