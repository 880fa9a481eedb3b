"""Pick images worth looking at, and lay each one's class map over it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from occamnets.backbone.probe import evaluating, placement
from occamnets.data.images import open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.evaluation.outcomes import Outcomes
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap

_MISTAKES, _FOR_EACH_EXIT = 12, 8
_SIDE = 128


class Card(NamedTuple):
    path: Path
    label: str
    answer: str
    confidence: float
    exit: int | None
    picture: Image.Image
    class_map: Image.Image | None


def galleries(
    model: nn.Module,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    paths: Sequence[Path],
    outcomes: Outcomes,
) -> dict[str, list[Card]]:
    """By title: the most confident mistakes, then a seeded sample of each exit's right answers."""
    has_exits = isinstance(model, OccamNet)
    mapper = model if isinstance(model, OccamNet) else _with_class_maps(model, preprocessing.size)
    answers, confidence = outcomes.routed(outcomes.answers), outcomes.routed(outcomes.confidence)

    def card(row: int) -> Card:
        image, answer = preprocessing(open_image(paths[row])), int(answers[row])
        picture = _resized(preprocessing.picture(image))
        exit = int(outcomes.exit[row]) if has_exits else None
        heat = _class_map(mapper, image, exit, answer)
        return Card(
            paths[row],
            classes[int(outcomes.labels[row])],
            classes[answer],
            float(confidence[row]),
            exit,
            to_pil_image(picture),
            None if heat is None else to_pil_image(_overlay(picture, heat)),
        )

    return {
        title: list(map(card, rows.tolist()))
        for title, rows in _choose(outcomes).items()
        if len(rows)
    }


def _choose(outcomes: Outcomes) -> dict[str, Tensor]:
    right = outcomes.routed(outcomes.right)
    by_confidence = outcomes.routed(outcomes.confidence).argsort(descending=True, stable=True)
    chosen = {"Confident mistakes": by_confidence[~right[by_confidence]][:_MISTAKES]}
    shuffled = torch.randperm(len(right), generator=torch.Generator().manual_seed(0))
    for j in range(outcomes.num_exits):
        title = f"Right at exit {j}" if outcomes.num_exits > 1 else "Right answers"
        chosen[title] = shuffled[(right & (outcomes.exit == j))[shuffled]][:_FOR_EACH_EXIT]
    return chosen


def _with_class_maps(plain: nn.Module, size: int) -> OccamNet | None:
    """A kept head gives the plain model's own maps, at the last exit."""
    try:
        return wrap(plain, keep_head=True, example_input=torch.empty(1, 3, size, size))
    except ValueError:
        return None


def _class_map(
    model: OccamNet | None, image: Tensor, exit: int | None, answer: int
) -> Tensor | None:
    if model is None:
        return None
    with evaluating(model), torch.no_grad():
        output = model.forward_exits(image[None].to(*placement(model)))
    try:
        return output.cam(-1 if exit is None else exit, answer).float().cpu()
    except ValueError:  # a classifier that is more than pooling and a linear layer
        return None


def _overlay(picture: Tensor, class_map: Tensor) -> Tensor:
    heat = _resized(class_map - class_map.min())[0]
    heat = heat / heat.max().clamp(min=1e-12)
    colors = torch.from_numpy(matplotlib.colormaps["inferno"](heat.numpy())[..., :3])
    return 0.45 * picture.mean(dim=0) + 0.55 * colors.permute(2, 0, 1).float()


def _resized(image: Tensor) -> Tensor:
    return F.interpolate(image[None], _SIDE, mode="bilinear", antialias=True)[0].clamp(min=0)
