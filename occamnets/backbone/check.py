"""Run freshly traced stages beside the model, to learn what they carry and prove them right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backbone.dataflow import answers_in, tensors_in
from occamnets.backbone.layout import feature_map
from occamnets.backbone.probe import agree
from occamnets.backbone.rows import infer_kind, take_rows
from occamnets.backbone.stage import Carried, Stage
from occamnets.backbone.survey import Site


def check_against_model(
    model: nn.Module, stages: Sequence[Stage], sites: Sequence[Site], images: Tensor
) -> list[Stage]:
    """Raise unless the stages give the model's own maps. Returns them, with in-place ones noted."""
    with _same_randomness(images.device):
        expected = _own_results(model, sites, images.clone())
    names = [*(repr(site.endpoint.name) for site in sites), "the classifier"]
    checked = []
    carried: Carried = (images.clone(),)
    with _same_randomness(images.device):
        for stage, name, own in zip(stages, names, expected, strict=False):
            versions = [(tensor, tensor._version) for tensor in tensors_in(carried)]
            actual, carried = stage(model, carried, images.shape[2:])
            if not agree(actual, own):
                raise ValueError(
                    f"its stages do not reproduce its own output at {name}, as "
                    "happens when its forward is random, keeps state or relies on a hook"
                )
            written = any(tensor._version != version for tensor, version in versions)
            checked.append(replace(stage, writes_to_input=written))
    return checked


def check_rows_are_independent(
    model: nn.Module, stages: Sequence[Stage], images: Tensor
) -> list[Stage]:
    """Raise unless a batch can shrink at each cut. Returns the stages, with what they carry."""
    checked: list[Stage] = []
    pair: Carried = (images,)
    takes = stages[0].takes
    for stage in stages:
        alone = take_rows(pair, takes, range(1, 2))
        map_alone, alone = stage(model, alone, images.shape[2:])
        map_of_pair, pair = stage(model, pair, images.shape[2:])
        if not agree(map_alone, map_of_pair[1:]):
            raise ValueError(
                "in eval mode an image's features depend on the rest of its batch, as with "
                "BatchNorm that tracks no running statistics"
            )
        checked.append(replace(stage, takes=takes, gives=infer_kind(alone, pair)))
        takes = checked[-1].gives
    return checked


def check_token_order(model: nn.Module, stages: Sequence[Stage], images: Tensor) -> None:
    """Raise unless repainting a patch changes the token that we lay at that patch's place."""
    with_tokens = [i for i, s in enumerate(stages) if any(x and x.axes == "BNC" for x in s.layouts)]
    if any(type(m).__name__.startswith("PatchDropout") and m.prob for m in model.modules()):
        raise ValueError("patch dropout leaves its tokens on no grid; set patch_drop_rate=0")
    if not with_tokens or images.is_meta:
        return

    def first_token_map(image: Tensor) -> Tensor:
        carried: Carried = (image[None].clone(),)
        for stage in stages[: with_tokens[0] + 1]:
            tokens, carried = stage(model, carried, image.shape[1:])
        return tokens[0].float()

    before = first_token_map(images[0])
    (rows, columns), (height, width) = before.shape[1:], images.shape[2:]
    row, column = rows // 4, 2 * columns // 3  # off the diagonal, which a transpose would keep
    patch = (
        slice(None),
        slice(row * height // rows, (row + 1) * height // rows),
        slice(column * width // columns, (column + 1) * width // columns),
    )
    repainted = images[0].clone()
    repainted[patch] = images[1][patch]
    change = (first_token_map(repainted) - before).norm(dim=0) / before.norm(dim=0)
    if change[row, column] < change.max() / 4:
        raise ValueError("its tokens are not in row order, so they cannot be laid on their grid")


def _own_results(model: nn.Module, sites: Sequence[Site], images: Tensor) -> list[Tensor]:
    """The map at each site, then the logits."""
    maps = {}

    def keep(site: Site, module: nn.Module, args: Any, output: Any) -> None:
        maps[site.endpoint.name] = feature_map(output, site.layouts, images.shape[2:]).clone()

    with ExitStack() as hooks:
        for site in sites:
            module = model.get_submodule(site.endpoint.name)
            hooks.enter_context(module.register_forward_hook(partial(keep, site)))
        output = model(images)
    return [*(maps[site.endpoint.name] for site in sites), *tensors_in(answers_in(output))[:1]]


@contextmanager
def _same_randomness(device: torch.device) -> Iterator[None]:
    """Each use draws the same numbers, and leaves the random state as it was."""
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        yield
