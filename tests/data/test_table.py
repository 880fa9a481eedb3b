import csv
import json
import shlex
import sys
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from occamnets.data.dataset import labelled_images, read_splits
from occamnets.data.samples import DataSource, Sample, class_names
from occamnets.data.table import write_table
from tests.data.test_folders import labels_of, touch

CLEAN = "path,label,group,split\nimg/a b.jpg,café,rock,train\nimg/c.jpg,007,,test\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a b.jpg", "c.jpg"):
        (tmp_path / "img" / name).touch()

    def read(text, encoding="utf-8", name="list.csv", with_test=True, **columns):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_splits(DataSource(tmp_path / name, columns), with_test)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        '"' + CLEAN.replace(",", '";"').replace("\n", '"\n"')[:-1],
        CLEAN.replace(",", " , "),
        CLEAN.replace("path,label", "Path,LABEL").replace("train", "Train"),
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        "My photos,,,\n\n" + CLEAN,
    ],
)
def test_as_spreadsheets_save_it(text, read, tmp_path):
    assert read(text) == {
        "train": [Sample(tmp_path / "img/a b.jpg", "café", "rock")],
        "test": [Sample(tmp_path / "img/c.jpg", "007", None)],
    }


@pytest.mark.parametrize(
    ("on_disk", "typed"), [("e\u0301.jpg", "\xe9.jpg"), ("\xe9.jpg", "e\u0301.jpg")]
)
def test_a_file_is_found_however_its_accents_are_spelled(on_disk, typed, read, tmp_path):
    (tmp_path / on_disk).touch()
    assert read(f"path,label\n{typed},a")["all"][0].path.samefile(tmp_path / on_disk)


def test_only_path_and_label_are_needed(read, tmp_path):
    path = tmp_path / "img/c.jpg"
    assert read(f'label,path\n"a, b",{path}') == {"all": [Sample(path, "a, b")]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header with the columns 'path' and 'label'"),
        ("file,class\nimg/c.jpg,a", "no header with the columns"),
        ("path,label\n", "lists no images"),
        ("path,label,label\nimg/c.jpg,a,b", "two 'label' columns"),
        ("path,label\nimg/c.jpg", "line 2 has no label"),
        ("path,label\nimg/c.jpg,a,b", "line 2: more cells than the header"),
        ('path,label\nimg/c.jpg,"a\nimg/c.jpg,b', "line 2: unexpected end.*close or remove it"),
        ('path,label\nimg/c.jpg,"a"b', "line 2: .*a quote closes within a cell, so remove it"),
        ("path,label\n\nimg/gone.jpg,a", "line 3 names .*gone.jpg"),
        (CLEAN.replace("test", "holdout"), "line 3 has the split 'holdout'"),
    ],
)
def test_bad_tables(text, message, read):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_not_guessed(encoding, read):
    with pytest.raises(ValueError, match="Save it as 'CSV UTF-8'"):
        read(CLEAN, encoding)


def test_text_is_never_written_as_a_formula(tmp_path):
    write_table(tmp_path / "out.csv", ["x"], [["=1+1", "@a", "-b", "-1", 'é,"', -0.5]])
    rows = list(csv.reader((tmp_path / "out.csv").read_text("utf-8").splitlines()))
    assert rows[1] == ["'=1+1", "'@a", "'-b", "-1", 'é,"', "-0.5"]


def test_the_conflicting_column(read):
    rows = "".join(f"img/c.jpg,a,train,{word}\n" for word in ("Yes", "FALSE", "1", ""))
    samples = read(f"path,label,split,conflicting\n{rows}")["train"]
    assert [sample.conflicting for sample in samples] == [True, False, True, None]
    with pytest.raises(ValueError, match="Use yes or no"):
        read("path,label,conflicting\nimg/c.jpg,a,maybe\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",,", ",Rock,"), "'Rock' and 'rock' under 'group'"),
        (CLEAN.replace(",,", ",NA,"), "'NA' under 'group'"),
        (CLEAN.replace("group", "Groups"), "Did you mean 'group'"),
        (CLEAN.replace("group", "Style"), r"'style' are not used\. --group-column"),
        (CLEAN.replace("café", "7"), "'007' and '7' under 'label', which count as different"),
    ],
)
def test_likely_slips_get_a_warning(text, message, read):
    with pytest.warns(UserWarning, match=message):
        read(text)


def test_conflicting_as_pandas_writes_it_beside_blanks(read):
    rows = (f"img/c.jpg,cat,{mark}" for mark in ("1.0", "0.0", ""))
    samples = read("\n".join(["path,label,conflicting", *rows]))["all"]
    assert [sample.conflicting for sample in samples] == [True, False, None]


@pytest.mark.parametrize(
    ("spellings", "joined"),
    [(["0", "0.0"], "0"), (["sea lion", "sea\xa0lion", "sea  lion\u200b"], "sea lion")],
)
def test_names_that_can_only_be_one(spellings, joined, read):
    with pytest.warns(UserWarning, match="count as one"):
        splits = read("path,label,group\n" + "".join(f"img/c.jpg,{x},{x}\n" for x in spellings))
    assert {sample[1:3] for sample in splits["all"]} == {(joined, joined)}


def test_a_lone_spelling_stays_and_still_matches_a_runs_class(read):
    splits = read("path,label\nimg/c.jpg,1.0\nimg/c.jpg,1.10\nimg/c.jpg,1.1")
    assert class_names(splits) == ["1.0", "1.1", "1.10"]
    assert labelled_images(splits["all"], ["1.1", "1.10", "1"], None).datasets[1] == [2, 1, 0]


def test_a_table_of_test_rows_alone(read):
    text = "path,label,split\nimg/c.jpg,a,test"
    assert (list(read(text)), read(text, with_test=False)) == (["test"], {})


def test_training_is_told_of_an_image_that_is_also_tested(read):
    with pytest.warns(UserWarning, match=r"both training and test, such as .*c\.jpg"):
        read("path,label,split\nimg/c.jpg,a,test\nimg/c.jpg,a,train", with_test=False)


def test_json_lines(read, tmp_path):
    rows = [{"file_name": "img/c.jpg", "label": 0, "group": "a\u2028b"}, {"label": True}]
    rows[1] |= {"file_name": "img/a b.jpg", "conflicting": False}
    text = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n\n"
    assert read(text, name="metadata.jsonl")["all"] == [
        Sample(tmp_path / "img/c.jpg", "0", "a\u2028b"),
        Sample(tmp_path / "img/a b.jpg", "True", conflicting=False),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\n{"file_name": "img/c.jpg", "label": [1, 2]}', "line 2 has a list"),
        ('{"file_name": "img/c.jpg", "label": NaN}', "line 1 has no label"),
        ('[{"file_name": "img/c.jpg", "label": 1}]', "line 1 is not a JSON object"),
        ('{"file_name": "img/c.jpg",', "line 1 is not a JSON object"),
        pytest.param("[" * 50_000, "line 1 is not a JSON object", id="deep"),
    ],
)
def test_bad_json_lines(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text, name="metadata.jsonl")


@pytest.mark.parametrize(
    ("label", "name", "message"),
    [
        ("x" * 5_000_000, "a.jsonl", "line 1, under 'label', has 5,000,000 characters.* is 1,000"),
        ("x" * 5_000_000, "a.csv", "line 2: field larger .* shorten that cell"),
        ("x" * 1001, "a.csv", "line 2, under 'label', has 1,001 characters"),
        ("caf\udce9", "a.jsonl", "line 1 has .* under 'label', which is not UTF-8"),
    ],
    ids=["5 MB in JSON", "5 MB in CSV", "just too long", "not UTF-8"],
)
def test_a_label_that_is_no_name(label, name, message, read):
    row = {"path": "img/c.jpg", "label": label}
    text = json.dumps(row) if name == "a.jsonl" else f"path,label\nimg/c.jpg,{label}"
    with pytest.raises(ValueError, match=message) as caught:
        read(text, name=name)
    assert len(str(caught.value)) < 400


def test_parquet_as_pandas_and_hugging_face_write_it(tmp_path):
    touch(tmp_path, "1.jpg", "2.jpg")
    columns = {
        "File_Name": ["1.jpg", None, "2.jpg"],
        "label": pa.array(["café", None, "007"]).dictionary_encode(),
        "group": [3.0, None, float("nan")],
        "factor:day": [date(2020, 1, 2), None, None],
    }
    pa.parquet.write_table(pa.table(columns), tmp_path / "metadata.parquet")
    expected = [
        Sample(tmp_path / "1.jpg", "café", "3.0", (("day", "2020-01-02"),)),
        Sample(tmp_path / "2.jpg", "007"),
    ]
    assert read_splits(tmp_path) == read_splits(tmp_path / "metadata.parquet") == {"all": expected}


def test_parquet_that_cannot_be_used(tmp_path, monkeypatch):
    file = tmp_path / "train.parquet"
    pa.parquet.write_table(pa.table({"image": [{"bytes": b"\xff"}], "label": [0]}), file)
    with pytest.raises(ValueError, match=r"under 'image'\. Save the images as files"):
        read_splits(DataSource(file, {"path": "image"}))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"train\.parquet is damaged"):
        read_splits(file)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"occamnets\[parquet\]"):
        read_splits(file)
    touch(tmp_path, "a/1.jpg", "b/1.jpg")
    with pytest.warns(UserWarning, match="Skipped a table that may have labels"):
        assert labels_of(tmp_path) == {"all": ["a", "b"]}


def test_hugging_faces_metadata_in_each_split(tmp_path):
    touch(tmp_path, "train/1.jpg", "train/deep/2.jpg", "validation/1.jpg", "test/b/1.jpg")
    (tmp_path / "train/metadata.csv").write_text("file_name,label\n1.jpg,a\ndeep/2.jpg,b")
    (tmp_path / "validation/metadata.jsonl").write_text('{"file_name": "1.jpg", "label": "b"}')
    assert labels_of(tmp_path) == {"train": ["a", "b"], "val": ["b"], "test": ["b"]}


def test_hugging_faces_metadata_at_the_top(tmp_path):
    touch(tmp_path, "train/1.jpg", "test/1.jpg", "test/extra.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,label\ntrain/1.jpg,a\ntest/1.jpg,b")
    with pytest.warns(UserWarning, match=r"does not list, such as .*extra\.jpg"):
        assert labels_of(tmp_path) == {"train": ["a"], "test": ["b"]}


def suggested(data):
    """The source that the error's last words would give."""
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        read_splits(data)
    words = shlex.split(str(caught.value).replace(" give ", " Try ").rpartition(" Try ")[2])
    table = Path(words.pop(0)) if len(words) % 2 else data
    options = dict(zip(words[::2], words[1::2], strict=True))
    folder = options.pop("--image-folder", None)
    columns = {flag.split("-")[2]: name for flag, name in options.items()}
    return DataSource(table, columns, folder and Path(folder))


@pytest.mark.parametrize("folder", ["train_images", "train", "."])
@pytest.mark.parametrize(("header", "ids"), [("id,label", "0"), ("Image ID,has_cat", "ISIC_0")])
def test_kaggles_layout_is_refused_with_the_options_that_read_it(folder, header, ids, tmp_path):
    folders = {folder, folder.replace("train", "test")}
    touch(tmp_path, *(f"{name}/{ids}{i}.png" for name in folders for i in range(4)))
    (tmp_path / "train.csv").write_text(
        "\n".join([header, *(f"{ids}{i},{i % 2}" for i in range(4))])
    )
    expected = [Sample(tmp_path / folder / f"{ids}{i}.png", str(i % 2)) for i in range(4)]
    for data in (tmp_path, tmp_path / "train.csv"):
        assert read_splits(suggested(data)) == {"all": expected}


def test_waterbirds(tmp_path):
    touch(tmp_path, "001.Albatross/a.jpg", "002.Gull/b.jpg", "003.Crow/c.jpg")
    (tmp_path / "metadata.csv").write_text(
        "img_filename,y,split,place\n001.Albatross/a.jpg,1,0,1\n002.Gull/b.jpg,1,1,0\n"
        "003.Crow/c.jpg,0,2,0\n"
    )
    source = suggested(tmp_path)
    with pytest.warns(UserWarning, match="0, 1 and 2 are read as train, val and test"):
        splits = read_splits(DataSource(source.path, source.columns | {"group": "place"}))
    found = {name: [sample[1:3] for sample in samples] for name, samples in splits.items()}
    assert found == {"train": [("1", "1")], "val": [("1", "0")], "test": [("0", "0")]}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,0\nb.jpg,0\nc.jpg,1",
        "path,label,confidence,exit\ncat/a.jpg,dog,1,1\ncat/b.jpg,cat,1,1\ndog/c.jpg,cat,1,1",
        "file_name,text\ncat/a.jpg,asleep\ncat/b.jpg,awake\ndog/c.jpg,wet",
        "id,class\n0,cat\n1,dog",
        "",
    ],
    ids=["agrees", "predictions", "captions", "class names", "empty"],
)
def test_a_table_that_says_nothing_against_the_folders(text, tmp_path):
    touch(tmp_path, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg")
    (tmp_path / ("metadata.csv" if "text" in text else "other.csv")).write_text(text)
    assert labels_of(tmp_path) == {"all": ["cat", "cat", "dog"]}


def test_a_table_that_may_hold_the_labels(tmp_path):
    touch(tmp_path, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg")
    (tmp_path / "more.csv").write_text("path,coat\ncat/a.jpg,red\ncat/b.jpg,grey\ndog/c.jpg,red")
    with pytest.warns(UserWarning, match="not used.* --label-column coat"):
        assert labels_of(tmp_path) == {"all": ["cat", "cat", "dog"]}


def test_options_and_names_that_cannot_be_followed(read, tmp_path):
    with pytest.raises(ValueError, match=r"no column 'kind' for --label-column\. Its columns are"):
        read(CLEAN, label="kind")
    with pytest.raises(ValueError, match="has the split '0'"):  # CUB's 1 is its training split
        read("path,label,split\nimg/c.jpg,a,0\nimg/c.jpg,a,1")
    with pytest.raises(ValueError, match="no use for --label-column"):
        read_splits(DataSource(tmp_path / "img", {"label": "kind"}))
    read(CLEAN)
    with pytest.raises(FileNotFoundError, match="Check --image-folder"):
        read_splits(DataSource(tmp_path / "list.csv", image_folder=Path("photos")))
    touch(tmp_path, "img/c.png")
    with pytest.raises(ValueError, match="Give its extension"):
        read("path,label\nimg/c,a")


@pytest.mark.parametrize("end", ['12"', "12"])
def test_a_stray_quote_swallows_no_row(read, end):
    with pytest.raises(ValueError, match="line 2: "):
        read(f'path,label,group\nimg/a b.jpg,cat,"big\nimg/c.jpg,dog,{end}\n')
    text = 'path,label,group\nimg/a b.jpg,cat,"big,\n\nand grey"\nimg/c.jpg,dog,\n'
    assert [sample.label for sample in read(text)["all"]] == ["cat", "dog"]
