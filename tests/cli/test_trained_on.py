"""No command scores or validates a model on an image that it, or an ancestor, was trained on."""

import os
import shutil
import time

import pytest

import occamnets
from occamnets.data.images import image_hash
from tests.cli import error, figures
from tests.helpers import COLORS, write_class_folders, write_photo
from tests.released import COMMANDS, RELEASES, TRAINING

pytestmark = pytest.mark.filterwarnings("ignore:.* are too few", "ignore:At these thresholds")
PLAIN = [*COMMANDS["plain-run"][1:], *TRAINING, "--epochs", 1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    figures("train", write_class_folders(root / "photos", 8), "--out", root / "run", *PLAIN)
    return root


@pytest.fixture
def folders(trained, tmp_path):
    """A run, and its 21 training and 3 held-out photos."""
    return [shutil.copytree(trained / name, tmp_path / name) for name in ("run", "photos")]


def hashes(folder):
    return occamnets.load_run(folder).hashes


def learned(run, photos):
    train = hashes(run).train
    return [path for path in sorted(photos.glob("*/*")) if image_hash(path) in train]


def add(photos, count=1):
    for i in range(count):
        write_photo(photos / f"red/new{i}.png", COLORS["red"], seed=100 + i)


def scored(run, photos, *options, command="evaluate"):
    result = figures(command, run, photos, "--workers", 0, *options)
    return result["split"], result["images"]


def test_a_saved_copy_of_a_run_still_leaves_out_its_training_images(folders, tmp_path):
    run, photos = folders
    figures("save", run, "--out", tmp_path / "copy")
    assert scored(tmp_path / "copy", photos) == scored(run, photos) == ("val", 3)


def test_changes_to_the_training_folder(folders):
    run, photos = folders
    removed, renamed, relabelled, *_ = learned(run, photos)
    add(photos)
    removed.unlink()
    renamed.rename(renamed.with_name("renamed.png"))
    relabelled.rename(photos / "green/relabelled.png")
    assert scored(run, photos) == scored(run, photos, command="report") == ("val", 4)
    assert scored(run, photos, "--split", "train") == ("train", 20)
    assert scored(run, photos, "--split", "all") == ("all", 24)


@pytest.mark.parametrize("split", ["val", "test"])
def test_copies_in_another_split(folders, tmp_path, split):
    run, photos = folders
    (folder := tmp_path / "other" / split / "blue").mkdir(parents=True)
    shutil.copy(learned(run, photos)[0], folder)
    assert "trained on all of these" in error("evaluate", run, tmp_path / "other")
    add(folder.parent, 2)
    assert scored(run, tmp_path / "other", "--split", split) == (split, 2)


def test_a_copy_of_a_training_photo_does_not_validate(tmp_path):
    write_class_folders(tmp_path / "train"), write_class_folders(tmp_path / "val", 1)
    shutil.copy(tmp_path / "train/red/1.png", tmp_path / "val/red")
    assert figures("train", tmp_path, "--out", tmp_path / "run", *PLAIN)["validation_images"] == 3


def test_a_comparison_leaves_out_what_either_run_learned(folders, tmp_path):
    run, photos = folders
    figures("train", photos, "--out", other := tmp_path / "other", *PLAIN, "--seed", 1)
    add(photos)
    count = 1 + len(hashes(run).val & hashes(other).val)
    assert count < 4
    assert scored(run, photos, "--compare", other, command="report") == ("val", count)


def test_a_cascade_keeps_its_runs_record(folders, tmp_path):
    run, photos = folders
    quick = ["--precisions", "float32", "--sizes", 32, "--batch-size", 2, "--workers", 0]
    figures("speed-up", run, photos, "--out", tmp_path / "fast", *quick)
    occamnets.load(tmp_path / "fast").save(tmp_path / "copy")
    learned(run, photos)[0].unlink()
    assert scored(tmp_path / "copy", photos) == ("val", 3)


@pytest.mark.parametrize("method", ["refit", "lwbc"])
def test_a_run_from_a_run_inherits_its_split_and_record(folders, tmp_path, method):
    run, photos = folders
    learned(run, photos)[0].unlink()
    add(photos, 12)
    child = ["--model", run, "--method", method, "--seed", 5, "--workers", 0]
    child += ["--plain"] if method == "refit" else ["--epochs", 5]
    result = figures("train", photos, "--out", out := tmp_path / "child", *child)
    assert result["validation_images"] == len(hashes(out).val) == 4
    assert hashes(out).val > hashes(run).val
    assert hashes(out).train > hashes(run).train
    if method == "lwbc":
        figures("train", photos, "--out", tmp_path / "weighted", *PLAIN, "--committee", out)
        assert hashes(tmp_path / "weighted") == hashes(out)


def test_a_run_needs_an_image_that_its_parent_did_not_learn(folders, tmp_path):
    run, photos = folders
    for path in set(photos.glob("*/*")) - set(learned(run, photos)):
        path.unlink()
    refit = ["--model", run, "--method", "refit", "--out", tmp_path / "child"]
    assert "every image that could validate it" in error("train", photos, *refit)
    shutil.copytree(photos, tmp_path / "split/train"), photos.rename(tmp_path / "split/val")
    assert "every image that could validate it" in error("train", tmp_path / "split", *refit)


def test_a_backbone_passes_the_record_on(folders, tmp_path):
    run, photos = folders
    backbone, short = tmp_path / "backbone", ["--workers", 0, "--epochs"]
    figures("pretrain", photos, "--model", run, "--out", backbone, *short, 1)
    lwbc = ["--method", "lwbc", "--model", backbone, "--seed", 5, *short, 5]
    figures("train", photos, *lwbc, "--out", tmp_path / "child")
    assert hashes(tmp_path / "child") == hashes(run)


def test_a_resumed_run_keeps_files_that_were_replaced(folders):
    run, photos = folders
    before, (first, second, *_) = hashes(run), learned(run, photos)
    held_out = min(set(photos.glob("*/*")) - set(learned(run, photos)))
    write_photo(first, COLORS["blue"], seed=100)
    resume = ["train", photos, "--out", run, *PLAIN, "--resume", "--epochs"]
    figures(*resume, 2)
    assert hashes(run).train == before.train | {image_hash(first)}
    second.replace(held_out), write_photo(second, COLORS["blue"], seed=101)
    assert "started on other images" in error(*resume, 3)


def test_a_run_without_hashes_finds_its_split_or_refuses(tmp_path):
    run, photos = (shutil.copytree(RELEASES[1] / n, tmp_path / n) for n in ("plain-run", "photos"))
    add(photos)
    os.utime(photos / "red/new0.png", (later := time.time() + 3600, later))
    assert scored(run, photos) == ("val", 4)
    (photos / "red/0.png").unlink()
    assert "has changed since" in error("evaluate", run, photos)
    refit = ["--model", run, "--method", "refit", "--out", tmp_path / "child"]
    assert "has changed since" in error("train", photos, *refit)
    assert scored(run, photos, "--split", "all") == ("all", 15)
