"""Build a model from its name in timm, torchvision or a hub, or from that of a preset."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch
import torchvision
from torch import Tensor, nn

from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import without_classifier
from occamnets.model import presets
from occamnets.model.blueprint import (
    Blueprint,
    is_timm_name,
    matching_blueprints,
    torchvision_names,
)
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap
from occamnets.sources.hub import Loaded, load_hub_model, names_a_hub_model
from occamnets.store.model import Backbone
from occamnets.store.run import load_backbone

PRESETS: dict[str, Callable[[int], OccamNet]] = {
    "occam_resnet18": presets.occam_resnet18,
    "occam_resnet18_w58": partial(presets.occam_resnet18, width=58),
    "occam_resnet18_64px": partial(presets.occam_resnet18, small_images=True),
    "occam_efficientnet_b2": presets.occam_efficientnet_b2,
    "occam_mobilenet_v3": presets.occam_mobilenet_v3,
}
_RESNET18 = Blueprint("occamnets", "narrow_resnet", {"width": 64})
# The standard model that the paper sets beside each preset, and its image size.
_COUNTERPARTS = {
    "occam_resnet18": (_RESNET18, 224),
    "occam_resnet18_w58": (_RESNET18, 224),
    "occam_resnet18_64px": (
        replace(_RESNET18, arguments={"width": 64, "stem": "small_images"}),
        64,
    ),
    "occam_efficientnet_b2": (Blueprint("torchvision", "efficientnet_b2"), 224),
    "occam_mobilenet_v3": (Blueprint("torchvision", "mobilenet_v3_large"), 224),
}
_TORCHVISION = "torchvision/"


def names_a_folder(name: str) -> bool:
    """Whether `name` is a folder that we may have written. A model of that name comes first."""
    return not _is_registered(name) and Path(name).is_dir() and not names_a_hub_model(name)


def is_from_hub(name: str) -> bool:
    return not _is_registered(name) and names_a_hub_model(name)


def _is_registered(name: str) -> bool:
    return name in PRESETS or is_timm_name(name) or name in torchvision_names()


def takes_one_size(name: str) -> bool:
    """Whether the model is built for one size of image, as a transformer is."""
    if is_from_hub(name):
        return True  # it may be, and its own size is always right
    if is_timm_name(name):
        config = timm.get_pretrained_cfg(name.partition(".")[0])
        return getattr(config, "fixed_input_size", False)
    return name.removeprefix(_TORCHVISION).startswith(("vit_", "maxvit_"))


def build_occamnet(
    name: str,
    num_classes: int,
    *,
    pretrained: bool = False,
    size: int | None = None,
    exits: Sequence[str] | None = None,
    max_head_width: int | None = None,
    keep_head: bool | None = None,
) -> tuple[OccamNet, Preprocessing]:
    """Build a preset, or add exits to the named model."""
    if name in PRESETS:
        if pretrained or exits or max_head_width:
            raise ValueError(
                f"{name} is the paper's model: its exits are fixed and it has no pretrained "
                "weights. Drop --exits, --max-head-width and --pretrained, or name a timm or "
                "torchvision model."
            )
        model = PRESETS[name](num_classes)
        return model, Preprocessing(size or model.cut.image_shape[1])
    backbone, preprocessing = build_backbone(name, pretrained=pretrained, size=size)
    example = torch.empty(1, 3, preprocessing.size, preprocessing.size)
    model = wrap(
        backbone,
        exits,
        num_classes=num_classes,
        example_input=example,
        keep_head=keep_head,
        max_head_width=max_head_width,
    )
    return model, preprocessing


def build_plain(
    name: str,
    num_classes: int,
    *,
    pretrained: bool = False,
    size: int | None = None,
    bare_logits: bool = True,
) -> tuple[nn.Module, Preprocessing, Blueprint]:
    """Build a model with a new classifier and no exits, and the blueprint that rebuilds it.

    Args:
        bare_logits: refuse a model that gives its logits in a dict, as transformers' do.
    """
    if name in PRESETS:
        if pretrained:
            raise ValueError(f"{name} has no pretrained weights. Drop --pretrained.")
        blueprint, usual_size = _COUNTERPARTS[name]
        blueprint = blueprint.for_classes(num_classes)
        return blueprint.build(), Preprocessing(size or usual_size), blueprint
    stock, preprocessing = build_backbone(name, pretrained=pretrained, size=size)
    arguments: dict[str, Any] = {"num_classes": num_classes}
    if is_from_hub(name):
        blueprint = _hub_blueprint(name, stock, preprocessing.size).for_classes(num_classes)
        if bare_logits and blueprint.library == "transformers":
            raise ValueError(
                f"{name} is a model of transformers, which --plain, lwbc and pretrain do not take. "
                "Train it with exits, as by --recipe finetune, or name its version in timm."
            )
    elif is_timm_name(name):
        blueprint = Blueprint("timm", name, arguments | _size_argument(name, size))
    else:
        if hasattr(stock, "transform_input"):  # GoogLeNet and Inception
            arguments.update(transform_input=stock.transform_input, aux_logits=False)
            arguments.update(init_weights=not pretrained)
        blueprint = Blueprint("torchvision", name.removeprefix(_TORCHVISION), arguments)
    model = blueprint.build()
    copy_matching_weights(stock.state_dict(), model)
    return model, preprocessing, blueprint


def open_backbone(name: str, pretrained: bool, size: int | None) -> Backbone:
    """Open a feature extractor: a named model, or the folder of `pretrain` or of a plain run."""
    if not names_a_folder(name):
        model, preprocessing, blueprint = build_plain(name, 2, pretrained=pretrained, size=size)
        return Backbone(without_classifier(model), preprocessing, blueprint)
    backbone = load_backbone(Path(name))
    if pretrained or size not in (None, backbone.preprocessing.size):
        raise ValueError(f"{name} has its own weights and size. Drop --pretrained and --size.")
    return backbone


def _hub_blueprint(name: str, model: nn.Module, size: int) -> Blueprint:
    known = {"num_classes": model.num_classes} if hasattr(model, "pretrained_cfg") else {}
    if blueprint := next(matching_blueprints(model, (3, size, size), known), None):
        return blueprint
    raise ValueError(
        f"{name} has settings that a saved folder could not rebuild. Use it in Python, or give it "
        "to speed-up with its own weights."
    )


def copy_matching_weights(state: Mapping[str, Tensor], model: nn.Module) -> None:
    """Load every tensor that fits, which leaves out a classifier for other classes."""
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    model.load_state_dict(
        {k: v for k, v in state.items() if shapes.get(k) == v.shape}, strict=False
    )


def build_backbone(
    name: str, *, pretrained: bool = False, size: int | None = None
) -> tuple[nn.Module, Preprocessing]:
    """Build the named model as it was published, to be trained for other classes."""
    model, own, *_ = load_named(name, pretrained, size)
    if own is None:
        raise ValueError(
            f"{name} does not say how its images are prepared. Save its image processor there "
            "with save_pretrained or, for timm, write the folder with save_for_hf."
        )
    if is_from_hub(name) and hasattr(model, "config"):  # we train for one class an image
        cast(Any, model).config.problem_type = None
    return model, replace(own, size=size or own.size)


def load_named(name: str, pretrained: bool, size: int | None) -> Loaded:
    """Load a model from a hub, timm or torchvision. A name that both have means timm's."""
    if is_from_hub(name):
        return load_hub_model(name, pretrained, size)
    in_timm = is_timm_name(name)
    if not in_timm and name.removeprefix(_TORCHVISION) not in torchvision_names():
        raise ValueError(_unknown_name(name))
    try:
        if in_timm:
            model = timm.create_model(name, pretrained=pretrained, **_size_argument(name, size))
            own = Preprocessing.of(timm.data.resolve_model_data_config(model))
        else:
            model, own = _torchvision_model(name.removeprefix(_TORCHVISION), pretrained)
    except Exception as error:  # an unknown tag, or any of the ways in which a download fails
        remedy = "Check the network, or drop --pretrained." if pretrained else "Check the name."
        raise ValueError(f"Cannot build {name}: {str(error).rstrip('.')}. {remedy}") from error
    if not in_timm and takes_one_size(name) and size not in (None, own.size):
        raise ValueError(
            f"{name} takes images of {own.size} px only, not {size}. Pass --size {own.size}, or "
            "name timm's version."
        )
    return Loaded(model, own, has_classifier=getattr(model, "num_classes", None) != 0)


def _unknown_name(name: str) -> str:
    if names_a_folder(name):
        return f"Only --method refit and lwbc start from a folder such as {name}. Name a model."
    known = [*timm.list_models(), *(_TORCHVISION + n for n in torchvision_names()), *PRESETS]
    bare = name.removeprefix("timm/")
    close = [bare] if is_timm_name(bare) else difflib.get_close_matches(name, known, n=1)
    nor = f", and no folder {name}" if "/" in name.removeprefix(_TORCHVISION) else ""
    return (
        f"There is no model {name!r}{nor}. {f'Did you mean {close[0]!r}? ' if close else ''}"
        f"Name one from timm, one from torchvision as in '{_TORCHVISION}resnet18', a Hugging "
        f"Face id or folder, or one of {', '.join(PRESETS)}."
    )


def _size_argument(name: str, size: int | None) -> dict[str, Any]:
    return {"img_size": size} if size and takes_one_size(name) else {}


def _torchvision_model(name: str, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    model = torchvision.models.get_model(name, weights=weights if pretrained else None)
    own = weights.transforms()
    size, share = own.crop_size[0], min(own.crop_size[0] / own.resize_size[0], 1.0)
    return model, Preprocessing(size, own.mean, own.std, share, own.interpolation.value)
