from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from occamnets.data.dataset import read_splits
from occamnets.data.samples import (
    Sample,
    bias_conflicting,
    count_cues,
    group_within_classes,
    groups_of,
    in_majority,
)
from tests.helpers import write_photo


def samples(labels, groups):
    return [
        Sample(Path("x.png"), y, None if g == "?" else g)
        for y, g in zip(labels, groups, strict=True)
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=1, max_size=40))
def test_a_majority_is_the_fewest_largest_groups_that_hold_half_of_a_class(pairs):
    groups = group_within_classes(*zip(*pairs, strict=True))
    assert len(set(zip(pairs, groups.numbers.tolist(), strict=True))) == len(set(pairs))
    assert groups.counts.min() > 0
    for label in {label for label, _ in pairs}:
        rows = [i for i, pair in enumerate(pairs) if pair[0] == label]
        sizes, minority = groups.counts[groups.numbers[rows]], groups.minority[rows]
        held = int((~minority).sum())
        assert held - sizes[~minority].min() < len(rows) / 2 <= held
        assert (sizes[minority] <= sizes[~minority].min()).all()


def test_groups_are_all_there_or_not_at_all():
    assert groups_of(samples("ab", "??")) is None
    assert groups_of(samples("aaab", "xxyy")).counts.tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match=r"1 training image\(s\) lack .* --jtt"):
        groups_of(samples("ab", "x?"))
    with pytest.warns(UserWarning, match="single group"):
        groups_of(samples("aab", "xxy"))


def test_a_conflicting_column_with_gaps_is_not_dropped_in_silence():
    marked, blank = samples("aa", "??")
    with pytest.warns(UserWarning, match="'conflicting' gives the groups only if"):
        assert groups_of([marked._replace(conflicting=True), blank]) is None


def test_the_training_split_says_what_is_usual():
    training = samples("aaabb", "xxyxy")
    usual = in_majority(samples("aaaabbc", "yyx?xzx"), count_cues(training))
    assert usual == {"group": [False, False, True, None, True, False, None]}


def test_factor_columns(tmp_path):
    write_photo(tmp_path / "a.png", (0, 0, 0))
    table = tmp_path / "list.csv"
    table.write_text("path,label,Factor: Place,factor:light\na.png,cat,indoors,\n")
    assert read_splits(table)["all"][0].cues == {"place": "indoors"}
    table.write_text("path,label,factor:place,factor:place\na.png,cat,in,out\n")
    with pytest.raises(ValueError, match="two 'factor:place' columns"):
        read_splits(table)


def test_what_the_data_calls_conflicting_comes_before_an_unusual_group():
    listed = samples("aaaab", "xxy?y")
    assert bias_conflicting(listed, count_cues(listed)) == [False, False, True, None, False]
    listed[0] = listed[0]._replace(conflicting=True)
    assert bias_conflicting(listed, count_cues(listed))[0] is True
