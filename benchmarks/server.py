"""Serve a cascade, its float model and plain int8 in turn, to 32 clients that send single photos.

    python benchmarks/server.py CASCADE PHOTOS    # such as fast dataset-resized

CASCADE is a folder that `occamnets serve` takes, and PHOTOS has JPEG files at any depth. Run it on
an idle machine: the clients share its cores. One upload in 20 is bad. It fails if a target is
missed, or if any answer is not the one that the same model gives offline.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import peers
import torch
from common import RESULTS, cpu_name, print_table, write_results

import occamnets
from occamnets._common.answers import probabilities
from occamnets.backends.pytorch import Options

CLIENTS, BAD_EVERY, WARM_UP_SECONDS, TIMEOUT_SECONDS = 32, 20, 3, 30
TARGETS = {"float": 3.0, "int8": 1.3}
TOLERANCE = 1e-3  # of a probability, since float sums depend on the size of the batch


class Upload(NamedTuple):
    request: bytes
    status: int  # that it must get
    photo: int | None = None


class Reply(NamedTuple):
    upload: Upload
    status: int  # 0 if there was none
    body: bytes
    seconds: float


def plain_folders(folder: Path, photos: list[Path], out: Path) -> dict[str, Path]:
    """Save the cascade's original, and ONNX Runtime's own int8 of it, as cascades of one step."""
    run = occamnets.load_run(folder)
    original = run.model.original()
    if original is None or original.parts.built[0] is None:
        sys.exit(f"{folder} does not keep its original model as an ONNX graph.")
    original.save(out / "float")
    (file := out / "plain.onnx").write_bytes(original.parts.built[0])
    peers.onnx_int8(file, run.read(*photos))
    parts = original.parts._replace(built=[file.with_suffix(".int8.onnx").read_bytes()])
    occamnets.Cascade(parts, Options()).save(out / "int8")
    return {name: out / name for name in TARGETS}


def offline_answers(folder: Path, photos: list[Path]) -> list[tuple[dict[str, float], int]]:
    """Each photo's probabilities by class, and its exit."""
    run, answers = occamnets.load_run(folder), []
    for start in range(0, len(photos), CLIENTS):
        logits, exits, _ = run.model(run.read(*photos[start : start + CLIENTS]))
        rows = (dict(zip(run.classes, row, strict=True)) for row in probabilities(logits).tolist())
        answers += zip(rows, exits.tolist(), strict=True)
    return answers


def is_same(answer: dict[str, Any], shares: dict[str, float], exit: int) -> bool:
    stated = [(each["confidence"], shares[each["label"]]) for each in (answer, *answer["top"])]
    stated.append((answer["confidence"], max(shares.values())))
    return answer["exit"] == exit and all(abs(a - b) <= TOLERANCE for a, b in stated)


def uploads(photos: list[bytes], megabytes: int) -> Iterator[Upload]:
    def post(body: bytes) -> bytes:
        return b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body

    good = cycle(Upload(post(photo), 200, number) for number, photo in enumerate(photos))
    unreadable = b"", b"not a photo", photos[0][: len(photos[0]) // 2], b"P5 9000 9000 255 "
    too_large = Upload(post(bytes(megabytes * 10**6 + 1)), 413)
    bad = cycle([*(Upload(post(body), 400) for body in unreadable), too_large])
    return (next(good if number % BAD_EVERY else bad) for number in count(1))


async def load(port: int, waiting: Iterator[Upload], seconds: float) -> list[Reply]:
    """The clients speak bare HTTP and check nothing yet, to leave the cores to the server."""
    replies, end = [], perf_counter() + seconds

    async def read(reader: asyncio.StreamReader) -> tuple[int, bytes]:
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"content-length: (\d+)", head)[1])
        return int(head.split()[1]), await reader.readexactly(length)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        status = 200
        while status and (start := perf_counter()) < end:
            writer.write((upload := next(waiting)).request)
            try:
                status, body = await asyncio.wait_for(read(reader), TIMEOUT_SECONDS)
            except (OSError, EOFError, asyncio.TimeoutError):
                status, body = 0, b""
            replies.append(Reply(upload, status, body, perf_counter() - start))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return replies


@contextmanager
def serving(folder: Path, *options: str) -> Iterator[int]:
    """Run `occamnets serve`, and give its port once it is ready."""
    command = [sys.executable, "-m", "occamnets", "serve", folder, "--port=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while "Ready" not in said:
                if not (line := server.stderr.readline()):
                    sys.exit(said)
                said += line
            yield int(re.search(r":(\d+)/predict", said)[1])
        finally:
            server.terminate()
            sys.stderr.write(server.communicate()[1])


def measure(folder: Path, photos: list[Path], seconds: float, workers: int) -> dict[str, Any]:
    expected, contents = offline_answers(folder, photos), [each.read_bytes() for each in photos]
    megabytes = max(map(len, contents)) // 10**6 + 1
    waiting = uploads(contents, megabytes)
    options = "--device=cpu", f"--workers={workers}", f"--max-megabytes={megabytes}"
    with serving(folder, *options) as port:
        warm_up = asyncio.run(load(port, waiting, min(seconds, WARM_UP_SECONDS)))
        start = perf_counter()
        replies = asyncio.run(load(port, waiting, seconds))
        elapsed = perf_counter() - start

    def milliseconds(good: bool) -> dict[str, float]:
        times = [1e3 * each.seconds for each in replies if (each.upload.status == 200) == good]
        return {"median": np.median(times), "p99": np.quantile(times, 0.99)}

    answered = [each for each in warm_up + replies if each.status == each.upload.status == 200]
    return {
        "requests": len(replies),
        "per_second": sum(each.status == 200 for each in replies) / elapsed,
        "ms": milliseconds(good=True),
        "refusal_ms": milliseconds(good=False),
        "failed": sum(each.status != each.upload.status for each in warm_up + replies),
        "mixed_up": sum(
            not is_same(json.loads(each.body), *expected[each.upload.photo]) for each in answered
        ),
    }


def table_row(name: str, figures: dict[str, Any]) -> dict[str, str]:
    return {
        "Model": name,
        "Photos a second": f"{figures['per_second']:.1f}",
        "Latency in ms: median, 99%": "{median:.0f}, {p99:.0f}".format(**figures["ms"]),
        "Of a refusal": "{median:.0f}, {p99:.0f}".format(**figures["refusal_ms"]),
        "Failed": str(figures["failed"]),
        "Mixed up": str(figures["mixed_up"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cascade", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=500, help="of photos to send")
    parser.add_argument("--seconds", type=float, default=60, help="for each model")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()

    # In speed_up.py's order, in which TrashNet's last 527 are those that no cascade has seen.
    files = sorted(f for f in given.photos.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg"))
    files = random.Random(0).sample(files, len(files))
    with tempfile.TemporaryDirectory() as out:
        folders = {"cascade": given.cascade} | plain_folders(given.cascade, files[:64], Path(out))
        models = {
            name: measure(folder, files[-given.count :], given.seconds, given.workers)
            for name, folder in folders.items()
        }
    gains = {name: models["cascade"]["per_second"] / models[name]["per_second"] for name in TARGETS}
    setting = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "workers": given.workers}
    results = setting | {"seconds": given.seconds, "models": models, "gains": gains}
    write_results("server", results, given.results)
    print_table([table_row(name, figures) for name, figures in models.items()])
    print(", ".join(f"{gain:.2f}x {name}" for name, gain in gains.items()))
    missed = [f"{least:g}x {name}" for name, least in TARGETS.items() if gains[name] < least]
    missed += [f"{name}'s answers" for name, x in models.items() if x["failed"] or x["mixed_up"]]
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
