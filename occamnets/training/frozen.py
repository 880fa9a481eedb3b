"""Fit last layers on a frozen backbone's features: `refit`, the `linear` recipe and LWBC."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from occamnets._common.display import WithProgress
from occamnets.commands import common
from occamnets.data.dataset import read_splits
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Sample, abridged, bias_conflicting, count_cues
from occamnets.debias import LWBC, Consensus, FrozenFeatures, Refitted, refit
from occamnets.debias.committee import OnFeatures
from occamnets.debias.features import LayerReader
from occamnets.debias.refitting.frozen import Source
from occamnets.evaluation.answers import plain_answers
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap
from occamnets.serve.routers import Cascade
from occamnets.sources.names import build_plain, ends_in_linear, names_a_folder, open_backbone
from occamnets.sources.saved import load_run
from occamnets.store.feature_cache import cached_features
from occamnets.store.formats import FEATURES_FILE
from occamnets.store.model import Backbone, read_model
from occamnets.store.run import CommitteeRecord, name_within
from occamnets.training.job import Job
from occamnets.training.messages import say_start
from occamnets.training.options import LwbcOptions, RefitOptions
from occamnets.training.writer import best_epoch


def train_refit(job: Job[RefitOptions]) -> None:
    """Held-out folds choose everything, so the validation images only give a score."""
    options, balanced = job.options, job.balanced
    training = _without(balanced, job.splits["train"])
    groups = _groups_of(training)
    model, preprocessing, blueprint = _open(options, job.classes)
    job.start(model.requires_grad_(False).to(job.accelerator.device), preprocessing)
    say_start(job)

    read = partial(_features, job, blueprint)
    job.refitted = refit(
        model,
        balanced=read(balanced) if balanced else None,  # first, as a bad label stops it soonest
        batches=read(training),
        groups=groups,
        strength=options.strength,
        restyle=options.method == "refit",
        seed=options.seed,
    )
    job.validate(epoch=1)
    job.run = replace(job.run, groups=_describe_groups(job.refitted, groups))
    job.writer(blueprint).keep(job.history[0])


def _open(options: RefitOptions, classes: list[str]) -> tuple[nn.Module, Preprocessing, Blueprint]:
    if names_a_folder(options.model):
        model, preprocessing, blueprint = _trained(Path(options.model), classes, options)
    else:
        torch.manual_seed(0)  # the same weights for every --seed, so that runs can share a cache
        model, preprocessing, blueprint = build_plain(
            options.model,
            len(classes),
            pretrained=True,
            size=options.size,
            bare_logits=options.plain,
        )
    if not options.plain and not isinstance(model, OccamNet):
        model = _with_exits(model, options.exits, preprocessing.size)
    elif options.plain and not ends_in_linear(model, preprocessing.size):
        raise ValueError(
            f"{options.model} does not end in one linear layer that can be fitted. Drop "
            "--plain, or train it with --recipe pretrained."
        )
    return model.eval(), preprocessing, blueprint


def _with_exits(model: nn.Module, exits: Sequence[str] | None, size: int) -> OccamNet:
    """Keeps the model's own head if that has more to it than pooling and the layer to refit."""
    wrapped = partial(wrap, model, exits, example_input=torch.empty(1, 3, size, size))
    if ends_in_linear(model, size):
        kept = wrapped(keep_head=True)
        if not LayerReader(kept, (3, size, size)).only_pools:
            return kept
    return wrapped(keep_head=False)


def _trained(
    folder: Path, classes: list[str], options: RefitOptions
) -> tuple[nn.Module, Preprocessing, Blueprint]:
    run = load_run(folder)
    if options.pretrained or options.size not in (None, run.preprocessing.size):
        raise ValueError(f"{folder} has its own weights and size. Drop --pretrained and --size.")
    if run.classes != classes:
        raise ValueError(
            f"{folder} has the classes {abridged(run.classes)}, and the data {abridged(classes)}. "
            "Give data with the same classes, or name a model and add --pretrained."
        )
    if isinstance(run.model, OnFeatures | Cascade):
        raise ValueError(f"{folder} has no last layer to refit. Give the model it was made from.")
    has_exits = isinstance(run.model, OccamNet)
    if has_exits and (options.plain or options.exits):
        raise ValueError(f"{folder} has its own exits. Drop --plain and --exits.")
    return run.model, run.preprocessing, read_model(folder)[1]


def _features(
    job: Job[RefitOptions], blueprint: Blueprint, samples: list[Sample]
) -> FrozenFeatures:
    run, batches = job.run, WithProgress(job.in_order(samples), "Features")
    if job.cache is None:
        return FrozenFeatures.of(run.model, batches)
    source = Source(batches, (3, run.preprocessing.size, run.preprocessing.size))
    reader = LayerReader.of(run.model, source.image_shape)
    layers = replace(blueprint, name=f"{blueprint.name} at {list(reader.channels)}")
    rows = cached_features(
        Backbone(reader, run.preprocessing, layers),
        [sample.path for sample in samples],
        job.cache,
        may_replace=False,
        batch_size=job.options.batch_size,
        workers=job.workers,
    ).rows
    labels = torch.tensor([run.classes.index(sample.label) for sample in samples])
    return FrozenFeatures.read_by(reader, rows, labels, source)


def balanced_samples(data: DataSource, path: Path) -> list[Sample]:
    """All of its images but a test split. A table is read with DATA's columns and image folder."""
    found = read_splits(cast(DataSource, common.read_like(data, path)), with_test=False)
    if not (samples := [sample for each in found.values() for sample in each]):
        raise ValueError(f"{path} has only a test split, which is never trained on. Give others.")
    return samples


def _without(balanced: list[Sample], training: list[Sample]) -> list[Sample]:
    """An image in both sets could fall into two folds, and be scored by a fit that saw it."""
    taken = {sample.path.resolve() for sample in balanced}
    rest = [sample for sample in training if sample.path.resolve() not in taken]
    if not rest:
        raise ValueError("--balanced holds all of the training images. Give a small, balanced set.")
    return rest


def _groups_of(samples: list[Sample]) -> list[str] | None:
    groups = [sample.group for sample in samples if sample.group is not None]
    if groups and len(groups) < len(samples):
        warnings.warn(
            f"Only {len(groups):,} of the {len(samples):,} training images have a group, so the "
            "groups are found from the images instead. Fill in the rest to use yours.",
            stacklevel=2,
        )
    return groups if len(groups) == len(samples) else None


def _describe_groups(refitted: Refitted, given: list[str] | None) -> dict[str, Any] | None:
    found = refitted.found
    if not refitted.adjusted or (found and not found.likely):
        return None
    return {
        "source": "shallow" if found else "data",
        "count": len(set(found.groups.tolist() if found else given or ())),
        "minority_images": refitted.against_images,
    }


def train_lwbc(job: Job[LwbcOptions]) -> None:
    """Keeps the epoch that is best on validation data. Nothing is replaced before that."""
    backbone = _frozen_backbone(job.options, job.accelerator.device)
    job.start(backbone.model, backbone.preprocessing)
    is_own_cache, job.cache = job.cache is None, job.cache or job.out / FEATURES_FILE
    features = cached_features(
        backbone._replace(preprocessing=job.run.preprocessing),
        [sample.path for sample in job.splits["train"] + job.splits["val"]],
        job.cache,
        may_replace=is_own_cache,
        batch_size=job.options.batch_size,
        workers=job.workers,
    )
    job.features_computed = features.computed
    say_start(job)

    lwbc = _fit(job, features.rows)
    job.run = replace(
        job.run,
        model=OnFeatures(backbone.model, lwbc.classifier),
        committee=_findings(lwbc.consensus, job.data.path, job.splits["train"], features.hashes),
    )
    job.writer(backbone.blueprint_for(len(job.classes))).keep(best_epoch(job.history))


def _frozen_backbone(options: LwbcOptions, device: torch.device) -> Backbone:
    torch.manual_seed(options.seed)
    backbone = open_backbone(options.model, options.pretrained, options.size)
    if not (options.pretrained or names_a_folder(options.model)):
        warnings.warn(
            "LWBC freezes the backbone, and this one is untrained. Add --pretrained, or give "
            "--model the folder that `occamnets pretrain` wrote.",
            stacklevel=2,
        )
    backbone.model.requires_grad_(False).to(device)
    return backbone


def _fit(job: Job[LwbcOptions], features: Tensor) -> LWBC:
    """`features` are of the training images, and then of the validation ones."""
    numbers = {name: number for number, name in enumerate(job.classes)}
    labels, validation_labels = (
        torch.tensor([numbers[sample.label] for sample in job.splits[name]])
        for name in ("train", "val")
    )
    rows, validation_rows = features.to(job.accelerator.device).tensor_split([len(labels)])
    settings, history = job.options.settings, job.history

    def score(classifier: nn.Module) -> float:
        outcomes = plain_answers(classifier(validation_rows), validation_labels)
        history.append(job.selector.score(settings.warmup_epochs + len(history) + 1, outcomes))
        return history[-1].merit

    lwbc = LWBC(rows, labels, classes=job.classes, seed=job.options.seed, **asdict(settings))
    return lwbc.fit(score, progress=True)


def _findings(
    consensus: Consensus, data: Path, training: list[Sample], hashes: list[int]
) -> CommitteeRecord:
    conflicting = bias_conflicting(training, count_cues(training))
    return CommitteeRecord(
        **vars(consensus),
        paths=[name_within(data, sample.path) for sample in training],
        labels=[sample.label for sample in training],
        hashes=hashes[: len(training)],
        conflicting=None if None in conflicting else list(map(bool, conflicting)),
    )
