"""Giving an image the style of another class."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import occamnets
from occamnets import debias
from occamnets.debias.linear_probe import Targets
from occamnets.debias.style_augmentation import Styles, restyle_images
from tests.debias.layered import CUES, TRAINING, Layered, accuracy, photos, wrapped
from tests.helpers import images, stock

AGAINST, FEW = TRAINING[1] != CUES, photos(60, 1.0)[0]


def test_a_map_takes_the_other_classs_mark_and_colours_and_keeps_its_content():
    labels, draw = torch.arange(40) % 2, torch.Generator().manual_seed(0)
    content = torch.randn(40, 2, 16, 16, generator=draw)
    maps = content.clone()
    maps[::2, 0, 0, 0] += 20
    maps[1::2, 1] = 5 + 2 * (content[1::2, 1] + content[1::2, 0])
    styles = Styles(maps, labels, 3)
    assert styles.marks.abs().amax(dim=1).nonzero().tolist() == [[0, 0, 0]]
    swapped = styles.swap_(labels, draw, maps.clone())
    assert (swapped[:, 0, 0, 0] > 10).equal(labels == 1)
    assert_close(swapped[:, 1].mean(dim=(1, 2)), 5.0 * (labels == 0), atol=0.7, rtol=0)
    (first, second), was = swapped[0].flatten(1), content[0, 1].flatten()
    together = torch.stack([first, second, was]).corrcoef()
    assert together[0, 1] > 0.5
    assert together[1, 2] > 0.8


@pytest.mark.parametrize("build", [Layered, wrapped])
def test_restyling_serves_where_no_image_goes_against_the_cue(build):
    loader = DataLoader(TensorDataset(*photos(300, 1.0)[0]), 64, shuffle=True)
    without, result = (debias.refit(build(), loader, restyle=each) for each in (False, True))
    assert (without.restyled, result.restyled) == (False, True)
    assert accuracy(result.model) > accuracy(without.model) + 0.2
    assert "Style augmentation was used" in str(result)


def test_only_groups_that_are_of_the_style_lead_to_restyling():
    model = Layered()
    features, other = debias.FrozenFeatures.of(model, [TRAINING]), torch.arange(600) % 7 == 0
    assert [debias.refit(model, features, groups=g).restyled for g in (CUES, other)] == [
        True,
        False,
    ]


def test_copies_stay_in_their_originals_fold_and_are_computed_once():
    model, batches = Layered(), [TRAINING]
    features = debias.FrozenFeatures.of(model, batches)
    copies = restyle_images(model, features, AGAINST, seed=0)
    assert (copies.originals.bincount() > 1).equal(AGAINST)
    ordinary = Targets.of(torch.arange(600), features.labels, 3, seed=0)
    targets = copies.targets(ordinary, 1.0 + AGAINST)
    assert targets.folds.equal(ordinary.folds[copies.originals])
    assert_close(copies.originals.bincount(targets.weights), 1.0 + AGAINST)
    batches.clear()
    assert restyle_images(model, features, AGAINST, seed=0).features.rows.equal(
        copies.features.rows
    )


def test_a_transformers_tokens_are_restyled_alike_with_and_without_exits():
    plain, labels = stock("test_vit", img_size=32).eval(), torch.arange(6) % 2
    batch = images(6, 32)
    rows = []
    for model in (plain, occamnets.wrap(plain, example_input=batch, keep_head=True)):
        features = debias.FrozenFeatures.of(model, [(batch, labels)])
        rows.append(restyle_images(model, features, labels < 0, seed=0).features.rows)
    assert_close(*rows, atol=1e-3, rtol=1e-3)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*FEW, strict=True)


@pytest.mark.parametrize(
    "batches",
    [
        DataLoader(Stream(), 32),
        [(FEW[0], F.one_hot(FEW[1]).float())],
        DataLoader(TensorDataset(*FEW), 32, sampler=[*range(60)] * 3),
    ],
    ids=["stream", "one-hot", "drawn again"],
)
def test_each_image_of_any_usual_loader_is_read_once_and_restyled(batches):
    result = debias.refit(Layered(), batches)
    assert result.restyled
    assert result.found.labels.equal(FEW[1])


def test_a_stray_class_changes_no_finding():
    labels = FEW[1].where(torch.arange(60) > 0, 3)
    result = debias.refit(Layered(num_classes=4), [(FEW[0], labels)])
    assert result.found.tied.tolist() == [True, True, True, False]
    assert (result.found.shallow_accuracy, result.restyled) == (1, True)


def test_images_that_cannot_be_restyled_are_refitted_with_a_warning():
    model, shifting = Layered(), [FEW]
    features = debias.FrozenFeatures.of(model, shifting)
    shifting[0] = [each.roll(1, 0) for each in FEW]
    for reason, batches in [
        ("same order", iter([FEW])),
        ("same order", features),
        ("no longer hold their batches", copy.deepcopy(features)),
        ("differ in size", [FEW, (FEW[0][..., :16], FEW[1])]),
    ]:
        with pytest.warns(UserWarning, match=reason):
            result = debias.refit(model, batches)
        assert (result.adjusted, result.restyled) == (True, False)


def test_a_refit_in_inference_mode_leaves_ordinary_heads():
    model = wrapped()
    with torch.inference_mode():
        debias.refit(model, [FEW])
    assert not any(each.is_inference() for each in model.state_dict().values())
