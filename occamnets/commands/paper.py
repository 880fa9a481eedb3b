"""`occamnets demo` and `generate`: the paper's biased digits."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.files import writing
from occamnets.commands import common
from occamnets.data.biased_digits import FACTORS, MIN_SIZE, SPLIT_SIZES, biased_mnist
from occamnets.data.images import entries
from occamnets.paper.demo import run_demo, write_archive

_mnist_option = partial(typer.Option, metavar="DIR", help="A folder with MNIST's four files.")
_PICTURE = Path("occamnets-demo.png")
_TRAIN_IMAGES, _TEST_IMAGES = SPLIT_SIZES["train"], SPLIT_SIZES["test"]


def demo(
    digits: Annotated[Path | None, _mnist_option(show_default="digits drawn from fonts")] = None,
    out: Annotated[Path, typer.Option(help="Where to draw the class maps.")] = _PICTURE,
    seed: common.Seed = 0,
    epochs: Annotated[int, typer.Option(min=1, help="Training epochs for each model.")] = 5,
    images: Annotated[int, typer.Option(min=10, help="Training images to generate.")] = 50_000,
    device: common.Device = None,
) -> common.Result:
    """Train a small ResNet and its OccamNet on biased digits, and compare them on unbiased ones."""
    common.check_picture(out, "--out")
    result = run_demo(digits, out, seed, epochs, images, device)
    occam = result["occam"]
    text = (
        f"Unbiased accuracy, plain ResNet: {result['erm']['accuracy']:.1%}\n"
        f"Unbiased accuracy, OccamNet:     {occam['accuracy']:.1%}\n"
        f"Exit rates: {common.format_rates(occam['exit_rates'])}\n"
        f"Speed-up: {occam['speedup_over_eager']:.2f}x the plain eager model, "
        f"{occam['speedup']:.2f}x the equally optimised one\n"
        f"Class maps: {out}"
    )
    return result, text


def generate(
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    digits: Annotated[Path | None, _mnist_option(show_default="digits from fonts")] = None,
    p_bias: Annotated[
        float,
        typer.Option(
            min=0, max=1, help="How often a cue matches its digit in training. 0.1 is chance."
        ),
    ] = 0.95,
    size: Annotated[
        int, typer.Option(min=MIN_SIZE, max=common.MAX_SIZE, help="Image side in pixels.")
    ] = 160,
    without: Annotated[
        list[str] | None,
        typer.Option(help=f"Cues to leave out, separated by commas: {', '.join(FACTORS)}."),
    ] = None,
    images: Annotated[int, typer.Option(min=1, help="Biased images to train on.")] = _TRAIN_IMAGES,
    test_images: Annotated[
        int, typer.Option(min=1, help="Unbiased images in each of val and test.")
    ] = _TEST_IMAGES,
    seed: common.Seed = 0,
) -> common.Result:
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
    text = f"Wrote {images:,} training images, and {test_images:,} each for val and test, to {out}"
    return {"out": str(out), **{name: len(split) for name, split in splits.items()}}, text
