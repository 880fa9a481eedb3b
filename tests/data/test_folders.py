import os
import sys
import unicodedata
from collections import Counter

import pytest

from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import class_names, with_validation
from tests.helpers import SHARED, needs, write_class_folders


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def labels_of(root):
    return {name: [s.label for s in samples] for name, samples in read_splits(root).items()}


def test_bare_class_folders_with_clutter(tmp_path):
    touch(tmp_path, "cat/1.JPG", "cat/more/2.jpeg", "pole vault/a b.png")
    touch(tmp_path, "cat/._1.JPG", "cat/Thumbs.db", ".git/x.png", "__MACOSX/cat/1.jpg", "notes.txt")
    assert labels_of(tmp_path) == {"all": ["cat", "cat", "pole vault"]}


def test_only_our_own_description_marks_a_run(tmp_path):
    touch(tmp_path, "cat/1.jpg", "cat/checkpoint.pt", "dog/1.jpg", "runs/first/run.json")
    (tmp_path / "dog/run.json").write_text('{"name": "from another tool"}')
    (tmp_path / "runs/first/run.json").write_text('{"format_version": 1}')
    with pytest.warns(UserWarning, match=r"Skipped 2 file\(s\) with no known image extension"):
        assert labels_of(tmp_path) == {"all": ["cat", "dog"]}


def test_a_runs_pictures_are_no_class(tmp_path):
    touch(tmp_path, "cat/1.jpg", "dog/1.jpg", "runs/first/calibration.png")
    (tmp_path / "runs/first/run.json").write_text('{"format_version": 1}')
    with pytest.warns(UserWarning, match=r"runs, with pictures such as calibration\.png"):
        assert labels_of(tmp_path) == {"all": ["cat", "dog"]}


@pytest.mark.parametrize(
    "links",
    [{"cat/self": "."}, {"cat/up": ".."}, {"again": "."}, {"cat/twice": "more"}],
    ids=lambda links: next(iter(links)),
)
def test_links_repeat_no_image(links, tmp_path):
    touch(tmp_path, "cat/1.jpg", "cat/more/2.jpg", "dog/1.jpg")
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    with pytest.warns(UserWarning, match="Skipped .*link"):
        assert labels_of(tmp_path) == {"all": ["cat", "cat", "dog"]}


def test_links_to_images_kept_elsewhere_are_followed(tmp_path):
    touch(tmp_path, "store/a/1.jpg", "store/b/1.jpg", "data/dog/1.jpg")
    (tmp_path / "data/cat").symlink_to("../store/a")
    (tmp_path / "data/dog/more").symlink_to("../../store/b")
    assert labels_of(tmp_path / "data") == {"all": ["cat", "dog", "dog"]}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
@pytest.mark.parametrize("name", [b"caf\xe9/1.jpg", b"caf\xe9_1.jpg"])
def test_a_class_whose_name_is_not_utf8(name, tmp_path):
    with pytest.raises(ValueError, match=r"caf\\xe9.* is not UTF-8.* Rename it"):
        read_splits(touch(tmp_path, os.fsdecode(name)))


def test_folders_whose_names_look_alike(tmp_path):
    touch(tmp_path, "train/sea lion/1.jpg", "train/Seal/1.jpg")
    touch(tmp_path, "val/sea\xa0lion/1.jpg", "val/seal/1.jpg")
    with pytest.warns(UserWarning, match="count as") as caught:
        assert class_names(read_splits(tmp_path)) == ["Seal", "sea lion", "seal"]
    assert ["as one" in str(each.message) for each in caught] == [True, False]


def test_split_folders_by_their_usual_names(tmp_path):
    touch(tmp_path, "Train/a/1.jpg", "Train/b/1.jpg", "valid/b/1.jpg", "test/a/1.jpg")
    assert labels_of(tmp_path) == {"train": ["a", "b"], "val": ["b"], "test": ["a"]}


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "bus/bus_1.jpg", "train/front_1.jpg", "train/side_1.jpg")
    assert labels_of(tmp_path) == {"all": ["bus", "train", "train"]}


def test_accents_spelled_two_ways_are_one_class(tmp_path):
    touch(tmp_path, "train/café/1.jpg", unicodedata.normalize("NFD", "val/café/1.jpg"))
    assert class_names(read_splits(tmp_path)) == ["café"]


def test_labels_in_file_names(tmp_path):
    touch(tmp_path, "train/pole vaulting_3.jpg", "train/ice_skating_12.jpg", "test/diving_0.jpg")
    assert labels_of(tmp_path) == {"train": ["ice_skating", "pole vaulting"], "test": ["diving"]}


@needs("data/BAR")
def test_bar_as_published():
    splits = read_splits(SHARED / "data/BAR")
    assert {name: len(samples) for name, samples in splits.items()} == {"train": 1941, "test": 654}
    assert class_names(splits) == [
        "climbing", "diving", "fishing", "pole vaulting", "racing", "throwing"
    ]  # fmt: skip


def test_a_class_missing_from_a_split_shifts_no_label(tmp_path):
    write_class_folders(tmp_path / "train", 1)
    write_class_folders(tmp_path / "val", 1, ["red"])
    (tmp_path / "val/blue").mkdir()
    splits = read_splits(tmp_path)
    assert labelled_images(splits["val"], class_names(splits), Preprocessing(8))[0][1] == 2


@pytest.mark.parametrize("stray", ["train/a/photo.heic", "train/cover.jpg", "extra/a/1.jpg"])
def test_nothing_is_skipped_in_silence(stray, tmp_path):
    touch(tmp_path, "train/a/1.jpg", stray)
    with pytest.warns(UserWarning, match="Skipped"):
        assert labels_of(tmp_path) == {"train": ["a"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([".keep"], "holds no images"),
        (["train/a/1.jpg", "val/.keep"], "val holds no images"),
        (["a/1.jpg", "b/.keep"], "class folder .*b holds no images"),
        (["IMG_1.jpg", "DSC_1.jpg"], "DSC_1.jpg has no label"),
        (["holiday.jpg"], "holiday.jpg has no label"),
        (["val/a/1.jpg", "valid/a/1.jpg"], "are the same split"),
    ],
)
def test_bad_folders(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_splits(touch(tmp_path, *files))


def test_a_tenth_of_each_class_is_held_out_by_the_seed(tmp_path):
    counts = {"a": 40, "b": 3, "c": 1}
    touch(tmp_path, *(f"{name}/{i}.jpg" for name, count in counts.items() for i in range(count)))
    everything = read_splits(tmp_path)
    splits = with_validation(everything, seed=0)
    assert Counter(sample.label for sample in splits["val"]) == {"a": 4, "b": 1}
    assert sorted(splits["train"] + splits["val"]) == sorted(everything["all"])
    assert with_validation(everything, seed=0) == splits != with_validation(everything, seed=1)
    assert with_validation(splits, seed=1) == splits
