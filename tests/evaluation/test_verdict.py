"""On made-up answers, where the right verdict is known."""

import random
from collections import Counter, defaultdict

import pytest

from occamnets.evaluation.shortcuts import Cue, Share, Verdict, judge

BIRDS = {"gull": {"sea": 95, "land": 5}, "crow": {"land": 90, "sea": 10}}


def cases(**counts):
    """Labels, values and answers, from counts by `label_value_answer`."""
    rows = [key.split("_") for key, count in counts.items() for _ in range(count)]
    return map(list, zip(*rows, strict=True))


def birds(**against):
    labels, values, answers = cases(gull_sea_gull=48, gull_sea_crow=2, crow_land_crow=50, **against)
    return Verdict([Cue("place", values, BIRDS)], labels, answers)


def test_the_verdict_names_the_ties_and_what_is_mistaken_for_what():
    verdict = birds(gull_land_crow=15, gull_land_gull=5, crow_sea_gull=8, crow_sea_crow=2)
    assert verdict.headline == "A shortcut is likely"
    ties, scores, _ = verdict.paragraphs()
    assert ties == (
        "In training, 90% of “crow” images have place “land”; "
        "95% of “gull” images have place “sea”."
    )
    assert "98% (98 of 100)" in scores
    assert "23% (7 of 30)" in scores
    _, gull = verdict.results[0].ties
    assert (gull.own_without, gull.drawn_in) == (Share(5, 20), Share(8, 10))
    assert (gull.mistaken_for, gull.share_elsewhere) == ((("crow", 15),), 0.1)


@pytest.mark.parametrize(
    ("against", "level", "text"),
    [
        ({"gull_land_gull": 29, "gull_land_crow": 1}, "none", "not proof"),
        ({"gull_land_gull": 1, "gull_land_crow": 2}, "possible", "too few to be sure"),
        ({"gull_land_gull": 2}, "possible", "too few to be sure"),
        ({}, "possible", "None of the scored images goes against"),
    ],
)
def test_a_tie_alone_convicts_nobody_and_a_few_images_acquit_nobody(against, level, text):
    verdict = birds(**against)
    assert verdict.level == level
    assert text in " ".join(verdict.paragraphs())


def test_a_hard_group_that_is_tied_to_no_class_is_no_shortcut():
    labels, values, answers = cases(
        gull_day_gull=90, crow_day_crow=90, gull_night_crow=20, crow_night_gull=20
    )
    counts = {label: Counter(day=80, night=20) for label in BIRDS}
    assert judge(Cue("time", values, counts), labels, answers).level == "none"


def test_a_tie_of_one_class_is_enough():
    labels, values, answers = cases(
        blond_f_blond=90, blond_m_dark=12, blond_m_blond=8, dark_f_dark=99, dark_m_dark=99
    )
    counts = {"blond": {"f": 94, "m": 6}, "dark": {"f": 520, "m": 480}}
    result = judge(Cue("sex", values, counts), labels, answers)
    assert (result.level, [tie.label for tie in result.suspects]) == ("likely", ["blond"])


def found(classes, images, shallow, follows, seed=0, marked=()):
    """A shallow classifier is right by the chance `shallow`. Where it is wrong, the model errs a
    third of the time, and takes its answer by the chance `follows`, or always if that is `marked`.
    """
    rng, names = random.Random(seed), [f"c{i}" for i in range(classes)]
    labels = rng.choices(names, k=5 * images)
    values = [y if rng.random() < shallow else rng.choice(sorted({*names} - {y})) for y in labels]
    counts = defaultdict(Counter)
    for label, value in zip(labels[images:], values[images:], strict=True):
        counts[label][value] += 1

    def answer(label, value):
        if label == value or value in marked or rng.random() < follows:
            return value
        return rng.choice(names) if rng.random() < 1 / 3 else label

    labels, values = labels[:images], values[:images]
    return judge(
        Cue(None, values, counts, names if shallow > 0.8 else ()),
        labels,
        list(map(answer, labels, values)),
    )


def test_found_groups_convict_only_a_strong_cue_that_mistakes_follow():
    def levels(*arguments):
        return Counter(found(*arguments, seed=seed).level for seed in range(20))

    assert levels(4, 200, 0.93, 0.7)["likely"] >= 19
    assert levels(20, 500, 0.88, 0)["none"] >= 19  # hard images, but the model ignores the cue
    assert levels(20, 500, 0.4, 0.7)["none"] == 20  # a weak model, no better than its first layers


@pytest.mark.parametrize(("times", "level"), [(1, "possible"), (20, "none")])
def test_mistakes_that_seldom_follow_a_found_cue_acquit_only_if_there_are_many(times, level):
    against = {"a_b_a": 7 * times, "a_b_b": 1 * times, "a_b_c": 5 * times}
    labels, styles, answers = cases(a_a_a=40, b_b_b=40, c_c_c=40, **against)
    counts = {name: {name: 300} for name in "abc"}
    assert judge(Cue(None, styles, counts, tied="abc"), labels, answers).level == level


def test_the_verdict_counts_every_tied_class_though_it_names_only_the_suspects():
    labels, styles, answers = cases(a_a_a=40, b_b_b=40, c_c_c=40, a_b_b=30, c_a_c=30, c_b_c=60)
    cue = Cue(None, styles, {name: {name: 300} for name in "abc"}, tied="abc")
    text = Verdict([cue], labels, answers).paragraphs()[0]
    assert "3 of the 3 classes in training by their style. For example, 100% of “a”" in text
    assert "“c”" not in text


def test_one_marked_class_is_found_among_many_with_a_legitimate_style():
    result = found(30, 6000, 0.9, 0, marked=["c7"])
    assert (result.level, [tie.label for tie in result.suspects]) == ("likely", ["c7"])
    assert result.reliance.misled.value > 0.4 > 0.08 > result.overall.misled.value


def test_a_few_classes_with_a_style_of_their_own_must_show_more():
    labels, styles, answers = cases(horn_horn_horn=20, horn_a_a=4, a_horn_a=11)
    counts = {name: {name: 50} for name in ("horn", "a", "b", "c")}
    assert judge(Cue(None, styles, counts, ["horn"]), labels, answers).level == "none"
    assert judge(Cue(None, styles, counts, counts), labels, answers).level == "possible"


def test_a_found_group_is_called_after_the_datas_own_if_they_match():
    labels, places, answers = cases(gull_sea_gull=45, crow_land_crow=45, crow_sea_gull=10)
    counts = {"gull": {"gull": 95, "crow": 5}, "crow": {"crow": 9, "gull": 1}}
    styles = Cue(None, answers, counts, tied=counts)
    verdict = Verdict([styles], labels, answers, columns={"place": places})
    named = "95% of “gull” images have a style that goes with place “sea”"
    assert named in verdict.paragraphs()[0]
    assert "can be legitimate" in verdict.paragraphs()[2]
    assert (
        "style: 90% of “crow” images have a distinctive style; "
        "95% of “gull” images have a distinctive style."
    ) in Verdict([styles], labels, answers).paragraphs()[0]
