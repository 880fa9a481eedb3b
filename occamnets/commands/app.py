"""The list of commands, and how they report errors."""

import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import torch
import typer

from occamnets import __version__
from occamnets._common.display import note
from occamnets.commands.evaluate import evaluate
from occamnets.commands.models import bench, endpoints, export, predict
from occamnets.commands.paper import demo, generate
from occamnets.commands.report import report
from occamnets.commands.train import pretrain, train
from occamnets.commands.tune import calibrate, speed_up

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


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Report bad input and warnings as a line of text, without a traceback."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"Warning: {message}")  # type: ignore[assignment,misc]
            try:
                command(*args, **kwargs)
            except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
                if (message := _plain_message(error)) is None:
                    raise
                note(f"Error: {message}")
                raise typer.Exit(1) from error

    return run


def _plain_message(error: Exception) -> str | None:
    """Word an error for the user, or return None for a bug, which keeps its traceback."""
    text = str(error)  # torch has no classes of its own for most of these
    if re.match(r"Caught \w+ in DataLoader worker", text):  # its traceback ends in its message
        text = text.rstrip().rpartition("\n")[2].partition(": ")[2]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in text:
        return "There is not enough memory. Lower --size or --batch-size."
    if not isinstance(error, RuntimeError):
        return text
    if re.match(r"DataLoader worker \(pid|unable to .*(shared memory|</torch_)", text):
        return (
            f"A process that reads images has failed ({text.partition('. ')[0].strip('. ')}). That "
            "is usually for lack of memory, or of shared memory in a container. Lower --workers or "
            "--batch-size, or give Docker a larger --shm-size; --workers 0 needs no such process."
        )
    return None


app.command()(_with_plain_errors(speed_up))
app.command()(_with_plain_errors(demo))
# `--exits a b c` leaves b and c over.
app.command(context_settings={"allow_extra_args": True})(_with_plain_errors(train))
for _each in (pretrain, evaluate, report, calibrate, predict, export, bench, endpoints, generate):
    app.command()(_with_plain_errors(_each))
