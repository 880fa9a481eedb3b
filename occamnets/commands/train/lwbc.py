"""`occamnets train --method lwbc`: from labelled image files to a run folder."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn

from occamnets._common.folders import claiming
from occamnets.commands.splits import training_splits
from occamnets.commands.train.trained import Plan, Trained, run_preprocessing
from occamnets.data.dataset import check_images_open
from occamnets.data.groups import bias_conflicting, count_cues
from occamnets.data.samples import DataSource, Sample, Splits, class_names, fingerprint
from occamnets.debias import LWBC, Consensus
from occamnets.evaluation.outcomes import plain_outcomes
from occamnets.runs.findings import Findings, name_within
from occamnets.runs.folder import FEATURES_FILE, check_free
from occamnets.runs.plain import Backbone, OnFeatures
from occamnets.runs.run import Run, describe_data
from occamnets.runs.writer import Epoch, RunWriter, best_epoch, check_room_to_train
from occamnets.training.frozen import Features, cached_features, open_backbone
from occamnets.training.models import names_a_folder
from occamnets.training.options import LwbcOptions
from occamnets.training.validation import Selector


def train_lwbc(
    data: DataSource,
    out: Path,
    options: LwbcOptions,
    device: torch.device,
    *,
    overwrite: bool,
    cache: Path | None,
    workers: int,
    on_start: Callable[[Plan], None],
) -> Trained:
    """Keep in `out` the epoch that is best on validation data. Nothing is replaced before that."""
    if cache and (cache.is_dir() or out.resolve().is_relative_to(cache.resolve())):
        raise ValueError(f"--features names a file, such as {FEATURES_FILE}, not a folder.")
    splits = training_splits(data, options.seed, out)
    classes, selector = class_names(splits), Selector(options.select, splits)
    cache_file = cache or out / FEATURES_FILE
    with claiming(out):
        check_free(out, "trained model", overwrite)
        backbone = _frozen_backbone(options, device)
        check_room_to_train(backbone.model, out)
        paths = [sample.path for sample in splits["train"] + splits["val"]]
        check_images_open(paths, progress=True)
        preprocessing = run_preprocessing(backbone.preprocessing, options, paths)
        backbone = backbone._replace(preprocessing=preprocessing)
        features = cached_features(
            backbone,
            paths,
            cache_file,
            may_replace=cache is None,
            batch_size=options.batch_size,
            workers=workers,
        )
        run = Run(
            backbone.model,
            classes,
            backbone.preprocessing,
            asdict(options),
            {},
            fingerprint(splits),
            data=describe_data(data, splits, out),
        )
        plan = Plan(run, splits, out, frozen=True, features_computed=features.computed)
        on_start(plan)

        lwbc, history = _fit(features, splits, options, selector, device)
        run = replace(
            run,
            model=OnFeatures(backbone.model, lwbc.classifier),
            committee=_findings(lwbc.consensus, data.path, splits["train"], features.hashes),
        )
        hashes = features.hashes[: len(splits["train"])]
        writer = RunWriter(run, backbone.blueprint_for(len(classes)), out, hashes, cache_file)
        writer.keep(best_epoch(history))
    return Trained(replace(plan, run=run), history)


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


def _fit(
    features: Features,
    splits: Splits,
    options: LwbcOptions,
    selector: Selector,
    device: torch.device,
) -> tuple[LWBC, list[Epoch]]:
    """`features` are of the training images, and then of the validation ones."""
    numbers = {name: number for number, name in enumerate(class_names(splits))}
    labels, validation_labels = (
        torch.tensor([numbers[sample.label] for sample in splits[name]])
        for name in ("train", "val")
    )
    rows, validation_rows = features.rows.to(device).tensor_split([len(labels)])
    settings = options.settings
    history: list[Epoch] = []

    def score(classifier: nn.Module) -> float:
        outcomes = plain_outcomes(classifier(validation_rows), validation_labels)
        history.append(selector.score(settings.warmup_epochs + len(history) + 1, outcomes))
        return history[-1].merit

    lwbc = LWBC(rows, labels, classes=list(numbers), seed=options.seed, **asdict(settings))
    return lwbc.fit(score, progress=True), history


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
