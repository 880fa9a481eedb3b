from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.folders import writing
from occamnets.commands import common
from occamnets.data.biased_digits import FACTORS, MIN_SIZE, SPLIT_SIZES, biased_mnist
from occamnets.data.images import entries
from occamnets.data.mnist_archive import write_archive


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
