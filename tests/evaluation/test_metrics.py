import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from occamnets.evaluation import evaluate
from occamnets.evaluation.answers import ExitAnswers, exit_answers
from occamnets.evaluation.metrics import summarize
from occamnets.evaluation.result import FactorScore, GroupScore
from tests.helpers import images, labels, spread_over_exits, tiny_resnet

# Routed, images 0 and 3 are right, at confidences 0.9 and 0.5; 1, 2 and 4 wrong, at 0.9, 0.7, 0.5.
ANSWERS = ExitAnswers(
    labels=torch.tensor([0, 0, 0, 1, 1]),
    answers=torch.tensor([[0, 0, 1], [1, 1, 0], [1, 0, 2], [0, 1, 1], [0, 0, 1]]),
    confidence=torch.tensor([[1, 0.9, 1], [1, 0.9, 1], [1, 0.5, 0.7], [1, 0.5, 1], [1, 0.5, 1]]),
    in_top_five=torch.ones(5, 3, dtype=torch.bool),
    gate=torch.tensor([[0.0, 0.9, 0], [0, 0.9, 0], [0, 0.1, 0], [0, 0.9, 0], [0, 0.9, 0]]),
    exit=torch.tensor([1, 1, 2, 1, 1]),
)


def test_each_kind_of_accuracy_has_its_own_value():
    scores = summarize(ANSWERS, "abc", groups=["x", "y", "y", "x", "x"])
    assert scores.accuracy == 2 / 5
    assert scores.class_accuracy == {"a": 1 / 3, "b": 1 / 2}  # c is only ever an answer
    assert scores.class_balanced_accuracy == pytest.approx(5 / 12)
    assert scores.group_accuracy == {"x": 2 / 3, "y": 0}
    assert scores.class_groups == (
        GroupScore("a", "x", 1, 1),
        GroupScore("a", "y", 2, 0),
        GroupScore("b", "x", 2, 0.5),
    )
    assert (scores.group_balanced_accuracy, scores.worst_group_accuracy) == (0.5, 0)


def test_unknown_groups_count_in_no_group_and_group_0_does():
    scores = summarize(ANSWERS, groups=[0, None, None, 0, None])
    assert (scores.group_accuracy, scores.worst_group_accuracy) == ({"0": 1}, 1)
    assert summarize(ANSWERS).worst_group_accuracy is None


def test_conflicting_accuracy_is_a_mean_over_the_conflicting_classes_and_groups():
    conflicting = [True, True, True, False, None]
    assert (
        summarize(ANSWERS, groups=[*"xyyxx"], conflicting=conflicting).conflicting_accuracy == 0.5
    )
    assert summarize(ANSWERS, conflicting=conflicting).conflicting_accuracy == 1 / 3
    assert summarize(ANSWERS, conflicting=[False] * 5).conflicting_accuracy is None


def test_majority_and_minority():
    majority = {"place": [True, True, False, True, None], "light": torch.ones(5).bool()}
    assert summarize(ANSWERS, majority=majority).factors == {
        "place": FactorScore(2 / 3, 0, 3, 1),
        "light": FactorScore(2 / 5, None, 5, 0),
    }


def test_each_exit():
    scores = summarize(ANSWERS)
    assert scores.exit_rates == (0, 0.8, 0.2)
    assert scores.exited_accuracy == (None, 0.5, 0)
    assert scores.exit_accuracy == (0.2, 0.6, 0.6)


def test_calibration_errors_worked_out_by_hand():
    scores = summarize(ANSWERS)
    assert scores.calibration_error == pytest.approx((2 * 0.4 + 0.7 + 2 * 0) / 5)
    expected = (0.8, (2 * 0.4 + 3 * (2 / 3 - 0.5)) / 5, (4 * 0.25 + 0.7) / 5)
    assert scores.exit_calibration_error == pytest.approx(expected)
    assert scores.gate_calibration_error == pytest.approx((0.2, (4 * 0.4 + 0.9) / 5, 0.6))


def test_anomalies_are_ranked_by_low_confidence():
    two = ExitAnswers(*(field[:2] for field in ANSWERS))
    anomalies = two._replace(confidence=torch.tensor([[1, 0.3, 1], [1, 0.6, 1]]))
    # They come first and fourth.
    assert summarize(ANSWERS, anomalies=anomalies).anomaly_average_precision == (1 + 2 / 4) / 2


def test_answers_route_as_eval_forward_and_keeps_the_mode(model):
    exits = spread_over_exits(model, images(30))
    expected = model(images(30)).argmax(1)
    collected = exit_answers(
        model.train(), zip(images(30).split(7), labels(30).split(7), strict=True)
    )
    assert torch.equal(collected.exit, exits)
    assert torch.equal(collected.routed(collected.answers), expected)
    assert model.training


def test_a_plain_model_has_no_exit_figures_and_a_top_five():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 12))
    model[1].weight.data.zero_(), model[1].bias.data.copy_(-torch.arange(12))
    batches = [(torch.zeros(12, 1, 1, 1), torch.arange(12))]
    scores = evaluate(model, batches, anomalies=batches)
    assert (scores.accuracy, scores.top5_accuracy) == (1 / 12, 5 / 12)
    assert (scores.exit_rates, scores.anomaly_average_precision) == ((), 0.5)
    assert "top-5 accuracy" in str(scores)
    assert "exits" not in scores.tables()
    assert json.loads(json.dumps(scores.to_dict()))["images"] == 12


@pytest.mark.parametrize(
    ("batches", "arguments", "message"),
    [
        ([], {}, "no images"),
        ([images()], {}, "not of images alone"),
        ([(images(), labels() + 5)], {}, "from 0 to 4"),
        ([(images(), labels())], {"groups": [0]}, "each of the 8 images"),
        ([(images(), labels())], {"classes": "ab"}, "a name of its own"),
        ([(images(), labels())], {"majority": {"place": range(8)}}, "not factor values"),
        ([(images() * torch.nan, labels())], {}, "NaN"),
        (
            DataLoader(TensorDataset(images(), labels()), shuffle=True),
            {"groups": labels()},
            "no shuffle",
        ),
    ],
)
def test_bad_input(batches, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(tiny_resnet(), batches, **arguments)
