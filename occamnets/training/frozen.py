"""Fit last layers on a frozen backbone's features: `refit`, the `linear` recipe and LWBC."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from occamnets._common.display import WithProgress
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import Sample, bias_conflicting, count_cues
from occamnets.data.spelling import abridged
from occamnets.debias import LWBC, FrozenFeatures, Refitted, refit
from occamnets.debias.committee import OnFeatures
from occamnets.debias.reader import FeatureReader
from occamnets.evaluation.answers import ExitAnswers
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap
from occamnets.serve.routers import Cascade
from occamnets.sources.names import build_plain, names_a_folder, open_backbone
from occamnets.sources.saved import load_run
from occamnets.store.feature_cache import Features, cached_features
from occamnets.store.formats import FEATURES_FILE
from occamnets.store.model import Backbone, blueprint_in, read_config
from occamnets.store.run import CommitteeRecord, name_within
from occamnets.training.options import Options, lwbc_settings
from occamnets.training.supervised import SupervisedJob


def train_refit(job: SupervisedJob, on_start: Callable[[], None]) -> None:
    """Refit the last layers. Cross-validation makes every choice, so `val` only gives a score."""
    options, balanced = job.options, job.balanced
    taken = {sample.path.resolve() for sample in balanced}  # or one image could be in two folds
    if not (training := [s for s in job.splits["train"] if s.path.resolve() not in taken]):
        raise ValueError("--balanced holds all of the training images. Give a small, balanced set.")
    groups = _groups_of(training)
    model, preprocessing, blueprint = _open(options, job.classes)
    model.eval().requires_grad_(False).to(job.accelerator.device)
    job.start(model, preprocessing, blueprint)
    on_start()
    job.refitted = refit(
        model,
        balanced=_features(job, balanced) if balanced else None,  # first, to find bad labels soon
        batches=_features(job, training),
        groups=groups,
        strength=options.strength,
        restyle=options.method == "refit",
        seed=options.seed,
    )
    job.validate(1)
    job.run = replace(job.run, groups=_describe_groups(job.refitted, groups))
    job.keep()


def train_lwbc(job: SupervisedJob, on_start: Callable[[], None]) -> None:
    """Train a classifier by LWBC, and save the epoch that validates best once all have run."""
    options, training, val = job.options, job.splits["train"], job.splits["val"]
    torch.manual_seed(options.seed)
    backbone = open_backbone(options.model, options.pretrained, options.size)
    if not (options.pretrained or names_a_folder(options.model)):
        warnings.warn(
            "LWBC freezes the backbone, and this one is untrained. Add --pretrained, or give "
            "--model the folder that `occamnets pretrain` wrote.",
            stacklevel=2,
        )
    backbone.model.requires_grad_(False).to(job.accelerator.device)
    blueprint = backbone.blueprint.for_classes(len(job.classes))
    job.start(backbone.model, backbone.preprocessing, blueprint)
    features = _cached(job, backbone._replace(preprocessing=job.preprocessing), training + val)
    job.features_computed = features.computed
    on_start()

    lwbc = _fit_lwbc(job, *features.rows.to(job.accelerator.device).tensor_split([len(training)]))
    conflicting = bias_conflicting(training, count_cues(training))
    committee = CommitteeRecord(
        **vars(lwbc.consensus),
        paths=[name_within(job.data.path, sample.path) for sample in training],
        labels=[sample.label for sample in training],
        hashes=features.hashes[: len(training)],
        conflicting=None if None in conflicting else list(map(bool, conflicting)),
    )
    model = OnFeatures(backbone.model, lwbc.classifier)
    job.run = replace(job.run, model=model, committee=committee)
    job.keep()


def _fit_lwbc(job: SupervisedJob, features: Tensor, validation_features: Tensor) -> LWBC:
    settings = lwbc_settings(job.options)
    labels, validation_labels = (job.labels_of(job.splits[name]) for name in ("train", "val"))

    def score(classifier: nn.Module) -> float:
        answers = ExitAnswers.of(classifier(validation_features)[:, None], validation_labels)
        return job.add_epoch(settings.warmup_epochs + len(job.history) + 1, answers).selection_score

    lwbc = LWBC(features, labels, classes=job.classes, seed=job.options.seed, **asdict(settings))
    return lwbc.fit(score, progress=True)


def _open(options: Options, classes: list[str]) -> tuple[nn.Module, Preprocessing, Blueprint]:
    """Return the model to refit, which is a new one or an earlier run's."""
    if not names_a_folder(name := options.model):
        torch.manual_seed(0)  # the same weights for every --seed, so that runs can share a cache
        model, preprocessing, blueprint = build_plain(
            name, len(classes), pretrained=True, size=options.size, bare_logits=options.plain
        )
        return _ready_to_refit(model, options, preprocessing.size), preprocessing, blueprint
    run = load_run(folder := Path(name))
    model, preprocessing = run.model, run.preprocessing
    if options.pretrained or options.size not in (None, preprocessing.size):
        raise ValueError(f"{folder} has its own weights and size. Drop --pretrained and --size.")
    if run.classes != classes:
        raise ValueError(
            f"{folder} has the classes {abridged(run.classes)}, and the data {abridged(classes)}. "
            "Give data with the same classes, or name a model and add --pretrained."
        )
    if isinstance(model, OnFeatures | Cascade):
        raise ValueError(f"{folder} has no last layer to refit. Give the model it was made from.")
    if not isinstance(model, OccamNet):
        model = _ready_to_refit(model, options, preprocessing.size)
    elif options.plain or options.exits:
        raise ValueError(f"{folder} has its own exits. Drop --plain and --exits.")
    return model, preprocessing, cast(Blueprint, blueprint_in(read_config(folder)))


def _ready_to_refit(model: nn.Module, options: Options, size: int) -> nn.Module:
    """Give a plain model exits or, with `--plain`, check that it ends in one linear layer."""
    shape, ends_in_linear = (3, size, size), False
    with suppress(ValueError):  # it has no layers to read
        ends_in_linear = FeatureReader(model, shape).reads_classifier
    if options.plain:
        if ends_in_linear:
            return model
        raise ValueError(
            f"{options.model} does not end in one linear layer that can be fitted. Drop "
            "--plain, or train it with --recipe pretrained."
        )
    wrapped = partial(wrap, model, options.exits, example_input=torch.empty(1, *shape))
    # Its own head is worth keeping if that does more than pool before its last layer.
    if ends_in_linear and not FeatureReader(kept := wrapped(keep_head=True), shape).only_pools:
        return kept
    return wrapped(keep_head=False)


def _features(job: SupervisedJob, samples: list[Sample]) -> FrozenFeatures:
    run, batches = job.run, WithProgress(job.in_order(samples), "Features")
    if job.cache is None:
        return FrozenFeatures.of(run.model, batches)
    reader = FeatureReader.tuned(run.model, (3, run.preprocessing.size, run.preprocessing.size))
    layers = replace(job.blueprint, name=f"{job.blueprint.name} at {list(reader.channels)}")
    rows = _cached(job, Backbone(reader, run.preprocessing, layers), samples).rows
    return FrozenFeatures.from_rows(reader, rows, job.labels_of(samples), batches)


def _cached(job: SupervisedJob, backbone: Backbone, samples: list[Sample]) -> Features:
    """Read features through `--features`, or else through a cache in the run's own folder."""
    is_own, job.cache = job.cache is None, job.cache or job.out / FEATURES_FILE
    paths, size = [sample.path for sample in samples], job.options.batch_size
    return cached_features(
        backbone, paths, job.cache, may_replace=is_own, batch_size=size, workers=job.workers
    )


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
