"""Pick the images that the report shows, and lay class maps over them."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from occamnets._common.answers import class_logits
from occamnets._common.probe import evaluating, logits_of, placement
from occamnets.backbone.stage import feature_map
from occamnets.backbone.survey import Site, Survey
from occamnets.data.samples import Sample
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.shortcuts import Tie, Verdict
from occamnets.store.run import CommitteeRecord, Run

_MISTAKES, _FOR_EACH_EXIT, _HARD = 12, 8, 24
_TIES, _IN_A_ROW = 20, 6
_SIDE = 128


class Example(NamedTuple):
    path: Path
    label: str
    value: str | None  # of the cue
    answer: str | None  # None for a training image


class Card(NamedTuple):
    path: Path
    label: str
    answer: str
    confidence: float
    exit: int | None
    class_map: Tensor | None  # laid over the picture


def tie_examples(verdict: Verdict, samples: Sequence[Sample]) -> dict[Tie, list[list[Example]]]:
    """Draw three rows of images at random for each tie of the most telling cue.

    They show the class with its value, the class without it, and other classes with it. Training
    images fill the rows that scored ones cannot.
    """
    if not verdict.results:
        return {}
    result, paths = verdict.results[0], [sample.path for sample in samples]
    cue, scored = next(cue for cue in verdict.cues if cue.name == result.cue), set(paths)
    pool = list(map(Example, paths, verdict.labels, cue.values, verdict.answers))
    pool += [Example(s.path, s.label, v, None) for s, v in cue.examples if s.path not in scored]
    pool = [pool[row] for row in _shuffled(len(pool)).tolist() if pool[row].value is not None]
    pool.sort(key=lambda example: example.answer is None)
    usual = {tie.label: tie.value for tie in result.ties}
    rows = {}
    for tie in result.ties[:_TIES]:
        own_with = (e for e in pool if e.label == tie.label and e.value == tie.value)
        own_without = (e for e in pool if e.label == tie.label and e.value != tie.value)
        others_with = (e for e in pool if e.value == tie.value != usual.get(e.label))
        rows[tie] = [list(islice(row, _IN_A_ROW)) for row in (own_with, own_without, others_with)]
    return rows


def hard_images(found: CommitteeRecord, data: Path) -> list[tuple[Path, str, int]]:
    """List the images that the fewest members got right: each path, label and that number."""
    shuffled = _shuffled(len(found.labels))  # or one class could fill the gallery
    ranked = shuffled[found.right[shuffled].argsort(stable=True)]
    paths = {i: found.file_in(data, i) for i in ranked[found.groups[ranked] == 1][:_HARD].tolist()}
    return [(path, found.labels[i], int(found.right[i])) for i, path in paths.items() if path]


def galleries(run: Run, paths: Sequence[Path], answers: ExitAnswers) -> dict[str, list[Card]]:
    """Make cards, by title, of the surest mistakes and of a sample of each exit's right answers."""
    model: Any = run.model
    right, confidence = answers.routed(answers.right), answers.routed(answers.confidence)
    surest, shuffled = confidence.argsort(descending=True, stable=True), _shuffled(len(right))
    chosen = {"Confident mistakes": surest[~right[surest]][:_MISTAKES]}
    titles = [f"Right at exit {j}" for j in range(len(answers.exit_rates))]
    for j, title in enumerate(titles or ["Right answers"]):
        chosen[title] = shuffled[(right & (answers.exit == j))[shuffled]][:_FOR_EACH_EXIT]
    has_exits, size = bool(titles), run.preprocessing.size
    sites = [] if has_exits else Survey(model, torch.empty(1, 3, size, size)).blocks()
    last_map = next((site for site in reversed(sites) if len(site.layouts) == 1), None)

    def card(row: int) -> Card:
        exit, image = int(answers.exit[row]), run.read(paths[row]).to(*placement(model))
        answer, heat = int(answers.answers[row, exit]), None
        if has_exits:
            heat = model.forward_exits(image).cam(exit, answer)
        elif last_map:
            heat = _map_by_gradient(model, last_map, image, answer)
        return Card(
            paths[row],
            run.classes[int(answers.labels[row])],
            run.classes[answer],
            float(confidence[row]),
            exit if has_exits else None,
            None if heat is None else _overlay(picture(run, paths[row]), heat.float().cpu()),
        )

    with evaluating(model), torch.no_grad():
        return {title: [*map(card, rows.tolist())] for title, rows in chosen.items() if len(rows)}


def picture(run: Run, path: Path) -> Tensor:
    """Return the image as the model saw it, at the size that the page shows."""
    return _resized(run.preprocessing.picture(run.read(path)[0]))


@torch.enable_grad()
def _map_by_gradient(model: nn.Module, site: Site, image: Tensor, answer: int) -> Tensor | None:
    """Multiply a plain model's feature map by the answer's gradient, or give None if that is 0.

    For pooling and one linear layer, this is the class map but for its scale and offset.
    """
    kept: list[Tensor] = []

    def keep(features: Tensor) -> Tensor:
        kept.append(features.detach().requires_grad_())
        return kept[0].clone()  # a later layer may work in place

    module = model.get_submodule(site.endpoint.name)
    with module.register_forward_hook(lambda _, __, output: tree_map_only(Tensor, keep, output)):
        (gradient,) = torch.autograd.grad(class_logits(logits_of(model(image)))[0, answer], kept)
    products = feature_map(gradient * kept[0].detach(), site.layouts, image.shape[2:])
    return products.sum(dim=1) if products.any() else None


def _overlay(picture: Tensor, class_map: Tensor) -> Tensor:
    heat = _resized(class_map - class_map.min())[0]
    heat = heat / heat.max().clamp(min=1e-12)
    colors = torch.from_numpy(matplotlib.colormaps["inferno"](heat.numpy())[..., :3])
    return 0.45 * picture.mean(dim=0) + 0.55 * colors.permute(2, 0, 1).float()


def _resized(image: Tensor) -> Tensor:
    return F.interpolate(image[None], _SIDE, mode="bilinear", antialias=True)[0].clamp(min=0)


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))
