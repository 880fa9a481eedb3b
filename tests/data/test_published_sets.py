"""Readers, on small files in the published layouts."""

import json
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch

from occamnets.data.biased_digits import FACTORS
from occamnets.data.dataset import read_splits
from occamnets.data.images import find_images, open_image
from occamnets.data.samples import DataSource, bias_conflicting, count_cues
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.metrics import factor_balanced_accuracy
from tests.helpers import write_coco_on_places, write_photo


@pytest.fixture
def archive(tmp_path):
    for part, digits in (("full_0.95/trainval", [3, 4, 5]), ("full/test", [7])):
        records = []
        for i, digit in enumerate(digits):
            write_photo(tmp_path / part / f"{i}.jpg", (0, 0, 0))
            values = {f"{name}_ix": k for k, name in enumerate(FACTORS)}
            records.append({"index": i, "digit": digit, "digit_color": "(255,0,0)", **values})
        (tmp_path / f"{part}.json").write_text(json.dumps(records))
    (tmp_path / "train_ixs.json").write_text("[2, 0]")
    (tmp_path / "val_ixs.json").write_text("[1]", "utf-8-sig")
    return tmp_path


def test_the_biased_mnist_archive(archive):
    splits = read_splits(archive)
    found = {
        name: [(s.path.relative_to(archive).as_posix(), s.label) for s in samples]
        for name, samples in splits.items()
    }
    assert found == {
        "train": [("full_0.95/trainval/2.jpg", "5"), ("full_0.95/trainval/0.jpg", "3")],
        "val": [("full_0.95/trainval/1.jpg", "4")],
        "test": [("full/test/0.jpg", "7")],
    }
    assert splits["test"][0].cues == {name: str(k) for k, name in enumerate(FACTORS)}


def test_the_archives_bias_level_is_the_papers_or_the_one_named(archive):
    shutil.copytree(archive / "full_0.95", archive / "full_0.5")
    assert "full_0.95" in read_splits(archive)["train"][0].path.parts
    assert "full_0.5" in read_splits(archive / "full_0.5")["train"][0].path.parts
    (archive / "full_0.95").rename(archive / "full_0.9")
    with pytest.raises(ValueError, match=r"several bias levels: full_0\.5, full_0\.9"):
        read_splits(archive)


def test_the_archives_validation_images_are_the_authors(archive):
    shutil.copytree(archive / "full_0.95", archive / "full_0.5")
    for data in (archive, archive / "full_0.95"):
        assert [s.path for s in read_splits(data)["val"]] == [archive / "full_0.5/trainval/1.jpg"]


def test_the_published_position_is_no_factor_of_its_own(archive):
    file = archive / "full/test.json"
    file.write_text(
        json.dumps([json.loads(file.read_text())[0] | {"digit_position": [0, 0, 9, 9]}])
    )
    assert set(FACTORS) - set(read_splits(archive)["test"][0].cues) == {"digit_position"}


def test_a_partial_or_damaged_archive(archive):
    shutil.rmtree(archive / "full")
    assert list(read_splits(archive, with_test=False)) == ["train", "val"]
    with pytest.raises(FileNotFoundError, match=r"test\.json is missing"):
        read_splits(archive)
    (archive / "val_ixs.json").write_text("[9]")
    with pytest.raises(ValueError, match=r"val_ixs\.json is damaged"):
        read_splits(archive)


def test_coco_on_places(tmp_path):
    splits = read_splits(write_coco_on_places(tmp_path))
    files = {name: samples[0].path.parent.stem for name, samples in splits.items()}
    assert files == {
        "train": "train",
        "val": "valsgtest",
        "test": "sgtest",
        "idtest": "idtest",
        "oodtest": "oodtest",
    }
    first = [(sample.label, sample.group) for sample in splits["train"][:3]]
    assert first == [("boat", "majority"), ("boat", "majority"), ("airplane", "minority")]
    assert splits["test"][17][1:3] == ("bus", "minority")
    with h5py.File(tmp_path / "train.h5py") as file:
        stored = file["images"][5].transpose(1, 2, 0)
    assert np.abs(np.asarray(open_image(splits["train"][5].path)) - 255 * stored).max() <= 0.5
    assert len(find_images([tmp_path / "anotest.h5py"])) == 18
    assert list(read_splits(tmp_path, with_test=False)) == ["train", "val"]


def test_cocos_shifted_images_all_conflict_and_its_anomalies_are_rare(tmp_path):
    with h5py.File(write_coco_on_places(tmp_path) / "valsgtest.h5py", "a") as file:
        file["g"] = np.zeros(18, np.int32)
    with h5py.File(tmp_path / "train.h5py", "a") as file:
        file["g"][:] = 0
    with h5py.File(tmp_path / "anotest.h5py", "w") as file:
        file.create_dataset("images", (900, 3, 64, 64), "float32")
    splits = read_splits(tmp_path)
    assert all(bias_conflicting(splits["val"], count_cues(splits["train"])))
    assert [int(path.name) for path in find_images([tmp_path / "anotest.h5py"])] == [*range(100)]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", None, "no labels"),
        ("y", np.full(18, 9), "from 0 to 8"),
        ("g", np.zeros(5), "one integer for each image"),
        ("images", np.zeros((18, 64, 64, 3)), "of shape"),
        ("images", np.full((18, 3, 64, 64), 255.0), "outside 0 to 1"),
    ],
)
def test_a_wrong_coco_file_is_named(name, value, message, tmp_path):
    with h5py.File(write_coco_on_places(tmp_path) / "train.h5py", "a") as file:
        del file[name]
        if value is not None:
            file[name] = value
    with pytest.raises(ValueError, match=rf"train\.h5py.*{message}"):
        open_image(read_splits(tmp_path)["train"][0].path)


def test_a_cut_coco_file_and_a_missing_extra(tmp_path, monkeypatch):
    file = write_coco_on_places(tmp_path) / "train.h5py"
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(ValueError, match="is not a COCO-on-Places file"):
        read_splits(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"occamnets\[hdf5\]"):
        read_splits(tmp_path)


def test_imagenet_class_folders(tmp_path):
    for split in ("train", "val"):
        for synset in ("n01443537", "n01440764"):
            write_photo(tmp_path / split / synset / f"{synset}_18.JPEG", (0, 0, 0))
    labels = {name: [s.label for s in samples] for name, samples in read_splits(tmp_path).items()}
    assert labels == {"train": ["n01440764", "n01443537"], "val": ["n01440764", "n01443537"]}


@pytest.fixture
def celeba(tmp_path):
    base = tmp_path / "celeba"
    for i in range(1, 5):
        write_photo(base / f"img_align_celeba/00000{i}.jpg", (9, 9, 9))
    (base / "list_attr_celeba.txt").write_bytes(
        b"4\r\nHeavy_Makeup Blond_Hair Male Young \r\n"
        b"000001.jpg -1  1 -1  1\r\n000002.jpg -1  1  1 -1\r\n"
        b"000003.jpg  1 -1  1  1\r\n000004.jpg -1 -1 -1  1\r\n"
    )
    (base / "list_eval_partition.txt").write_text(
        "000001.jpg 0\n000002.jpg 0\n000003.jpg 1\n000004.jpg 2\n"
    )
    return base


def test_celeba_is_hair_colour_by_sex(celeba):
    splits = read_splits(celeba.parent)
    assert splits == read_splits(celeba)
    assert {
        name: [(s.path.stem[-1], s.label, s.group, s.conflicting) for s in samples]
        for name, samples in splits.items()
    } == {
        "train": [("1", "blond", "female", False), ("2", "blond", "male", True)],
        "val": [("3", "not blond", "male", False)],
        "test": [("4", "not blond", "female", True)],
    }


def test_celebas_other_task(celeba):
    splits = read_splits(DataSource(celeba, {"label": "Heavy_Makeup"}))
    assert [(s.label, s.group, s.conflicting) for s in splits["train"] + splits["val"]] == [
        ("not heavy makeup", "female", True),
        ("not heavy makeup", "male", False),
        ("heavy makeup", "male", True),
    ]
    with pytest.raises(ValueError, match=r"no attribute 'makeup'\. Choose from: Heavy_Makeup, "):
        read_splits(DataSource(celeba, {"label": "Makeup"}))


def test_celeba_cut_short_or_incomplete(celeba):
    attributes = celeba / "list_attr_celeba.txt"
    attributes.write_bytes(attributes.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"list_attr_celeba\.txt"):
        read_splits(celeba)
    (celeba / "list_eval_partition.txt").unlink()
    with pytest.raises(FileNotFoundError, match="unpack all of CelebA"):
        read_splits(celeba)


def test_imagenet_9s_score_averages_clusterings_without_their_small_cells():
    right = torch.arange(40) < 15
    collected = ExitAnswers.of(
        torch.eye(2)[(~right).long(), None], torch.zeros(40, dtype=torch.long)
    )
    first = "a" * 10 + "b" * 30  # 10 of 10, and 5 of 30
    second = "a" * 9 + "b" * 31  # too few, and 6 of 31
    factors = [(("first", x), ("second", y)) for x, y in zip(first, second, strict=True)]
    expected = ((1 + 5 / 30) / 2 + 6 / 31) / 2
    assert factor_balanced_accuracy(factors, collected) == pytest.approx(expected)
    assert factor_balanced_accuracy([()] * 40, collected) is None
