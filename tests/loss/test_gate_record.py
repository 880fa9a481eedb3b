import pytest

from occamnets import OccamLoss
from tests.loss.outputs import gate_targets

LABELS = [0, 0, 1, 1]
ALL_RIGHT = [[label, label] for label in LABELS]
ALL_WRONG = [[1 - label, 1 - label] for label in LABELS]
THREE_RIGHT = [*ALL_RIGHT[:3], ALL_WRONG[3]]


def test_targets_freeze_once_an_exit_is_more_accurate_than_its_tau():
    criterion = OccamLoss(tau_0=0.7)  # 0.75 is above exit 0's tau and below exit 1's
    assert gate_targets(criterion, THREE_RIGHT, LABELS, range(4))[3] == [0, 0]
    assert gate_targets(criterion, ALL_RIGHT, LABELS, range(4))[3] == [0, 1]


def test_targets_thaw_when_the_accuracy_falls():
    criterion = OccamLoss()
    gate_targets(criterion, ALL_RIGHT, LABELS, range(4))
    assert gate_targets(criterion, ALL_WRONG, LABELS, range(4)) == [[1, 1]] * 4
    assert gate_targets(criterion, ALL_WRONG, LABELS, range(4)) == [[0, 0]] * 4


def test_accuracy_is_the_mean_per_class():
    criterion, skewed = OccamLoss(), [0, 0, 0, 1]
    gate_targets(criterion, [[0, 0]] * 4, skewed, range(4))  # 75% of samples, 50% per class
    assert gate_targets(criterion, [[1, 1]], [1], [3]) == [[1, 1]]


def test_a_new_sample_is_recorded_while_others_are_frozen():
    criterion = OccamLoss()
    gate_targets(criterion, ALL_RIGHT, LABELS, range(4))
    assert gate_targets(criterion, [[1, 0], [1, 1]], [0, 0], [9000, 0]) == [[0, 1], [1, 1]]


def test_the_record_is_in_the_state_dict():
    criterion, resumed = OccamLoss(), OccamLoss()
    gate_targets(criterion, THREE_RIGHT, LABELS, [7, 2, 40, 11])
    resumed.load_state_dict(criterion.state_dict())
    assert gate_targets(resumed, [[1, 1], [1, 1]], [1, 0], [11, 7]) == [[0, 0], [1, 1]]


def test_eval_mode_records_nothing():
    criterion = OccamLoss().eval()
    gate_targets(criterion, ALL_RIGHT, LABELS, range(4))
    assert gate_targets(criterion.train(), ALL_WRONG, LABELS, range(4)) == [[0, 0]] * 4


def test_one_record_serves_one_model():
    criterion = OccamLoss()
    gate_targets(criterion, [[0, 0]], [0], [0])
    with pytest.raises(ValueError, match="its own OccamLoss"):
        gate_targets(criterion, [[0, 0, 0]], [0], [0])
