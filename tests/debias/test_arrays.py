"""Groups and a refit from features that the user has, with no model."""

import pytest
import torch
import torch.nn.functional as F

from occamnets import debias


def birds(count, following, seed=0):
    """Features in which the place is plainer than the bird, the labels and the places."""
    draw, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    places = labels.where(torch.rand(count, generator=draw) < following, 1 - labels)
    rows = torch.randn(count, 20, generator=draw)
    rows[:, 0] += 2 * labels
    rows[:, 1] += 8 * places
    return rows, labels, places


ROWS, LABELS, PLACES = birds(1000, 0.95)
SHIFTED = birds(1000, 0.5, seed=1)


def accuracy(result):
    return (result.model(SHIFTED[0]).argmax(dim=1) == SHIFTED[1]).float().mean()


@pytest.mark.parametrize(
    "shallow",
    [ROWS[:, 1:2].double().numpy(), PLACES.tolist(), PLACES.numpy(), F.one_hot(PLACES) * 0.8 + 0.1],
    ids=["features", "a list of classes", "an array of classes", "probabilities"],
)
def test_found_groups_remove_the_shortcut(shallow):
    found = debias.find_groups_from_arrays(ROWS.numpy(), LABELS.numpy(), shallow)
    assert found.likely
    assert found.groups.equal(PLACES)
    assert accuracy(debias.refit_from_arrays(ROWS, LABELS, found, strength=0)) < 0.72
    assert accuracy(debias.refit_from_arrays(ROWS, LABELS, found)) > 0.79


def test_other_images_are_assigned_their_groups():
    found = debias.find_groups_from_arrays(ROWS, LABELS, ROWS[:, 1:2])
    assert found.assign(SHIFTED[0][:, 1:2].numpy()).equal(SHIFTED[2])


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("count", [600, 2000])
def test_mislabelled_images_are_not_learnt_as_a_minority(classes, count):
    truth = torch.arange(count) % classes
    labels = truth.where(torch.rand(count) > 0.05, (truth + 1) % classes)
    rows = F.one_hot(truth, 10) + 0.15 * torch.randn(count, 10)
    found = debias.find_groups_from_arrays(rows, labels, rows)
    result = debias.refit_from_arrays(rows, labels, found)
    assert (found.likely, result.adjusted) == (True, False)
    assert (result.model(rows).argmax(dim=1) == truth).float().mean() > 0.99


def objects_on_scenes(classes, following, lead, seed=0):
    """Deep and shallow features, labels, and which images are on another class's scene.

    The shallow features show only the scene, by `lead`, and so mistake some scenes for others.
    """
    draw, labels = torch.Generator().manual_seed(seed), torch.arange(1800) % classes
    others = (labels + torch.randint(1, classes, labels.shape, generator=draw)) % classes
    scenes = labels.where(torch.rand(1800, generator=draw) < following, others)
    shallow = lead * F.one_hot(scenes) + torch.randn(1800, classes, generator=draw)
    objects = 1.3 * F.one_hot(labels) + torch.randn(1800, classes, generator=draw)
    clearer = shallow + 2 * F.one_hot(scenes) + torch.randn(1800, classes, generator=draw)
    return torch.cat([objects, clearer], dim=1), shallow, labels, scenes != labels


@pytest.mark.parametrize(("classes", "following", "lead"), [(6, 0.95, 2.4), (4, 0.9, 2.3)])
def test_a_cue_that_the_shallow_layer_often_mistakes_is_found_and_removed(classes, following, lead):
    deep, shallow, labels, conflicting = objects_on_scenes(classes, following, lead)
    found = debias.find_groups_from_arrays(deep, labels, shallow)
    result = debias.refit_from_arrays(deep, labels, found)
    assert (found.likely, result.adjusted) == (True, True)
    assert (found.groups != labels).sum() > 2 * conflicting.sum()
    assert result.against_images == found.against.sum()
    assert 0.7 < result.against_images / conflicting.sum() < 1.5
    assert conflicting[found.against].float().mean() > 0.6
    assert found.against[conflicting].float().mean() > 0.6
    shifted, _, truth, _ = objects_on_scenes(classes, 1 / classes, lead, seed=1)
    ordinary = debias.refit_from_arrays(deep, labels, found, strength=0)
    before, after = ((each.answer(shifted).classes != truth).sum() for each in (ordinary, result))
    assert after < 0.9 * before


def test_a_fair_cue_that_is_mistaken_as_often_is_no_shortcut():
    deep, shallow, labels, _ = objects_on_scenes(6, 1.0, 2.1)
    found = debias.find_groups_from_arrays(deep, labels, shallow)
    assert not found.likely
    assert found.against.sum() < 0.1 * (found.groups != labels).sum()


def test_one_class_that_colour_tells_fairly_well_is_no_shortcut_and_a_mark_is():
    labels = torch.arange(1500) % 5
    deep = 2.5 * F.one_hot(labels) + torch.randn(1500, 5)
    for lead, tied in [(2.6, []), (6, [0])]:
        shallow = F.one_hot(labels) * torch.tensor([lead, 1, 1, 1, 1]) + torch.randn(1500, 5)
        found = debias.find_groups_from_arrays(deep, labels, shallow)
        assert found.tied.nonzero().flatten().tolist() == tied


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        (r"shape \(images, width\)", (ROWS[:, 0], LABELS, PLACES)),
        ("must hold numbers", ([["a"]] * 1000, LABELS, PLACES)),
        ("shallow has 10 rows", (ROWS, LABELS, ROWS[:10])),
        ("shallow must hold a class number", (ROWS, LABELS, ROWS[:, 0])),
        ("needs a label", (ROWS, LABELS - 100 * (LABELS == 0), PLACES)),
        ("NaN", (ROWS.where(ROWS < 3, torch.nan), LABELS, PLACES)),
        ("out of range", (ROWS, LABELS - 1, PLACES)),
    ],
)
def test_bad_arrays_are_refused(message, arguments):
    with pytest.raises(ValueError, match=message):
        debias.find_groups_from_arrays(*arguments)


def test_a_balanced_set_does_not_leave_the_rare_class_to_the_prior():
    def lopsided(rows, labels, places):
        kept = (labels == 0) | (torch.arange(len(labels)) % 8 == 1)
        return rows[kept], labels[kept], places[kept]

    balanced = lopsided(*birds(1000, 0.5, seed=3))[:2]
    result = debias.refit_from_arrays(*lopsided(*birds(4000, 0.95, seed=2)), balanced=balanced)
    rows, labels, places = SHIFTED
    right = (result.model(rows).argmax(dim=1) == labels).float()
    assert right[(labels == 1) & (places == 0)].mean() > 0.75


def test_results_take_arrays_of_the_form_that_they_were_given():
    found = debias.find_groups_from_arrays(ROWS, LABELS, PLACES)
    assert found.assign([1, 1, 1]).tolist() == [1, 1, 1]
    with torch.inference_mode():
        result = debias.refit_from_arrays(ROWS, LABELS, found)
    assert result.answer(ROWS.numpy()).classes.equal(result.model(ROWS).argmax(dim=1))
    for message, call in [
        ("must be 2 wide", lambda: found.assign(ROWS)),
        (
            "must be 20 wide",
            lambda: debias.refit_from_arrays(ROWS, LABELS, found, balanced=(ROWS[:, :3], LABELS)),
        ),
        ("a pair", lambda: debias.refit_from_arrays(ROWS, LABELS, found, balanced=ROWS)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_a_small_group_that_has_nothing_to_do_with_the_class_changes_nothing(share):
    rows, labels, _ = SHIFTED
    draws = [torch.rand(1000) < share for _ in range(5)]
    assert sum(debias.refit_from_arrays(rows, labels, each).adjusted for each in draws) <= 1
