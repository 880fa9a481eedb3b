"""Take the exits off an OccamNet again."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from occamnets._common.copying import deep_copy, unwrapped
from occamnets._common.probe import agree, classifier_of, logits_of, model_name, noise, probing
from occamnets.backbone.cut import restore
from occamnets.model.edits import resize_classifier
from occamnets.model.metadata import metadata_of, remember, serving_shape
from occamnets.model.net import OccamNet, check_occamnet


def unwrap(model: OccamNet, *, strict: bool = True) -> nn.Module:
    """Return a copy of an OccamNet without its exits, with the original class and state dict keys.

    Examples:
        >>> import occamnets, timm
        >>> model = occamnets.wrap(timm.create_model("resnet10t"), keep_head=True)
        >>> type(unwrap(model)).__name__
        'ResNet'

    The copy gives the last exit's logits, without `calibrate`'s temperature. Layers that `wrap`
    dropped, such as auxiliary classifiers, come back with fresh weights.

    Args:
        model: The OccamNet. It is not changed.
        strict: Raise ValueError if a plain model cannot reproduce the last exit, because that is a
            new head or uses activation-weighted pooling. With `False` you get the trained backbone
            anyway, and must train its classifier.
    """
    check_occamnet(model := unwrapped(model), "unwrap")
    if model.cut.removed is None:
        raise ValueError("This pickle is too old to unwrap. Pass it through save and load first.")
    with torch.inference_mode(False), torch.random.fork_rng([]):
        copy = deep_copy(model)
        plain = copy.freeze_backbone(False).backbone if copy.backbone_frozen else copy.backbone
        kept = set(plain.modules())
        restore(plain, model.cut.removed)
        for layer in plain.modules():
            if layer not in kept and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
        if copy.moved_layer is not None:
            plain.set_submodule(copy.exits[-1].moved_from, copy.moved_layer)
        _set_class_count(plain, model, kept)
    if strict and (difference := _difference(model, plain)):
        raise ValueError(
            f"The last exit {difference}, so a plain {model_name(plain)} cannot answer as it does. "
            "unwrap(model, strict=False) gives the trained backbone, and "
            "occamnets.debias.refit(plain, training_batches, strength=0) then fits its classifier. "
            "To train the model's own classifier from the start, wrap it with keep_head=True."
        )
    remember(plain, metadata_of(model, model.num_classes, serving_shape(model)))
    return plain


def _set_class_count(plain: Any, model: OccamNet, kept: set[nn.Module]) -> None:
    """Follow `wrap(num_classes=...)` and `reset_classifier`, in the layer and in its records."""
    count = model.num_classes
    with suppress(ValueError):  # it had no classifier
        if classifier_of(plain)[1] not in kept and not model.cut.keeps_classifier:
            resize_classifier(plain, count)
    for owner in (plain, getattr(plain, "config", None)):
        for name in ("num_classes", "num_labels"):
            if getattr(owner, name, 0) not in (0, count):
                setattr(owner, name, count)


def _difference(model: OccamNet, plain: nn.Module) -> str | None:
    if not model.cut.keeps_classifier:
        return "is a new head, and not the model's own classifier"
    if model.exits[-1].focus:
        return "uses activation-weighted pooling"
    with probing(model), probing(plain):
        images = noise(model, model.cut.image_shape)
        expected = model.forward_exits(images).exit_logits[:, -1]
        return None if agree(logits_of(plain(images)), expected) else "was edited or hooked"
