"""`occamnets serve`: answer photos over HTTP."""

import socket
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from occamnets._common.display import note
from occamnets.backends.modules import Classifier
from occamnets.commands import common
from occamnets.commands.predict import router_for
from occamnets.sources.opening import open_model
from occamnets.store.run import Run

_DEFAULT_DEVICE = "auto"


def serve(
    run_folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A saved model or cascade.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 accepts other machines.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Copies of the model on each device.")] = 1,
    device: Annotated[
        str,
        typer.Option(
            help="The devices to run on, such as cpu or cuda:0,cuda:1. auto takes a GPU if there "
            "is one."
        ),
    ] = _DEFAULT_DEVICE,
    batch_size: Annotated[int, typer.Option(min=1, help="The most images in a batch.")] = 64,
    top_k: common.TopK = 5,
    audit: common.Audit = 0.0,
    max_megabytes: Annotated[int, typer.Option(min=1, help="The largest upload to accept.")] = 32,
) -> None:
    """Serve a model over HTTP, with POST /predict, GET /health and GET /stats.

    In an answer, `exit` is the exit that the photo took or, for a cascade, the step.
    """
    if not all(map(find_spec, ("litserve", "python_multipart"))):
        raise ImportError('This command needs the serve extra: pip install "occamnets[serve]"')
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("The server needs Linux or macOS. On Windows, run it in WSL or a container.")
    from occamnets.serve.server import Server, Uploads, Worker

    load = partial(_load, run_folder, audit)
    uploads = Uploads(load("cpu").preprocessing, max_megabytes)
    devices = (common.comma_separated([device]) or [_DEFAULT_DEVICE]) * workers
    with _listen(host, port) as listener:
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        note(f"Starting. Send a photo with: curl --data-binary @photo.jpg http://{address}/predict")
        Server(Worker(load, batch_size, top_k), uploads, devices).serve(listener)


def _load(folder: Path, audit: float, device: str) -> Run:
    run = open_model(folder, None if device == _DEFAULT_DEVICE else device)
    return replace(run, model=router_for(run.model, folder, audit) or Classifier(run.model))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise OSError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from error
