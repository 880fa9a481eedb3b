from pathlib import Path
from typing import Annotated

import typer

from occamnets.cli import common
from occamnets.jobs import demo as job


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
    as_json: common.Json = False,
) -> None:
    """Train a small ResNet and its OccamNet on biased digits, and compare them on unbiased ones."""
    common.check_picture(out, "--out")
    common.note(
        f"In training, colour, size, texture and letters each give the digit away {job.P_BIAS:.0%} "
        "of the time. In the test they do not."
    )
    result = job.demo(digits, out, seed=seed, epochs=epochs, images=images)
    text = (
        f"Unbiased accuracy, plain ResNet: {result.plain.accuracy:.1%}\n"
        f"Unbiased accuracy, OccamNet:     {result.occam.accuracy:.1%}\n"
        f"Exit rates: {common.format_rates(result.occam.exit_rates)}\n"
        f"Speed-up: {result.timing.speedup_over_eager:.2f}x the plain eager model, "
        f"{result.timing.speedup:.2f}x the equally optimised one\n"
        f"Class maps: {out}"
    )
    common.show(result.to_dict(), text, as_json)
