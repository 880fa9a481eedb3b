import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import groupby

import pytest

from occamnets._common.files import (
    FolderInUseError,
    check_writable,
    claiming,
    read_whole,
    replacing,
    writing,
)
from tests.helpers import left_by_each_kill

OLD = {"a.json": "old", "b.json": "old", "extra.json": "old", "notes": "mine"}
NEW = {"a.json": "new", "b.json": "new", "c.json": "new", "notes": "mine"}


def files(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def write_new(folder, then=lambda: None):
    with writing(folder, outdated=["extra.*"]) as draft:
        for name in NEW.keys() - {"notes"}:
            (draft / name).write_text("new")
        then()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    for name, text in OLD.items():
        (tmp_path / "folder" / name).write_text(text)
    return tmp_path / "folder"


def test_a_kill_at_any_point_leaves_one_set_even_if_the_repair_is_killed_too(folder):
    def read(left):
        return read_whole(left, lambda: files(left))

    kills = left_by_each_kill(folder, lambda: write_new(folder))
    assert not any({"old", "new"} <= set(files(left).values()) for left in kills)
    twice = [each for left in kills for each in left_by_each_kill(left, lambda at=left: read(at))]
    assert len(twice) > len(kills) > 8
    assert [found for found, _ in groupby(map(read, twice))] == [OLD, NEW]
    for left in twice:
        write_new(left)
        assert {path.name for path in left.iterdir()} == NEW.keys()


def test_a_reader_that_a_writer_overtakes_reads_again(folder):
    def read():
        first = (folder / "a.json").read_text()
        if first == "old":
            write_new(folder)
        return first, (folder / "b.json").read_text()

    assert read_whole(folder, read) == ("new", "new")


def test_a_full_disk_is_named_and_changes_nothing(folder):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"Cannot write .*folder: No space left.*unchanged"):
        write_new(folder, then=fill)
    with pytest.raises(OSError, match="notes: No space left"), replacing(folder / "notes"):
        fill()
    assert {path.name: path.read_text() for path in folder.iterdir()} == OLD
    with pytest.raises(OSError, match=r"needs 1,000,000,000,000\.0 MB, and its disk has"):
        check_writable(folder / "new", 10**18)
    with pytest.raises(OSError, match="notes is not a folder that can be written to"):
        check_writable(folder / "notes" / "new")


def test_a_claim_keeps_others_out_and_leaves_no_trace(tmp_path):
    def claim():
        with claiming(tmp_path / "runs" / "first"):
            return True

    with claiming(tmp_path / "runs" / "first"), ThreadPoolExecutor() as another:
        assert claim()
        with pytest.raises(FolderInUseError, match="Another process is writing"):
            another.submit(claim).result()
    assert not list(tmp_path.iterdir())


def test_a_claim_ends_with_its_process(folder):
    hold = "import filelock; lock = filelock.FileLock('.lock'); lock.acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold], cwd=folder, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(FolderInUseError), claiming(folder):
            pass
        holder.kill()
    write_new(folder)
    assert files(folder) == NEW


@pytest.mark.parametrize("name", [".ready", ".draft", ".lock"])
@pytest.mark.parametrize("target", ["", "notes"])
def test_a_link_leads_nothing_outside_the_folder(folder, tmp_path, name, target):
    (outside := tmp_path / "outside").mkdir()
    (outside / "notes").write_text("theirs")
    (folder / name).symlink_to(outside / target)
    with pytest.raises(OSError, match="is a link") if name == ".ready" else nullcontext():
        read_whole(folder, lambda: None)
        write_new(folder)
    assert files(outside) == {"notes": "theirs"}
    assert files(folder) == (OLD if name == ".ready" else NEW)
