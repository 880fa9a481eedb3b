"""Pick images worth looking at, and lay class maps over them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from occamnets.data.images import open_image
from occamnets.data.preprocessing import Preprocessing
from occamnets.debias import Consensus
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.class_maps import ClassMaps
from occamnets.evaluation.shortcuts import Finding, Tie

_MISTAKES, _FOR_EACH_EXIT, _HARD = 12, 8, 24
_TIES, _IN_A_ROW = 20, 6
_SIDE = 128


class Card(NamedTuple):
    path: Path
    label: str
    answer: str
    confidence: float
    exit: int | None
    picture: Image.Image
    class_map: Image.Image | None


class HardCard(NamedTuple):
    name: str
    label: str
    right: int
    picture: Image.Image


class Example(NamedTuple):
    path: Path
    label: str
    value: str | None  # of the cue
    answer: str | None  # None for a training image


class TieGallery(NamedTuple):
    tie: Tie
    own_with: list[tuple[Example, Image.Image]]
    own_without: list[tuple[Example, Image.Image]]
    others_with: list[tuple[Example, Image.Image]]


def tie_galleries(
    finding: Finding, examples: Sequence[Example], preprocessing: Preprocessing
) -> list[TieGallery]:
    """Seeded samples, not the worst cases. Training images fill rows that scored ones cannot."""
    shuffled = [examples[row] for row in _shuffled(len(examples)).tolist()]
    shuffled = sorted((e for e in shuffled if e.value is not None), key=lambda e: e.answer is None)
    usual = {tie.label: tie.value for tie in finding.ties}

    def row(chosen: Iterable[Example]) -> list[tuple[Example, Image.Image]]:
        return [(each, _picture(each.path, preprocessing)) for each in islice(chosen, _IN_A_ROW)]

    def of(tie: Tie) -> TieGallery:
        return TieGallery(
            tie,
            row(e for e in shuffled if e.label == tie.label and e.value == tie.value),
            row(e for e in shuffled if e.label == tie.label and e.value != tie.value),
            row(e for e in shuffled if e.value == tie.value != usual.get(e.label)),
        )

    return list(map(of, finding.ties[:_TIES]))


def hard_cards(
    consensus: Consensus,
    labels: Sequence[str],
    file_of: Callable[[int], Path | None],
    preprocessing: Preprocessing,
) -> list[HardCard]:
    """Of the images that most members got wrong, those that the fewest got right, if at hand."""
    shuffled = _shuffled(len(labels))  # or one class could fill the gallery
    ranked = shuffled[consensus.right[shuffled].argsort(stable=True)]
    rows = ranked[consensus.groups[ranked] == 1][:_HARD].tolist()
    return [
        HardCard(path.name, labels[i], int(consensus.right[i]), _picture(path, preprocessing))
        for i in rows
        if (path := file_of(i))
    ]


def galleries(
    model: nn.Module,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    paths: Sequence[Path],
    outcomes: ExitAnswers,
) -> dict[str, list[Card]]:
    """By title: the most confident mistakes, then a seeded sample of each exit's right answers."""
    class_maps = ClassMaps(model, preprocessing.size)
    answers, confidence = outcomes.routed(outcomes.answers), outcomes.routed(outcomes.confidence)

    def card(row: int) -> Card:
        image, answer = preprocessing(open_image(paths[row])), int(answers[row])
        picture = _resized(preprocessing.picture(image))
        exit = int(outcomes.exit[row])
        heat = class_maps(image, answer, exit)
        return Card(
            paths[row],
            classes[int(outcomes.labels[row])],
            classes[answer],
            float(confidence[row]),
            exit if outcomes.num_exits > 1 else None,
            to_pil_image(picture),
            None if heat is None else to_pil_image(_overlay(picture, heat)),
        )

    return {
        title: list(map(card, rows.tolist()))
        for title, rows in _choose(outcomes).items()
        if len(rows)
    }


def _choose(outcomes: ExitAnswers) -> dict[str, Tensor]:
    right = outcomes.routed(outcomes.right)
    by_confidence = outcomes.routed(outcomes.confidence).argsort(descending=True, stable=True)
    chosen = {"Confident mistakes": by_confidence[~right[by_confidence]][:_MISTAKES]}
    shuffled = _shuffled(len(right))
    for j in range(outcomes.num_exits):
        title = f"Right at exit {j}" if outcomes.num_exits > 1 else "Right answers"
        chosen[title] = shuffled[(right & (outcomes.exit == j))[shuffled]][:_FOR_EACH_EXIT]
    return chosen


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _picture(path: Path, preprocessing: Preprocessing) -> Image.Image:
    return to_pil_image(_resized(preprocessing.picture(preprocessing(open_image(path)))))


def _overlay(picture: Tensor, class_map: Tensor) -> Tensor:
    heat = _resized(class_map - class_map.min())[0]
    heat = heat / heat.max().clamp(min=1e-12)
    colors = torch.from_numpy(matplotlib.colormaps["inferno"](heat.numpy())[..., :3])
    return 0.45 * picture.mean(dim=0) + 0.55 * colors.permute(2, 0, 1).float()


def _resized(image: Tensor) -> Tensor:
    return F.interpolate(image[None], _SIDE, mode="bilinear", antialias=True)[0].clamp(min=0)
