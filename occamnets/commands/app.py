"""The list of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from occamnets import __version__
from occamnets.commands.calibrate import calibrate
from occamnets.commands.common import with_plain_errors
from occamnets.commands.evaluate import evaluate
from occamnets.commands.models import bench, endpoints, export
from occamnets.commands.paper import demo, generate
from occamnets.commands.predict import predict
from occamnets.commands.pretrain import pretrain
from occamnets.commands.report import report
from occamnets.commands.speed_up import speed_up
from occamnets.commands.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"occamnets {__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make image classifiers faster and less biased: each image uses only what it needs."""


app.command()(with_plain_errors(speed_up))
app.command()(with_plain_errors(demo))
# `--exits a b c` leaves b and c over.
app.command(context_settings={"allow_extra_args": True})(with_plain_errors(train))
app.command()(with_plain_errors(pretrain))
app.command()(with_plain_errors(evaluate))
app.command()(with_plain_errors(report))
app.command()(with_plain_errors(calibrate))
app.command()(with_plain_errors(predict))
app.command()(with_plain_errors(export))
app.command()(with_plain_errors(bench))
app.command()(with_plain_errors(endpoints))
app.command()(with_plain_errors(generate))
