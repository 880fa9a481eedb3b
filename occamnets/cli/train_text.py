"""What `occamnets train` says."""

from typing import Any

from occamnets.cli import common
from occamnets.data.samples import abridged
from occamnets.training.options import GROUP_SELECTIONS, GROUP_SOURCES


def say_start(overview: dict[str, Any]) -> None:
    exits = f"exits at {', '.join(overview['exits'])}" if overview["exits"] else "no exits"
    lines = [
        f"Training on {overview['train_images']:,} images and validating on "
        f"{overview['validation_images']:,}, with {exits}.",
        f"{len(overview['classes']):,} classes: {abridged(overview['classes'])}",
    ]
    if overview.get("frozen"):
        lines.append("The backbone is frozen. --recipe finetune would train every layer.")
    if groups := overview["groups"]:
        source = GROUP_SOURCES[groups["source"]]
        lines.append(
            f"{overview['method']} uses {groups['count']:,} group(s), {source}; "
            f"{groups['minority_images']:,} image(s) are in a minority."
        )
    if overview["weights_from"]:
        lines.append(f"The committee of {overview['weights_from']} weights the images.")
    if "features_computed" in overview:
        lines.append(f"{overview['features_computed']:,} image(s) were new to the feature cache.")
    if overview["select"] in GROUP_SELECTIONS:
        lines.append(
            f"{overview['select']} accuracy chooses the epoch, so this run uses the validation "
            "images' group labels."
        )
    common.note("\n".join(lines))


def say_epoch(epoch: dict[str, Any]) -> None:
    common.note(f"Epoch {_describe(epoch)}")


def describe_result(result: dict[str, Any]) -> str:
    lines = [f"{result['run']} holds epoch {_describe(result['validation'])}"]
    if committee := result.get("committee"):
        lines.append(
            f"Most of the {committee['members']} members were wrong on "
            f"{committee['hard_images']:,} of the {result['train_images']:,} training images."
        )
        if committee["enrichment"] is not None:
            lines.append(
                f"Enrichment: bias-conflicting images have {committee['enrichment']:.1f} times "
                "their share of the weight."
            )
    return "\n".join(lines)


def _describe(epoch: dict[str, Any]) -> str:
    parts = [f"loss {epoch['loss']:.3f}"] if "loss" in epoch else []
    parts.append(f"validation accuracy {epoch['accuracy']:.1%}")
    if "score" in epoch:
        parts.append(f"selection score {epoch['score']:.1%}")
    if epoch["exit_rates"]:
        parts.append(common.format_rates(epoch["exit_rates"]))
    return f"{epoch['epoch']}: {', '.join(parts)}"
