import torch

from occamnets.evaluation.metrics import Evaluation, Outcomes, observe, summarize
from tests.helpers import images, labels, spread_over_exits


def test_a_summary_worked_out_by_hand():
    right = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]).bool()
    outcomes = Outcomes(right, exit=torch.tensor([1, 1, 2, 1]))
    assert summarize(outcomes, classes="aabb", groups=["x", None, "y", "x"]) == Evaluation(
        images=4,
        accuracy=0.5,
        exit_rates=(0, 0.75, 0.25),
        exit_accuracy=(0.25, 0.75, 0.5),
        class_accuracy={"a": 0.5, "b": 0.5},
        group_accuracy={"x": 1, "y": 0},
    )


def test_observe_routes_as_eval_forward_and_keeps_the_mode(model):
    exits = spread_over_exits(model, images(30))
    expected = model(images(30)).argmax(1) == labels(30)
    outcomes = observe(model.train(), zip(images(30).split(7), labels(30).split(7), strict=True))
    assert torch.equal(outcomes.exit, exits)
    assert torch.equal(outcomes.routed_right, expected)
    assert model.training
