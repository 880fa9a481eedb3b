"""What `occamnets train` says."""

from typing import Any

from occamnets._common.display import note
from occamnets.commands import common
from occamnets.data.samples import abridged
from occamnets.debias import Refitted
from occamnets.evaluation.result import image_count
from occamnets.training.job import Job
from occamnets.training.options import GROUP_SELECTIONS, GROUP_SOURCES
from occamnets.training.writer import Epoch, best_epoch


def say_start(job: Job[Any]) -> None:
    run, exits = job.run, f"exits at {', '.join(job.exits)}" if job.exits else "no exits"
    lines = [
        f"Training on {len(job.splits['train']):,} images and validating on "
        f"{len(job.splits['val']):,}, with {exits}, by the {run.options['recipe']} recipe.",
        f"{len(run.classes):,} classes: {abridged(run.classes)}",
    ]
    if job.frozen and run.options["method"] not in ("lwbc", "refit"):
        lines.append("The backbone is frozen. --recipe finetune would train every layer.")
    if groups := run.groups:
        source = GROUP_SOURCES[groups["source"]]
        lines.append(
            f"{run.options['method']} uses {groups['count']:,} group(s), {source}; "
            f"{groups['minority_images']:,} image(s) are in a minority."
        )
    if job.weights_from:
        lines.append(f"The committee of {job.weights_from} weights the images.")
    if job.features_computed is not None:
        lines.append(f"{job.features_computed:,} image(s) were new to the feature cache.")
    if (select := run.options["select"]) in GROUP_SELECTIONS:
        lines.append(
            f"{select} accuracy chooses the epoch, so this run uses the validation images' group "
            "labels."
        )
    note("\n".join(lines))


def say_epoch(epoch: Epoch) -> None:
    note(f"Epoch {_describe(epoch)}")


def describe_result(job: Job[Any]) -> str:
    lines = [f"{job.out} holds epoch {_describe(best_epoch(job.history))}"]
    if job.refitted:
        lines = [_describe_refit(job, job.refitted)]
    if found := job.run.committee:
        summary = found.summary()
        lines.append(
            f"Most of the {found.members} members were wrong on {summary['hard_images']:,} of the "
            f"{summary['images']:,} training images."
        )
        if summary["enrichment"] is not None:
            lines.append(
                f"Enrichment: bias-conflicting images have {summary['enrichment']:.1f} times "
                "their share of the weight."
            )
    return "\n".join(lines)


def _describe_refit(job: Job[Any], refitted: Refitted) -> str:
    lines = [str(refitted)]
    if refitted.found and refitted.found.likely and job.run.options["method"] == "erm":
        lines.append(
            "`occamnets report` shows the shortcut's images, and --method refit works against it."
        )
    return "\n".join([*lines, f"{job.out} holds the fit: {_figures(job.history[0])}"])


def _describe(epoch: Epoch) -> str:
    return f"{epoch.epoch}: {_figures(epoch)}"


def _figures(epoch: Epoch) -> str:
    parts = [] if epoch.loss is None else [f"loss {epoch.loss:.3f}"]
    parts.append(f"validation accuracy {epoch.accuracy:.1%}")
    if epoch.worst_group_images:
        parts.append(f"group-balanced {epoch.group_balanced_accuracy:.1%}")
        images = image_count(epoch.worst_group_images, " image(s)")
        parts.append(f"worst group {epoch.worst_group_accuracy:.1%} of {images}")
    if epoch.score is not None:
        parts.append(f"selection score {epoch.score:.1%}")
    if epoch.exit_rates:
        parts.append(common.format_rates(epoch.exit_rates))
    return ", ".join(parts)
