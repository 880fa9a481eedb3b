import csv

import pytest

from occamnets.data.samples import Sample
from occamnets.data.table import read_table, write_table

CLEAN = "path,label,group,split\nimg/a b.jpg,café,rock,train\nimg/c.jpg,007,,test\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a b.jpg", "c.jpg"):
        (tmp_path / "img" / name).touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "list.csv")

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
        ('path,label\nimg/c.jpg,"a\nimg/c.jpg,b', "line 3: unexpected end"),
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
    ],
)
def test_likely_slips_get_a_warning(text, message, read):
    with pytest.warns(UserWarning, match=message):
        read(text)


def test_conflicting_as_pandas_writes_it_beside_blanks(read):
    rows = (f"img/c.jpg,cat,{mark}" for mark in ("1.0", "0.0", ""))
    samples = read("\n".join(["path,label,conflicting", *rows]))["all"]
    assert [sample.conflicting for sample in samples] == [True, False, None]
