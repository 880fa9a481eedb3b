"""Check, before an OccamNet is saved, that `load` would build the same exits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.probe import noise, placement, probing
from occamnets.model.blueprint import layer_type
from occamnets.model.head import ExitHead, KeptHead, make_head
from occamnets.model.net import OccamNet

_TRAINING_SETTINGS = {"training", "momentum", "inplace", "p"}
_PROBE_SCALES = (1, 10, 100)  # large values show a hook that only clips


def check_round_trip(model: OccamNet, *, is_called: bool = True) -> None:
    """Raise ValueError unless stock exits with the model's weights compute what it does.

    Args:
        model: has no pruned or parametrised weights. Its backbone is not checked.
        is_called: False if only its stages are run, so that its own `forward` does not matter.
    """
    with torch.random.fork_rng([]), probing(model):
        edit = next(_edits(model, is_called), None)
    if edit is not None:
        raise ValueError(
            f"load could not open this model as it is, since wrap does not build {edit}. Undo that "
            "edit or merge it into the weights, as PEFT's merge_and_unload does, or else keep the "
            "model with torch.save(model.state_dict(), FILE). Nothing was written."
        )


def _edits(model: OccamNet, is_called: bool) -> Iterator[str]:
    """Name what was edited. Take only the first, since each test needs the earlier ones to pass."""
    state = model.state_dict()
    yield from (key for key, value in state.items() if not isinstance(value, Tensor))  # quantised
    if model.cut.kept:
        attached = set(model.backbone._modules) - set(model.cut.kept)
        yield from (
            f"backbone.{key}"
            for key in model.backbone.state_dict()
            if key.split(".")[0] in attached
        )
    stock = _with_stock_exits(model)
    shapes = [
        {(key, value.shape) for key, value in each.items()} for each in (state, stock.state_dict())
    ]
    yield from sorted(key for key, _ in shapes[0] ^ shapes[1])

    # The same tensors take the same kernels, so the outputs must match exactly.
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not name.startswith("backbone."):
            owner, _, attribute = name.rpartition(".")
            setattr(stock.get_submodule(owner), attribute, tensor)
    moved = model.moved_layer
    if moved is not None and type(moved) is model.exits[-1].moved_type is not nn.Linear:
        stock.exits[-1].classifier = moved  # `load` takes this subclass from the backbone
    built = dict(stock.exits.named_modules(prefix="exits"))
    for name, layer in model.exits.named_modules(prefix="exits"):
        if not _is_built_as(layer, built.get(name)):
            yield f"{name} as it is now"

    # Accelerate's wrapper changes only the precision.
    is_called = is_called and "_original_forward" not in vars(model)
    if changed := changed_output(model, stock, is_called):
        yield f"the hook, subclass or assigned method that changes {changed}"


def changed_output(model: OccamNet, other: OccamNet, is_called: bool = False) -> str | None:
    """Name the first output in which two models that share their weights differ at all."""
    with torch.compiler.set_stance("force_eager"):
        outputs, expected = _outputs(model, is_called), _outputs(other, is_called)
    for name, output in outputs.items():
        try:
            torch.testing.assert_close(output, expected[name], rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError):
            return name
    return None


def _with_stock_exits(model: OccamNet) -> OccamNet:
    """Build an OccamNet that shares the model's backbone, and has new heads."""
    cut, options, heads = model.cut, model.head_options, {}
    carried: Any = (noise(model, cut.image_shape),)
    for name, stage, own in zip(model.exit_names, cut.eval, model.exits, strict=True):
        feature_map, carried = stage(model.backbone, carried, cut.image_shape[1:])
        channels, is_last = feature_map.shape[1], name == model.exit_names[-1]
        head: Any
        if not stage.classifier:
            head = make_head(channels, model.num_classes, options, is_last)
            if isinstance(head, ExitHead) and "strided" in own._buffers:
                head.set_strided(bool(own.get_buffer("strided") > 0.5))
        else:
            head = KeptHead(channels, options, getattr(own, "linear_layer", None))
            if (moved := model.moved_layer) is not None:
                has_bias = getattr(moved, "bias", None) is not None
                head.classifier = nn.Linear(carried[0].shape[1], model.num_classes, has_bias)
                head.moved_from = own.moved_from
        heads[name] = head.to(*placement(model))
    return OccamNet(model.backbone, cut, heads, options)


def _is_built_as(layer: nn.Module, built: nn.Module | None) -> bool:
    """Compare two layers' settings, which outputs can miss: dilation does nothing to a 1x1 map."""
    return (
        isinstance(built, layer_type(layer))
        and not _has_assigned_method(layer)
        and all(
            vars(layer).get(name, value) == value
            for name, value in vars(built).items()
            if not name.startswith("_") and name not in _TRAINING_SETTINGS
        )
    )


def _has_assigned_method(layer: nn.Module) -> bool:
    return any(
        callable(getattr(type(layer), name, None))
        and not hasattr(value, "_torchdynamo_orig_callable")
        for name, value in vars(layer).items()
    )


def _outputs(model: OccamNet, is_called: bool) -> dict[str, Any]:
    images = noise(model, model.cut.image_shape, len(_PROBE_SCALES))
    images *= images.new_tensor(_PROBE_SCALES)[:, None, None, None]
    device = placement(model)[0]
    # A backbone may draw random numbers in eval mode too.
    with probing(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
        output = model.forward_exits(images)
        outputs = {
            f"the output of exits.{j}": (output.exit_logits[:, j], output.gate_logits[:, j])
            for j in range(len(model.exits))
        }
        return outputs | {"the model's output": model(images) if is_called else output.logits}
