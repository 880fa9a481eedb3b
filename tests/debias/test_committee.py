import pytest
import torch
import torch.nn.functional as F
from committee.loop import MemberLoop
from torch.testing import assert_close
from torch.utils.data import DataLoader

from occamnets import debias
from occamnets.debias import LWBC, Consensus
from tests.helpers import images, stock, tiny_occamnet

QUICK = {"members": 4, "draws": 6, "batch_size": 16, "warmup_epochs": 1, "epochs": 4}


def with_shortcut(count, agreement, seed=0):
    """The class is written faintly, and a cue that mostly agrees with it is written boldly."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    conflicting = torch.rand(count, generator=generator) > agreement
    cue = (labels + conflicting * torch.randint(1, 3, (count,), generator=generator)) % 3
    signal = torch.cat([F.one_hot(labels), 4 * F.one_hot(cue), torch.zeros(count, 10)], dim=1)
    return signal + 0.3 * torch.randn(count, 16, generator=generator), labels, conflicting


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 2.5, "distillation": 0.9}, {"members": 2, "draws": 1, "batch_size": 4}],
    ids=["default", "softened", "most warm-up batches miss every subset"],
)
@pytest.mark.filterwarnings("ignore:No member drew")
def test_training_equals_a_loop_over_members(settings):
    batched = LWBC(*with_shortcut(50, 0.8)[:2], **QUICK | settings)
    loop, start = MemberLoop(batched).fit(), batched.classifier.first.clone()
    batched.fit()
    assert not batched.classifier.first.allclose(start, atol=1e-3)
    assert_close(batched.classifier.first[0], loop.main[0].weight, atol=1e-4, rtol=0)
    members = torch.stack([member[2].weight for member in loop.members])
    assert_close(batched._committee.second, members, atol=1e-4, rtol=0)


def test_it_finds_the_conflicting_samples_and_gains_on_them():
    features, labels, conflicting = with_shortcut(1500, 0.97)
    unseen, truth, _ = with_shortcut(600, 0.0, seed=1)

    def accuracy(lwbc):
        return (lwbc.classifier(unseen).argmax(dim=1) == truth).float().mean()

    lwbc = LWBC(features, labels, members=10, epochs=10, lr=3e-3).fit()
    unweighted = LWBC(features, labels, members=10, epochs=10, lr=3e-3, alpha=1e3).fit()
    assert lwbc.consensus.enrichment(conflicting) > 10
    assert (lwbc.consensus.groups == conflicting).float().mean() > 0.99
    assert accuracy(lwbc) > accuracy(unweighted) + 0.2


def test_a_consensus_worked_by_hand():
    consensus = Consensus(torch.tensor([4, 4, 2, 1, 0]), members=4, alpha=0.25)
    raw = torch.tensor([0.8, 0.8, 4 / 3, 2, 4])
    conflicting = [False, False, False, True, True]
    assert_close(consensus.weights, 5 * raw / raw.sum())
    assert consensus.enrichment(conflicting) == pytest.approx((6 / raw.sum()) / (2 / 5))
    assert consensus.groups.tolist() == [0, 0, 0, 1, 1]
    assert consensus.histogram().tolist() == [1, 1, 1, 0, 2]
    assert consensus.histogram(conflicting).tolist() == [1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="each of the 5 samples"):
        consensus.enrichment([3, 4])


def test_the_best_scored_epoch_is_kept_and_the_seed_alone_decides():
    data, seen = with_shortcut(50, 0.8)[:2], []

    def score(classifier):
        seen.append(classifier.first.clone())
        return [1, 3, 2][len(seen) - 1]

    state = torch.get_rng_state()
    assert LWBC(*data, **QUICK).fit(score).classifier.first.equal(seen[1])
    assert torch.get_rng_state().equal(state)
    assert LWBC(*data, **QUICK).fit().classifier.first.equal(seen[2])
    assert not LWBC(*data, seed=1, **QUICK).fit().classifier.first.equal(seen[2])


def test_more_draws_than_samples_leave_nothing_to_distil_on():
    lwbc = LWBC(*with_shortcut(9, 0.8)[:2], **QUICK | {"draws": 600}).fit()
    assert lwbc._subsets.all()
    assert lwbc._committee.first.isfinite().all()
    assert lwbc.classifier.first.isfinite().all()


def test_a_class_that_no_member_drew_is_named():
    features, labels, _ = with_shortcut(2000, 1.0)
    labels[0] = 3
    with pytest.warns(UserWarning, match=r"classes numbered \[3\]"):
        lwbc = LWBC(features, labels, **QUICK | {"epochs": 2})
    assert lwbc.fit().consensus.groups[0] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.ones(6)}, "a row for each sample"),
        ({"features": torch.full((6, 2), torch.nan)}, "NaN"),
        ({"labels": torch.arange(5)}, "6 class numbers"),
        ({"labels": list("abcdef")}, "not names"),
        ({"num_classes": 5}, "below num_classes"),
        ({"recipe": "waterbirds"}, "Choose from"),
        ({"epochs": 3}, "Train for more"),
        ({"members": 0}, "above 0"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        LWBC(**{"features": torch.ones(6, 2), "labels": torch.arange(6)} | change)


def test_misuse_names_the_remedy():
    with pytest.raises(TypeError, match=r"no setting 'epoch'.*epochs"):
        LWBC(torch.ones(6, 2), torch.arange(6), epoch=5)
    with pytest.raises(RuntimeError, match="Call fit"):
        _ = LWBC(torch.ones(6, 2), torch.arange(6)).consensus
    with pytest.raises(ValueError, match="at least one sample"):
        debias.Consensus(torch.ones(2), 1, 0.02).enrichment([False, False])
    with pytest.raises(TypeError, match="not wrapped"):
        debias.without_classifier(tiny_occamnet())


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("test_resnet", 96),
        ("torchvision/mobilenet_v3_small", 1024),
        ("torchvision/squeezenet1_1", 512),
    ],
)
def test_features_come_from_a_frozen_copy_in_order(name, width):
    model, batch = stock(name), images(5, 64)
    backbone = debias.without_classifier(model).train()
    features = debias.extract_features(backbone, DataLoader(batch, 2))
    assert (features.shape, features.requires_grad) == ((5, width), False)
    assert_close(features, backbone.eval()(batch), atol=1e-4, rtol=1e-4)
    assert model(batch).shape == (5, 5)
    with pytest.raises(ValueError, match="shuffle"):
        debias.extract_features(backbone, DataLoader(batch, 2, shuffle=True))
