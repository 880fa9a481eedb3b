"""Everything that takes labels reads them in the same way."""

import numpy as np
import pytest
import timm.loss
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import occamnets
from occamnets import OccamLoss, debias
from occamnets._common.inputs import read_classes
from occamnets._common.probe import classifier_of
from occamnets.evaluation import evaluate
from tests.helpers import CLASSES, HostReads, images, labels, stock, tiny_resnet

ONE_HOT = F.one_hot(labels(), CLASSES)
MULTI_HOT = ONE_HOT | ONE_HOT.roll(1, dims=1)
READERS = {
    "loss": lambda model, target: OccamLoss()(model(images()), target),
    "BCE": lambda model, target: OccamLoss(criterion=nn.BCEWithLogitsLoss())(
        model(images()), target
    ),
    "validation loss": lambda model, target: OccamLoss()(model.eval()(images()).detach(), target),
    "calibrate": lambda model, target: occamnets.calibrate(model, [(images(), target)]),
    "evaluate": lambda model, target: evaluate(model, [(images(), target)]),
    "jtt_groups": lambda model, target: debias.jtt_groups(model, [(images(), target)]),
    "LWBC": lambda model, target: debias.LWBC(torch.ones(8, 2), target, num_classes=CLASSES),
}


@pytest.mark.parametrize("reader", READERS)
def test_what_is_not_one_class_for_each_image_is_refused(model, reader):
    for target, message in [
        (MULTI_HOT.float(), "are multi-hot"),
        (MULTI_HOT, "are multi-hot"),
        (40 * torch.randn(8, CLASSES), "not probabilities.*regression"),
        (torch.rand(8), "regression"),
        (list("abcdefgh"), "not names"),
    ]:
        with pytest.raises(ValueError, match=message):
            READERS[reader](model, target)


def test_every_form_of_the_same_labels_scores_the_same(model):
    expected = evaluate(model, [(images(), labels())])
    for target in (
        labels().tolist(),
        labels().numpy().astype(np.uint8),
        ONE_HOT,
        0.5 * ONE_HOT + 0.1,
    ):
        assert evaluate(model, [(images(), target)]) == expected
    output = model(images())
    for target in (labels().tolist(), ONE_HOT):
        assert_close(OccamLoss()(output, target), OccamLoss()(output, labels()))


def test_evaluate_leaves_out_ignored_images_with_their_groups(model):
    kept, marks = torch.arange(8) % 3 > 0, torch.arange(8) % 2 > 0

    def scores(batch, target, marks):
        columns = {"groups": marks, "conflicting": marks, "majority": {"place": ~marks}}
        return evaluate(model, [(batch, target)], **columns)

    ignoring = scores(images(), labels().where(kept, -100), marks)
    without = scores(images()[kept], labels()[kept], marks[kept])
    assert ignoring.images == 5
    for name in ("accuracy", "class_groups", "factors", "conflicting_accuracy"):
        assert getattr(ignoring, name) == getattr(without, name)
    with pytest.raises(ValueError, match="Every label is -100"):
        evaluate(model, [(images(), [-100] * 8)])


def test_a_row_of_zeros_is_no_label():
    assert read_classes([[0.0, 0.0], [0.2, 0.8]], 2, 2).tolist() == [-100, 1]


def test_only_the_first_batch_is_read_on_the_host_and_later_ones_are_still_checked(model):
    criterion, output = OccamLoss(), model(images())
    with pytest.warns(UserWarning, match="sums to 1.8"):
        criterion(output, 0.9 * MULTI_HOT)
    with HostReads() as reads:
        criterion(output, ONE_HOT.float())
    assert reads.operators == []
    with pytest.raises(RuntimeError, match="multi-hot"):
        criterion(output, MULTI_HOT.float())


def test_binary_cross_entropy_takes_mixed_labels_and_no_multi_hot_ones(model):
    logits, mixed = model.eval()(images()).detach(), 0.7 * ONE_HOT + 0.3 * ONE_HOT.flip(0)
    for own in (nn.BCEWithLogitsLoss(), timm.loss.BinaryCrossEntropy(target_threshold=0.2)):
        assert_close(OccamLoss(criterion=own)(logits, mixed), own(logits, mixed))
        assert OccamLoss(criterion=own)(model.train()(images()), mixed).isfinite()


def test_the_classifier_is_the_last_linear_layer_or_a_final_pointwise_convolution():
    declared_first = nn.ModuleDict({"fc": nn.Linear(4, 2), "body": nn.Conv2d(3, 4, 3)})
    assert classifier_of(declared_first)[0] == classifier_of(tiny_resnet())[0] == "fc"
    assert classifier_of(stock("torchvision/squeezenet1_1"))[0] == "classifier.1"
    with pytest.raises(ValueError, match="no linear layer"):
        classifier_of(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1, bias=False)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_code_checks_probabilities_without_a_graph_break():
    logits, compiled = (
        torch.randn(8, CLASSES),
        torch.compile(OccamLoss(), fullgraph=True, backend="eager"),
    )
    assert_close(compiled(logits, ONE_HOT.float()), F.cross_entropy(logits, labels()))
    with pytest.raises(RuntimeError, match="multi-hot"):
        compiled(logits, MULTI_HOT.float())
