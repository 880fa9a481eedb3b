"""Near copies, and the images of one source, count once. Different images all count."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import occamnets
from occamnets.tune.measure import CalibrationSet
from tests.helpers import images
from tests.serve.patterns import SIDE, batched, colours, patterns, scenes

pytestmark = pytest.mark.filterwarnings("ignore:.*slower than the plain one")


def sizes(images, labels=None, names=None):
    """Of the sources, ascending."""
    batches = images.split(64) if labels is None else batched(images, labels)
    calibration = CalibrationSet(batches, sources=names)
    list(calibration.reading(batches))
    return sorted(calibration.sources.bincount().tolist())


def frames(counts):
    """Views of each scene, with their own crops, flips, brightness and noise."""
    views = []
    for scene, count in zip(scenes(len(counts), side=64), counts, strict=True):
        for top, left, cut, flip in torch.randint(5, (count, 4)).tolist():
            view = scene[None, :, top : top + 60 - cut, left : left + 60 - cut]
            views.append(F.interpolate(view.flip(3) if flip % 2 else view, SIDE, mode="bilinear"))
    views = torch.cat(views) * (0.8 + 0.4 * torch.rand(sum(counts), 1, 1, 1))
    return views + 0.02 * torch.randn_like(views)


@pytest.mark.parametrize("counts", [[10] * 20, [70] * 3, [1] * 60 + [3] * 10 + [25, 150], [100]])
def test_the_frames_of_a_scene_are_one_source(counts):
    assert sizes(frames(counts)) == counts


def test_nearly_all_pairs_are_found():
    assert 100 <= len(sizes(frames([2] * 100))) <= 103


def strokes(count):
    """Like handwritten ones: each has a neighbour that is as close as a copy would be."""
    slant, bend, width = torch.randn(3, count, 1, 1, 1)
    x, y = torch.linspace(-1, 1, SIDE), torch.linspace(-1, 1, SIDE)[:, None]
    wobble = 0.12 * F.interpolate(torch.randn(count, 1, 8, 1), (SIDE, 1), mode="bicubic")
    distance = x - 0.3 * slant * y - 0.2 * bend * y**2 - wobble
    return (-((distance / (0.12 + 0.02 * width)) ** 2)).exp()


@pytest.mark.parametrize("make", [scenes, strokes, colours, lambda count: patterns(count)[0]])
def test_different_images_keep_their_count(make):
    assert len(sizes(make(300))) >= 285


def test_a_backdrop_is_told_from_a_scene_by_labels_or_by_names():
    objects = scenes(1) + F.pad(torch.rand(100, 3, 4, 4), (14,) * 4)
    assert sizes(objects) == [100]
    assert len(sizes(objects, labels=torch.arange(100) % 2)) >= 95
    assert len(sizes(objects, names=range(100))) == 100


def test_names_and_copies_join_each_others_sources():
    a, b, c, d, e = scenes(5)
    given = torch.stack([a, b, b.flip(2), c, c, d, e])
    assert sizes(given, names=["x", "x", "y", "y", "z", "z", None]) == [1, 5]


def test_the_order_of_sources_does_not_depend_on_their_sizes():
    names = torch.cat([torch.arange(100), torch.arange(100, 150).repeat(10)])
    calibration = CalibrationSet([], sources=names)
    list(calibration.reading([colours(600)]))
    assert 7 <= (calibration.sources.bincount()[:45] == 10).sum() <= 23


def test_a_sampler_that_repeats_images_gives_each_once():
    dataset = TensorDataset(torch.arange(20))
    loader = DataLoader(dataset, 8, sampler=RandomSampler(dataset, True, 400))
    assert sorted(torch.cat([x for (x,) in CalibrationSet(loader).batches]).tolist()) == list(
        range(20)
    )


def test_calibrate_says_what_it_counted(model):
    with pytest.warns(UserWarning, match="30 different images are too few.* 300 given count as 30"):
        point = occamnets.calibrate(model, frames([10] * 30).split(64))
    assert (point.images, point.copies, point.effective_images) == (30, 270, 30)
    assert (model.thresholds > 1).all()
    data = batched(images(60), torch.arange(60) % 2)
    point = occamnets.calibrate(model, data, max_accuracy_drop=0.3, sources=[0] * 4 + [None] * 56)
    for text in ("on 57 images", "independent", "count as 50", "not cover 3 class(es)"):
        assert text in str(point)


@pytest.mark.parametrize("search", [occamnets.calibrate, occamnets.speed_up])
@pytest.mark.parametrize(
    ("sources", "shuffle", "message"),
    [([0] * 7, False, "sources has 7 entries"), ([0] * 8, True, "Sources go by the order")],
)
def test_bad_input(model, search, sources, shuffle, message):
    loader = DataLoader(TensorDataset(images(8)), 4, shuffle=shuffle)
    with pytest.raises(ValueError, match=message):
        search(model, loader, sources=sources)
