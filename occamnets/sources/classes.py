"""Name the logits of a model that was trained elsewhere, and check those names on photos."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from timm.utils import natural_key
from torch import nn

from occamnets._common.display import with_progress
from occamnets._common.probe import agree, classifier_of, logits_of, model_name, noise
from occamnets.data.samples import Sample, abridged, clean_name, plain_spelling, spelled_as
from occamnets.data.table import check_length
from occamnets.evaluation.answers import exit_answers
from occamnets.sources.photos import labelled_batches
from occamnets.store.run import Run

_CHECKED_PER_CLASS = 20
_LIST_THEM = "List the model's classes in the order of its logits, with --classes FILE"

Pairs = Sequence[tuple[int, int]]  # of a photo's label and the model's answer


def read_class_names(file: Path, count: int) -> list[str]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise ValueError(
            f"Cannot read {file} ({error.strerror}). --classes names a text file with a class on "
            "each line."
        ) from error
    names: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        check_length(line, f"{file}, line {number}")
        if (name := plain_spelling(clean_name(line))) and names.setdefault(name, number) != number:
            raise ValueError(
                f"{file} has {name!r} on lines {names[name]} and {number}. Give each class a name "
                "of its own."
            )
    if len(names) != count:
        raise ValueError(
            f"{file} must have a line for each of the model's {count:,} classes, and it has "
            f"{len(names):,}."
        )
    return list(names)


def known_names(
    count: int, labels: list[str], own: list[str] | None, published: bool
) -> list[str] | None:
    """The `own` names in the model's files, or ImageNet's ids: those that the photos go by."""
    subset = timm.data.infer_imagenet_subset({"num_classes": count})
    imagenet = list(timm.data.ImageNetInfo(subset).label_names()) if subset else None
    if own is not None:
        own = list(map(clean_name, own))
        repeats = Counter(own)  # ImageNet has the bird and the machine as 'crane'
        own = [name if repeats[name] == 1 else f"{name} ({i})" for i, name in enumerate(own)]
        if set(spelled_as(own, labels).values()) <= set(own):
            return own
    if imagenet and labels and set(labels) <= set(imagenet):
        return imagenet
    if _are_numbers_below(count, labels):
        return list(map(str, range(count))) if own or published else None
    return own or (imagenet if published else None)


def names_from_labels(count: int, labels: list[str]) -> list[str]:
    """The sorted labels if they are as many as the classes, and otherwise numbers."""
    if len(labels) == count and labels != (natural := sorted(labels, key=natural_key)):
        start = next(i for i in range(count) if labels[i] != natural[i])
        raise ValueError(
            f"Training may have put the classes in ImageFolder's order ({abridged(labels[start:])})"
            f" or in timm's ({abridged(natural[start:])}), which part at class {start}. "
            f"{_LIST_THEM}."
        )
    is_whole = len(labels) == count and not _are_numbers_below(count, labels)
    return labels if is_whole else list(map(str, range(count)))


def _are_numbers_below(count: int, labels: list[str]) -> bool:
    return bool(labels) and set(map(plain_spelling, labels)) <= set(map(str, range(count)))


def check_order(run: Run, samples: Sequence[Sample]) -> None:
    """Stops if the model is clearly right more often with its logits named in another order."""
    by_label = defaultdict(list)
    for sample in samples:
        by_label[sample.label].append(sample)
    some = [s for each in by_label.values() for s in each[:: -(-len(each) // _CHECKED_PER_CLASS)]]
    batches = with_progress(labelled_batches(run, some, 32, 0), "Checking the class order")
    outcomes = exit_answers(run.model, batches)
    pairs = list(zip(outcomes.labels.tolist(), outcomes.answers[:, 0].tolist(), strict=True))
    if outcomes.accuracy > 0.5:  # then a class that PHOTOS lacks is only a look-alike
        present = {label for label, _ in pairs}
        pairs = [pair for pair in pairs if pair[1] in present]
    # An order that one half suggests is tried on the other, since some order always fits noise.
    gained = lost = 0
    for fitted, tried in ((pairs[::2], pairs[1::2]), (pairs[1::2], pairs[::2])):
        order = _best_order(fitted)
        for label, answer in tried:
            gained += order.get(answer, answer) == label != answer
            lost += order.get(answer, answer) != label == answer
    if gained - lost > 3 * (gained + lost) ** 0.5:  # a sign test
        order = _best_order(pairs)
        answer, label = next(
            ((a, x) for a, x in order.items() if a != x), next(iter(order.items()))
        )
        raise ValueError(
            f"The classes are not in the model's order. It is right on {outcomes.accuracy:.0%} of "
            f"{len(some):,} photos, and in another order on "
            f"{outcomes.accuracy + (gained - lost) / len(some):.0%}: photos of "
            f"{run.classes[label]!r} get logit {answer}, which is named {run.classes[answer]!r}. "
            f"{_LIST_THEM}."
        )


def _best_order(pairs: Pairs) -> dict[int, int]:
    """A different label for each answer, the commonest pairs first."""
    order: dict[int, int] = {}
    taken = set()
    for (label, answer), _ in Counter(sorted(pairs, key=lambda p: p[0] != p[1])).most_common():
        if answer not in order and label not in taken:
            order[answer] = label
            taken.add(label)
    return order


@torch.no_grad()
def keep_classes(model: Any, rows: list[int], size: int) -> None:
    """Cut the classifier down to these rows. A distilled model has two, which it averages."""
    probe, shape = noise(model, (3, size, size)), classifier_of(model)[1].weight.shape
    expected = logits_of(model(probe))[:, rows]
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in (each for each in reversed(layers) if each.weight.shape == shape):
        for name, parameter in layer.named_parameters():
            setattr(layer, name, nn.Parameter(parameter[rows]))
        setattr(
            layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(rows)
        )
        if hasattr(model, "num_classes"):
            model.num_classes = len(rows)
        with suppress(RuntimeError):  # another head is still whole
            if agree(logits_of(model(probe)), expected):
                return
    raise ValueError(
        f"{model_name(model)} does not end in layers that can be cut down to some classes. Drop "
        "--only-these-classes."
    )
