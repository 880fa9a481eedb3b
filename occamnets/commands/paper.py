"""`occamnets demo` and `generate`: the paper's biased digits."""

from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

from occamnets._common.devices import make_accelerator
from occamnets._common.display import note
from occamnets._common.files import check_writable, writing
from occamnets.commands import common
from occamnets.data.biased_digits import (
    FACTORS,
    MIN_SIZE,
    SPLIT_SIZES,
    UNBIASED,
    Glyphs,
    biased_digits,
    biased_mnist,
    font_glyphs,
    mnist_glyphs,
)
from occamnets.data.images import entries
from occamnets.evaluation.class_maps import draw_class_maps
from occamnets.evaluation.metrics import evaluate
from occamnets.model.loss import OccamLoss
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.model.wrap import wrap
from occamnets.paper.datasets import write_archive
from occamnets.training.loop import LoadedBatches, Schedule, Trainer
from occamnets.training.objective import Objective
from occamnets.tune.benchmark import benchmark

P_BIAS = 0.75
_SIZE = 64
_TEST_IMAGES = 5000
_BATCH_SIZE = 128
# Chosen for both models on unbiased validation images; docs/results.md has the search.
_LEARNING_RATE = 0.05
_HEAD_WIDTH = 16  # the default would outweigh so small a backbone
_EXITS = ("layer1", "layer2", "layer3", "layer4")


def demo(
    digits: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A folder with MNIST's four files.",
            show_default="digits drawn from fonts",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where to draw the class maps.")] = Path(
        "occamnets-demo.png"
    ),
    seed: common.Seed = 0,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the images, for each model.")] = 5,
    images: Annotated[int, typer.Option(min=10, help="Training images to generate.")] = 50_000,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Train a small ResNet and its OccamNet on biased digits, and compare them on unbiased ones."""
    common.check_picture(out, "--out")
    accelerators = [make_accelerator(device_name=device) for _ in range(2)]
    note(
        f"In training, colour, size, texture and letters each give the digit away {P_BIAS:.0%} "
        "of the time. In the test they do not."
    )
    check_writable(out.parent)
    train_digits, test_digits = _glyphs(digits, images, seed)
    training = biased_digits(train_digits, p_bias=P_BIAS, size=_SIZE, seed=2 * seed)
    test = biased_digits(test_digits, p_bias=UNBIASED, size=_SIZE, seed=2 * seed + 1)
    test_images = test.images / 255
    test_batches = list(zip(test_images.split(250), test.labels.split(250), strict=True))

    torch.manual_seed(seed)
    plain = NarrowResNet(num_classes=10, width=16, blocks=1, stem="light")
    occam = wrap(plain, _EXITS, example_input=test_images, min_head_width=_HEAD_WIDTH)
    schedule = Schedule(epochs, _LEARNING_RATE)
    for title, model, criterion, accelerator in (
        ("Plain ResNet, epoch", plain, nn.CrossEntropyLoss(), accelerators[0]),
        ("OccamNet, epoch", occam, OccamLoss(), accelerators[1]),
    ):
        batches = LoadedBatches(training, _BATCH_SIZE, seed, accelerator)
        trainer = Trainer(model, Objective(criterion), batches, schedule, accelerator, seed=seed)
        for _ in range(epochs):
            trainer.train_epoch(title)

    scores = evaluate(occam, test_batches)
    timing = benchmark(occam, test_images[:256], repeats=15)
    draw_class_maps(occam, test_images[:10], test_digits.labels[:10], out)
    erm = evaluate(plain, test_batches).accuracy
    result = {
        "digits": "fonts" if digits is None else "mnist",
        "p_bias": P_BIAS,
        "seed": seed,
        "erm": {"accuracy": erm},
        "occam": {
            name: getattr(scores, name) for name in ("accuracy", "exit_rates", "exit_accuracy")
        }
        | {"speedup": timing.speedup, "speedup_over_eager": timing.speedup_over_eager},
        "picture": str(out),
    }
    text = (
        f"Unbiased accuracy, plain ResNet: {erm:.1%}\n"
        f"Unbiased accuracy, OccamNet:     {scores.accuracy:.1%}\n"
        f"Exit rates: {common.format_rates(scores.exit_rates)}\n"
        f"Speed-up: {timing.speedup_over_eager:.2f}x the plain eager model, "
        f"{timing.speedup:.2f}x the equally optimised one\n"
        f"Class maps: {out}"
    )
    common.show(result, text, as_json)


def _glyphs(folder: Path | None, count: int, seed: int) -> tuple[Glyphs, Glyphs]:
    test_count = min(count, _TEST_IMAGES)
    if folder is None:
        digits = "0123456789"
        return font_glyphs(digits, count, 2 * seed), font_glyphs(digits, test_count, 2 * seed + 1)
    train, test = mnist_glyphs(folder, "train"), mnist_glyphs(folder, "t10k")
    return train.first(count), test.first(test_count)


def generate(
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    digits: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A folder with MNIST's four files.",
            show_default="digits from fonts",
        ),
    ] = None,
    p_bias: Annotated[
        float,
        typer.Option(min=0, max=1, help="How often a cue matches in training. 0.1 is chance."),
    ] = 0.95,
    size: Annotated[
        int, typer.Option(min=MIN_SIZE, max=common.MAX_SIZE, help="Image side in pixels.")
    ] = 160,
    without: Annotated[
        list[str] | None,
        typer.Option(help=f"Cues to leave out, with commas between: {', '.join(FACTORS)}."),
    ] = None,
    images: Annotated[int, typer.Option(min=1, help="Biased images to train on.")] = SPLIT_SIZES[
        "train"
    ],
    test_images: Annotated[
        int, typer.Option(min=1, help="Unbiased images in each of val and test.")
    ] = SPLIT_SIZES["test"],
    seed: common.Seed = 0,
    as_json: common.Json = False,
) -> None:
    """Draw Biased MNISTv2, with its factor labels and digit masks, as DATA for other commands."""
    without = common.comma_separated(without) or []
    draw = partial(biased_mnist, digits, size=size, without=without, seed=seed)
    if out.is_file() or (out.is_dir() and entries(out)):
        raise FileExistsError(f"{out} is in use. Choose a new or empty folder.")
    with writing(out) as draft:
        splits = {
            "test": draw("test", count=test_images),
            "val": draw("val", count=test_images),
            "train": draw("train", count=images, p_bias=p_bias),
        }
        write_archive(draft, splits, p_bias)
    common.show(
        {"out": str(out), **{name: len(split) for name, split in splits.items()}},
        f"Wrote {images:,} training images, and {test_images:,} each for val and test, to {out}",
        as_json,
    )
