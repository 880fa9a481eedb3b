"""Read the checkpoint of another training script, and put its weights into a named model."""

from __future__ import annotations

import pickle
import textwrap
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
import yaml
from timm.layers import to_2tuple
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.probe import check_problem_type, classifier_of
from occamnets.data.preprocessing import TIMM_FITS, Preprocessing
from occamnets.data.spelling import abridged
from occamnets.model.blueprint import is_timm_name
from occamnets.model.net import LAYOUT_KEY
from occamnets.model.wrap import wrap
from occamnets.sources.hub import Loaded, problem_type
from occamnets.sources.names import build_backbone, build_plain, is_from_hub, takes_one_size
from occamnets.store.formats import as_record
from occamnets.store.model import Config, rebuild

# Where training scripts put the weights. timm's own loader also takes the averaged ones first.
_NESTINGS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
_WRAPPED_KEYS = ["thresholds", "exits.0.classifier.weight"]
_IN_PYTHON = "build it in Python and call occamnets.save or speed_up"

# Arguments that have all of these are taken to be from timm's train.py.
_ALWAYS_RECORDED = {"model", "img_size", "crop_pct", "mean", "std", "interpolation"}


def load_checkpoint(
    file: Path,
    name: str | None,
    size: int | None,
    exits: list[str] | None,
    prepare: Callable[[nn.Module], None],
    *,
    as_published: bool,
    needs_class_order: bool,
) -> Loaded:
    """Build the model `name` with the weights in `file`, without running any code in that file.

    Args:
        name: None for the one that the file records.
        exits: those of a wrapped model, if the file does not record them.
        prepare: edits the plain model, before any wrapping.
        as_published: take the preprocessing that was published for `name`, not the recorded one.
        needs_class_order: refuse a checkpoint whose classes were ordered by a file of the user's.
    """
    state, recorded, layout = _read(file)
    if name is None and not (recorded and is_timm_name(name := recorded.registered_name)):
        raise ValueError(
            f"{file} does not name a model of timm. Name the architecture that was trained, as in "
            f"`resnet50 --weights {file}`."
        )
    assert name is not None
    trained = name
    if is_wrapped := any(key.endswith(_WRAPPED_KEYS[-1]) for key in state):
        state = _without_wrappers(name, _WRAPPED_KEYS, state, file)
    if recorded:
        recorded.check_supported()
        trained, size = recorded.model_name(name), size or recorded.size
    elif name == "inception_v3" and any("AuxLogits." in key for key in state):
        trained = f"torchvision/{name}"  # timm's has the same keys, but for those
    if layout and takes_one_size(trained):
        size = size or layout["image_shape"][1]
    stock, published, blueprint = build_plain(trained, 2, size=size, bare_logits=False)
    if recorded and recorded.options:
        blueprint = replace(blueprint, arguments=blueprint.arguments | recorded.options)
        try:
            stock = blueprint.build()
        except Exception as error:  # each model checks its arguments in its own way
            raise ValueError(
                f"{recorded.describe()}, and that cannot be built here: {error!r:.300}. Instead, "
                f"{_IN_PYTHON}."
            ) from error
        trained = f"{trained} ({recorded.describe()})"  # for error messages
    if is_wrapped:
        count = len(state[_WRAPPED_KEYS[-1]])
    else:
        state = _without_wrappers(trained, list(stock.state_dict()), state, file)
        count = _count_in_own_head(state, stock, trained, file)
    prepare(model := blueprint.for_classes(count).build())
    if is_wrapped:
        model = _wrapped(model, state, layout, exits, file)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = textwrap.shorten(str(error).splitlines()[1], 300)
        raise ValueError(
            f"The weights in {file} do not fit {trained}: {cause} Name the model that was trained, "
            f"or {_IN_PYTHON}."
        ) from error
    if recorded is None:
        return Loaded(model, published if as_published else None)
    if recorded.class_map and needs_class_order:
        raise ValueError(
            f"{recorded.describe('class_map')}, which set the order of the classes. List them in "
            "that order with --classes FILE."
        )
    if as_published:  # the tag in `name` may not be the one that was trained
        return Loaded(model, build_backbone(name, size=size)[1])
    return Loaded(model, recorded.preprocessing(published))


def _read(file: Path) -> tuple[dict[str, Tensor], TimmArguments | None, dict[str, Any] | None]:
    """Read a state dict, with any arguments of timm's train.py and any OccamNet's layout."""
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
    with reporting_damage(file):
        layouts = (each.get(LAYOUT_KEY) for each in getattr(content, "_metadata", {}).values())
        layout = next(filter(None, layouts), None)
    return state, TimmArguments.find(file, arguments), layout


def _wrapped(
    backbone: nn.Module, state: dict[str, Tensor], layout: Any, exits: list[str] | None, file: Path
) -> nn.Module:
    """Build the OccamNet that `state` is of. Its shapes cannot tell one block from the next."""
    if layout is not None:
        own = {"backbone": None, "num_classes": len(state[_WRAPPED_KEYS[-1]]), "dtype": "float32"}
        with reporting_damage(file):
            config = as_record(Config, layout | own)
        return rebuild(config, backbone)
    if exits is None:
        raise ValueError(
            f"{file} does not record where its exits are. List them with --exits. If wrap chose "
            f"them, that is --exits {','.join(wrap(backbone).exit_names)}."
        )
    has_own_layer = f"exits.{len(exits) - 1}.classifier.weight" in state
    return wrap(backbone, exits, keep_head=None if has_own_layer else True)


def _count_in_own_head(state: dict[str, Tensor], stock: nn.Module, name: str, file: Path) -> int:
    """Count the classes in `state`, which must have the head that `stock` has."""
    head = classifier_of(stock)[0]
    own, key = stock.state_dict(), f"{head}.weight"
    missing = [each for each in own if each not in state]
    if key in missing and all(each.startswith(head.partition(".")[0]) for each in missing):
        others = abridged([each for each in state if each not in own]) or "nothing"
        raise ValueError(
            f"{file} has a different head from {name}: {others} in place of {key!r}. A state dict "
            f"does not say what lies between a head's layers, so {_IN_PYTHON}."
        )
    return len(state.get(key, own[key]))


def _without_wrappers(
    name: str, keys: list[str], state: dict[str, Tensor], file: Path
) -> dict[str, Tensor]:
    """Remove the prefix that DataParallel, torch.compile or Lightning puts before every key."""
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


@dataclass(frozen=True)
class TimmArguments:
    """The arguments of timm's train.py that affect the model or its input. None means unset."""

    file: str
    model: str
    gp: str | None = None
    bn_eps: float | None = None
    bn_tf: bool | None = None  # older versions' name for an epsilon of 1e-3
    split_bn: bool | None = None
    model_kwargs: dict[str, Any] | None = None
    task: str | None = None
    num_classes: int | None = None
    class_map: Any = None
    img_size: int | None = None
    input_size: tuple[int, int, int] | None = None
    in_chans: int | None = None
    input_img_mode: str | None = None
    naflex_loader: bool | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def find(cls, checkpoint: Path, stored: Any) -> TimmArguments | None:
        """Read the arguments `stored` in the checkpoint, or else the args.yaml beside it."""
        file = checkpoint
        if stored is None:
            with suppress(OSError, yaml.YAMLError):
                stored = yaml.safe_load((file := checkpoint.with_name("args.yaml")).read_bytes())
        values = getattr(stored, "__dict__", stored)
        if not (isinstance(values, Mapping) and values.keys() >= _ALWAYS_RECORDED):
            return None
        with reporting_damage(file):
            return msgspec.convert({**values, "file": file.name}, cls)

    def describe(self, *names: str) -> str:
        """List these arguments for an error message; by default, those that shape the model."""
        settings = [
            f"{name}={value!r:.200} (--{name.replace('_', '-')})"
            for name in names or ("model", "gp", "bn_eps", "bn_tf", "model_kwargs")
            if (value := getattr(self, name))
        ]
        return f"{self.file} records {', '.join(settings)}"

    def check_supported(self) -> None:
        subject = f"{self.describe('task')}, so this"
        check_problem_type(subject, problem_type(vars(self)), self.num_classes)
        channels, height, width = self.input_size or (3, 1, 1)
        built_height, built_width = to_2tuple(self.options.get("img_size"))
        unsupported = {
            "input_size": channels != 3 or height != width,
            "model_kwargs": self.options.get("in_chans", 3) != 3 or built_height != built_width,
            "in_chans": self.in_chans not in (None, 3),
            "input_img_mode": self.input_img_mode not in (None, "RGB"),
            "crop_pct": (self.crop_pct or 1) > 1,
            "naflex_loader": self.naflex_loader,
            "split_bn": self.split_bn,  # some versions drop each norm's activation with it
        }
        if names := [name for name, is_unsupported in unsupported.items() if is_unsupported]:
            raise ValueError(
                f"{self.describe(*names)}, which the commands cannot reproduce: they give square "
                "RGB crops to a model of timm.create_model. Build the model and prepare its images "
                "in Python, and call occamnets.speed_up there."
            )

    @property
    def registered_name(self) -> str:
        return self.model.removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")

    def model_name(self, given: str) -> str:
        """Name the model that was trained, and refuse a `given` name that contradicts it."""
        trained = self.registered_name
        is_same = given.partition(".")[0] == trained.partition(".")[0]
        if is_timm_name(trained) and (is_same or is_from_hub(given)):
            return trained
        if ":" in trained and is_from_hub(given):  # we fetch only what the user names
            return given
        raise ValueError(
            f"{self.describe('model')}, and {given} is another model, even if the weights fit it. "
            "Name the one that was trained, or build it in Python and call occamnets.speed_up."
        )

    @property
    def options(self) -> dict[str, Any]:
        """What train.py passed to `timm.create_model`."""
        options = {"global_pool": self.gp, "bn_eps": self.bn_eps or (1e-3 if self.bn_tf else None)}
        return {k: v for k, v in (options | (self.model_kwargs or {})).items() if v is not None}

    @property
    def size(self) -> int | None:
        """The side of the images, if it is not the published one."""
        option = self.options.get
        takes_any = option("dynamic_img_size") or option("strict_img_size") is False
        built_for = None if takes_any else to_2tuple(option("img_size"))[0]
        return self.input_size[1] if self.input_size else self.img_size or built_for

    def preprocessing(self, published: Preprocessing) -> Preprocessing:
        """Apply to the `published` preprocessing whatever these arguments changed."""
        fields: dict[str, Any] = {
            "size": self.size,
            "mean": self.mean and (self.mean * 3)[:3],
            "std": self.std and (self.std * 3)[:3],
            "crop_share": self.crop_pct,
            "interpolation": self.interpolation,
            "fit": TIMM_FITS.get(self.crop_mode or ""),
        }
        return replace(published, **{name: value for name, value in fields.items() if value})
