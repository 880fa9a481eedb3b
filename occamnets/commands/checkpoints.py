"""Read the checkpoint of another training script, and put its weights into a named model."""

from __future__ import annotations

import pickle
import textwrap
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.modules import classifier_of
from occamnets.commands.timm_arguments import TimmArguments
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import abridged
from occamnets.training.models import build_plain

# Where training scripts put the weights. timm's own loader also takes the averaged ones first.
_NESTINGS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
_IN_PYTHON = "build it in Python and call occamnets.speed_up"


class Checkpoint(NamedTuple):
    file: Path
    state: dict[str, Tensor]
    arguments: TimmArguments | None  # if timm's train.py wrote it


def read_checkpoint(file: Path) -> Checkpoint:
    """Safetensors, or what `torch.save` wrote. No code in the file is run."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. --weights names the saved state dict.")
    content: Any
    if file.suffix.lower() == ".safetensors":
        with reporting_damage(file):  # safetensors opens no path that is not UTF-8
            content = safetensors.torch.load(file.read_bytes())
    else:
        try:
            with torch.serialization.safe_globals([Namespace]), file.open("rb") as stream:
                content = torch.load(stream, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise ValueError(
                f"{file} is damaged, or holds Python objects such as a whole model, which are not "
                "safe to open. Write torch.save(model.state_dict(), FILE), and give that."
            ) from error
    arguments = content.get("args") if isinstance(content, Mapping) else None
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _NESTINGS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    items = content.items() if isinstance(content, Mapping) else ()
    if not (state := {str(key): value for key, value in items if isinstance(value, Tensor)}):
        raise ValueError(
            f"{file} holds no state dict, bare or under one of {', '.join(_NESTINGS)}. Write "
            "torch.save(model.state_dict(), FILE), and give that."
        )
    return Checkpoint(file, state, TimmArguments.find(file, arguments))


def load_model(
    name: str, checkpoint: Checkpoint, size: int | None
) -> tuple[nn.Module, Preprocessing]:
    """The model that was trained, and the preprocessing that was published for it.

    It has as many classes as the weights have, and any options that the checkpoint records.
    """
    file, recorded = checkpoint.file, checkpoint.arguments
    if recorded:
        recorded.check_supported()
        name, size = recorded.model_name(name), size or recorded.size
    elif name == "inception_v3" and any("AuxLogits." in key for key in checkpoint.state):
        name = f"torchvision/{name}"  # timm's has the same keys, but for those
    stock, published, blueprint = build_plain(name, 2, size=size, bare_logits=False)
    if recorded and recorded.options:
        blueprint = replace(blueprint, arguments=blueprint.arguments | recorded.options)
        try:
            stock = blueprint.build()
        except Exception as error:  # each model checks its arguments in its own way
            raise ValueError(
                f"{recorded.describe()}, and that cannot be built here: {error!r:.300}. Instead, "
                f"{_IN_PYTHON}."
            ) from error
        name = f"{name} ({recorded.describe()})"  # for the errors below
    state, head = _own_state(name, stock, checkpoint), classifier_of(stock)[0]
    own, key = stock.state_dict(), f"{head}.weight"
    missing = [each for each in own if each not in state]
    if key in missing and all(each.startswith(head.partition(".")[0]) for each in missing):
        others = abridged([each for each in state if each not in own]) or "nothing"
        raise ValueError(
            f"{file} has another head than {name}: {others} in place of {key!r}. A state dict does "
            f"not say what lies between a head's layers, so {_IN_PYTHON}."
        )
    model = blueprint.for_classes(len(state.get(key, own[key]))).build()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = textwrap.shorten(str(error).splitlines()[1], 300)
        raise ValueError(
            f"The weights in {file} do not fit {name}: {cause} Name the model that was trained, "
            f"or {_IN_PYTHON}."
        ) from error
    return model, published


def _own_state(name: str, stock: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """DataParallel, torch.compile and a LightningModule each put a name in front of every key."""
    file, state, keys = checkpoint.file, checkpoint.state, list(stock.state_dict())
    prefixes = [each.removesuffix(keys[0]) for each in state if f".{each}".endswith(f".{keys[0]}")]
    prefixes = [p for p in prefixes if 2 * sum(p + key in state for key in keys) > len(keys)]
    if not prefixes:
        raise ValueError(
            f"{file} does not hold the weights of {name}: it has {abridged(list(state))}. Name "
            "the model that was trained, and torchvision's as torchvision/NAME."
        )
    if len(prefixes) > 1:
        raise ValueError(
            f"{file} holds several models, under {abridged(prefixes)}. Save the state dict of "
            "the one to serve."
        )
    state = {k.removeprefix(prefixes[0]): v for k, v in state.items() if k.startswith(prefixes[0])}
    # The side classifiers of Inception and GoogLeNet only train; `criterion` is Lightning's loss.
    return {k: v for k, v in state.items() if not k.lower().startswith(("aux", "criterion."))}
