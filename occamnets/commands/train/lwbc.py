"""`occamnets train --method lwbc`: a biased committee, and a classifier on frozen features."""

from __future__ import annotations

import warnings
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from occamnets.commands.train.job import Job
from occamnets.commands.train.text import say_start
from occamnets.data.groups import bias_conflicting, count_cues
from occamnets.data.samples import Sample
from occamnets.debias import LWBC, Consensus
from occamnets.debias.committee.heads import OnFeatures
from occamnets.evaluation.outcomes import plain_outcomes
from occamnets.store.backbone import Backbone
from occamnets.store.feature_cache import cached_features
from occamnets.store.findings import Findings, name_within
from occamnets.store.formats import FEATURES_FILE
from occamnets.store.writer import best_epoch
from occamnets.training.models import names_a_folder, open_backbone
from occamnets.training.options import LwbcOptions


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
        outcomes = plain_outcomes(classifier(validation_rows), validation_labels)
        history.append(job.selector.score(settings.warmup_epochs + len(history) + 1, outcomes))
        return history[-1].merit

    lwbc = LWBC(rows, labels, classes=job.classes, seed=job.options.seed, **asdict(settings))
    return lwbc.fit(score, progress=True)


def _findings(
    consensus: Consensus, data: Path, training: list[Sample], hashes: list[int]
) -> Findings:
    conflicting = bias_conflicting(training, count_cues(training))
    return Findings(
        **vars(consensus),
        paths=[name_within(data, sample.path) for sample in training],
        labels=[sample.label for sample in training],
        hashes=hashes[: len(training)],
        conflicting=None if None in conflicting else list(map(bool, conflicting)),
    )
