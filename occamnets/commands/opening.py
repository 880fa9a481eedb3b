"""Open the trained classifier that a command is given: a run, or a name with its weights."""

from __future__ import annotations

import pickle
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.modules import classifier_of
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import abridged, clean_name, plain_spelling
from occamnets.serve.cascade import Cascade
from occamnets.serve.passes import TORCH
from occamnets.store.run import Run, load_run
from occamnets.training.devices import parse_device
from occamnets.training.models import build_backbone, build_plain

# Where training scripts put the weights. timm's own loader also takes the averaged ones first.
_NESTINGS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")


def open_run(folder: Path, device: str | None) -> Run:
    target, run = parse_device(device), load_run(folder)
    move(run.model, target)
    return run


def move(model: nn.Module, device: torch.device) -> None:
    """A cascade with a step for ONNX Runtime stays on the CPU."""
    steps = model.steps if isinstance(model, Cascade) else ()
    if device.type != "cpu" and all(step.runtime == TORCH for step in steps):
        model.to(device)


def open_trained(
    name: str, weights: Path | None, size: int | None
) -> tuple[nn.Module, Preprocessing]:
    """With the file's weights, or else the published ones."""
    if weights is None:
        model, preprocessing = build_backbone(name, pretrained=True, size=size)
        return model.eval(), preprocessing
    state = read_state_dict(weights)
    stock, preprocessing = build_backbone(name, size=size)
    key = f"{classifier_of(stock)[0]}.weight"
    prefixes = [each.removesuffix(key) for each in state if f".{each}".endswith(f".{key}")]
    # DataParallel, torch.compile and a LightningModule each put a name in front of every key.
    prefixes = [p for p in prefixes if p + next(iter(stock.state_dict())) in state]
    if not prefixes:
        raise ValueError(
            f"{weights} does not hold the weights of {name}: it has {abridged(list(state))}. Name "
            "the model that was trained."
        )
    if len(prefixes) > 1:
        raise ValueError(
            f"{weights} holds several models, under {abridged(prefixes)}. Save the state dict of "
            "the one to serve."
        )
    state = {k.removeprefix(prefixes[0]): v for k, v in state.items() if k.startswith(prefixes[0])}
    model, _, _ = build_plain(name, len(state[key]), size=size)
    # The side classifiers of Inception and GoogLeNet only train; `criterion` is Lightning's loss.
    state = {k: v for k, v in state.items() if not k.lower().startswith(("aux", "criterion."))}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:300]
        raise ValueError(
            f"The weights in {weights} do not fit {name}: {cause} Name the model that was trained, "
            "or build it in Python and call occamnets.speed_up."
        ) from error
    return model.eval(), preprocessing


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Safetensors, or what `torch.save` wrote. No code in the file is run."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. --weights names the saved state dict.")
    content: Any
    if file.suffix.lower() == ".safetensors":
        with reporting_damage(file):
            content = safetensors.torch.load_file(file)
    else:
        try:
            with torch.serialization.safe_globals([Namespace]):  # timm saves its arguments
                content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
            raise ValueError(
                f"{file} is damaged, or holds Python objects such as a whole model, which are not "
                "safe to open. Write torch.save(model.state_dict(), FILE), and give that."
            ) from error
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
    return state


def imagenet_classes(count: int) -> list[str] | None:
    """The WordNet ids of the ImageNet subset of that size, if timm knows one."""
    subset = timm.data.infer_imagenet_subset({"num_classes": count})
    return list(timm.data.ImageNetInfo(subset).label_names()) if subset else None


def read_class_names(file: Path, count: int) -> list[str]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    names = [name for line in lines if (name := plain_spelling(clean_name(line)))]
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"{file} must have a line for each of the model's {count:,} classes, all different, "
            f"and it has {len(names):,} lines with {len(set(names)):,} names."
        )
    return names


@torch.no_grad()
def keep_classes(model: Any, rows: Sequence[int]) -> None:
    """Cut the classifier down to these rows."""
    _, layer = classifier_of(model)
    for name, parameter in layer.named_parameters():
        setattr(layer, name, nn.Parameter(parameter[list(rows)]))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(rows))
    if hasattr(model, "num_classes"):
        model.num_classes = len(rows)
