"""`occamnets serve`, over real HTTP on loopback. One server answers all of these tests."""

import http.client
import io
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from PIL import Image

import occamnets
from occamnets.commands.serve import _load
from occamnets.serve.server import Uploads, Worker
from tests.cli import error, figures
from tests.released import RELEASES

RELEASED = RELEASES[2]
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def form(*files):
    head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return b"".join(head + file + b"\r\n" for file in files) + b"--cut--\r\n"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of every mode, and each with an answer of its own."""
    folder, random = tmp_path_factory.mktemp("uploads"), np.random.default_rng(0)

    def blotches(mode):
        small = Image.fromarray(random.integers(256, size=(2, 3, 4), dtype=np.uint8))
        return small.resize((60, 40)).convert(mode)

    (turned := Image.Exif())[274] = 6
    blotches("RGB").save(folder / "turned.jpg", exif=turned)
    Image.fromarray(np.asarray(blotches("L"), np.uint16) * 257).save(folder / "deep.png")
    kinds = ["L.jpg", "CMYK.jpg", "RGBA.png", "P.gif", "RGB.webp", "RGB.tif", *["RGB.jpg"] * 12]
    for number, kind in enumerate(kinds):
        blotches(kind.partition(".")[0]).save(folder / f"{number}-{kind}")
    return sorted(folder.iterdir())


def predicted(folder, photos, out):
    """What `occamnets predict` writes, in the form of the server's answers."""
    figures("predict", folder, *photos, "--out", out, "--top-k", 2, "--workers", 0)

    def ranked(row, rank):
        confidence = pytest.approx(row[f"confidence{rank}"], abs=2e-4)
        return {"label": row[f"label{rank}"], "confidence": confidence}

    rows = map(json.loads, out.read_text().splitlines())
    return [
        ranked(r, "") | {"exit": r["exit"], "top": [ranked(r, ""), ranked(r, "_2")]} for r in rows
    ]


class Served(NamedTuple):
    port: int
    process: psutil.Process
    expected: list

    def ask(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            is_json = "json" in response.headers.get("Content-Type", "")
            return response.status, (json.loads if is_json else bytes.decode)(response.read())
        finally:
            connection.close()


@pytest.fixture(scope="module")
def server(photos, tmp_path_factory):
    folder, cascade = tmp_path_factory.mktemp("served"), occamnets.load(RELEASED / "cascade")
    # With equal channels, a grey photo would tie the classes, and rounding would order them.
    std = [0.2, 0.25, 0.3]
    cascade.metadata = {
        "classes": [f"class {number}" for number in range(cascade.num_classes)],
        "preprocessing": {"size": 32, "mean": [0.5] * 3, "std": std, "flatten": True},
    }
    cascade.save(folder / "fast")
    command = [sys.executable, "-m", "occamnets", "serve", "fast", "--port=0", "--workers=2"]
    command += ["--top-k=2", "--audit=1", "--max-megabytes=1"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            expected = predicted(folder / "fast", photos, photos[0].parent.with_suffix(".jsonl"))
            first = process.stderr.readline()
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/predict", first)[1])
            assert process.stderr.readline().startswith("Ready")
            served = Served(port, psutil.Process(process.pid), expected)
            yield served
        finally:
            process.send_signal(signal.SIGTERM)
        # Its children hold the pipe too, so it ends only once they all have.
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
    assert [path.name for path in folder.iterdir()] == ["fast"]


def bad_uploads(photo):
    """Each with its headers, its status and its cause."""
    large = photo + bytes(10**6)
    return [
        (b"", {}, 400, "it is empty"),
        (b"not a photo", {}, 400, "not an image file"),
        (photo[:-100], {}, 400, "runcated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", {}, 400, "not an image file"),
        (b"P5 9000 9000 255 ", {}, 400, "more than 80,000,000 pixels"),
        (b"P5 60000 60000 255 ", {}, 400, "more than 80,000,000 pixels"),
        (encoded(Image.new("1", (1, 70_000)), "PNG"), {}, 400, "a side has more than"),
        (encoded(Image.new("F", (8, 8)), "TIFF"), {}, 400, "32-bit pixels"),
        (large, {}, 413, "over 1 MB"),
        (iter([photo, large]), {}, 413, "over 1 MB"),  # sent in chunks, with no length
        (iter([form(large)]), FORM, 413, "over 1 MB"),
        (b"", {"Content-Length": str(10**10)}, 413, "over 1 MB"),  # before any of it is sent
        (form(), FORM, 400, "has 0 files"),
        (form(photo, photo), FORM, 400, "has 2 files"),
        (form(photo), {"Content-Type": "multipart/form-data"}, 400, "Missing boundary"),
    ]


def test_it_answers_as_predict_does_among_bad_uploads_and_counts_its_answers(server, photos):
    contents = [photo.read_bytes() for photo in photos]
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    good = [(each, as_curl) for each in contents] + [(form(each), FORM) for each in contents]
    bad = bad_uploads(contents[-1])
    uploads = [*good, *(each[:2] for each in bad)]
    with ThreadPoolExecutor(32) as clients:
        order = np.random.default_rng(0).permutation(len(uploads))
        asked = {i: clients.submit(server.ask, "/predict", *uploads[i]) for i in order}
    answers = [asked[i].result() for i in range(len(uploads))]

    assert answers[: len(good)] == [(200, each) for each in server.expected * 2]
    assert len({answer["confidence"] for _, answer in answers[: len(good)]}) > len(photos) / 2
    for (status, answer), (*_, expected, cause) in zip(answers[len(good) :], bad, strict=True):
        assert (status, cause in answer["detail"]) == (expected, True), answer

    stats, exits = server.ask("/stats")[1], [each["exit"] for each in server.expected]
    assert len(set(exits)) > 1
    assert (stats["workers"], stats["images"]) == (2, len(good))
    assert stats["exit_rates"] == [exits.count(step) / len(exits) for step in range(3)]
    assert stats["audit"]["exit_rates"] == stats["exit_rates"]
    assert stats["audit"]["checked"] == 2 * sum(exit < 2 for exit in exits)

    assert server.ask("/health") == (200, "ok")
    assert server.ask("/docs")[0] == 404
    family = [server.process, *server.process.children(recursive=True)]
    listening = {c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {("127.0.0.1", server.port)}


@pytest.mark.parametrize("name", ["occamnet-run", "plain-run", "committee-run"])
def test_a_worker_answers_for_each_kind_of_run_as_predict_does(name, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    worker = Worker(partial(_load, RELEASED / name, 0.0), batch_size=64, top_k=2)
    worker.counts = {}
    worker.setup("cpu")
    uploads = Uploads(occamnets.load_run(RELEASED / name).preprocessing, 1)
    answers = worker.predict(np.stack([uploads._prepared(each.read_bytes()) for each in photos]))
    assert answers == predicted(RELEASED / name, photos, tmp_path / "predictions.jsonl")
    stats = worker.stats()
    assert (stats["images"], stats["batches"], stats["audit"]) == (len(photos), 1, None)
    assert sum(stats["exit_rates"]) == pytest.approx(int(name == "occamnet-run"))


def test_what_keeps_it_from_starting_is_named(tmp_path, monkeypatch):
    run = RELEASED / "plain-run"
    assert str(tmp_path / "none") in error("serve", tmp_path / "none")
    assert "--audit checks a cascade" in error("serve", run, "--audit", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        message = error("serve", run, "--port", busy.getsockname()[1])
    assert "Address already in use. Choose another --port" in message
    monkeypatch.setitem(sys.modules, "litserve", None)
    assert 'pip install "occamnets[serve]"' in error("serve", run)
