"""The list of commands, and how they print their results and errors."""

import json
import re
import warnings
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

import torch
import typer

from occamnets import __version__
from occamnets._common.display import note, printable
from occamnets.commands import common
from occamnets.commands.models import bench, endpoints, export, save
from occamnets.commands.paper import demo, generate
from occamnets.commands.predict import predict
from occamnets.commands.scores import evaluate, report
from occamnets.commands.serve import serve
from occamnets.commands.train import pretrain, train
from occamnets.commands.tune import calibrate, speed_up

_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_JSON = Parameter("as_json", Parameter.POSITIONAL_OR_KEYWORD, default=False, annotation=_Json)
_COMBINED: dict[str, Callable[..., Any]] = {
    "source": common.model_source,
    "data": common.data_source,
}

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
    """Make image classifiers faster and less biased, with early exits and cascades."""


def _as_command(function: Callable[..., common.Result | None]) -> Callable[..., None]:
    """Add the shared options to a function, and print its result, its warnings and its errors.

    Every command gets --json. A parameter in `_COMBINED` brings the options of its function.
    """
    parameters = {**signature(function).parameters, _JSON.name: _JSON}
    combined = {
        name: signature(_COMBINED[name]).parameters for name in _COMBINED if name in parameters
    }
    for name, options in combined.items():  # the user gives text, and the function gets an object
        _, argument = get_args(parameters[name].annotation)
        own = parameters[name].replace(annotation=Annotated[options[name].annotation, argument])
        parameters |= {**options, name: own}

    @wraps(function)
    def run(as_json: bool, **arguments: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"Warning: {message}")  # type: ignore[assignment,misc]
            try:
                for name, options in combined.items():
                    arguments[name] = _COMBINED[name](**{n: arguments.pop(n) for n in options})
                if result := function(**arguments):  # only a launcher's main process has one
                    fields, text = result
                    typer.echo(json.dumps(fields, indent=2) if as_json else printable(str(text)))
            except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
                if (message := _plain_message(error)) is None:
                    raise
                note(f"Error: {message}")
                raise typer.Exit(1) from error

    run.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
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


_MAKING = (speed_up, train, calibrate, save, pretrain)
_USING = (evaluate, report, predict, serve, export, bench, endpoints, demo, generate)
for _each in (*_MAKING, *_USING):  # `train --exits a b c` leaves b and c as extra arguments
    app.command(context_settings={"allow_extra_args": _each is train})(_as_command(_each))
