"""In any order, each operation works or refuses clearly, and every way to get answers agrees."""

import copy
import pickle
import tempfile
from functools import cache
from pathlib import Path

import onnxruntime
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import occamnets
from occamnets.model.blueprint import Blueprint
from tests.helpers import CLASSES, LAYERS, tinted, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BACKBONE = {"num_classes": CLASSES, "width": 8, "blocks": 1, "stem": "light"}


def batches(rows):
    return list(zip(*(each.split(50) for each in tinted(rows)), strict=True))


@cache
def start(pretrained):
    """With its own classifier, or from scratch with a new last head. Its exits are open."""
    torch.manual_seed(0)
    model = Blueprint("occamnets", "narrow_resnet", BACKBONE).build()
    if pretrained:
        train(model, torch.nn.CrossEntropyLoss(), steps=30)
    model = train(occamnets.wrap(model, LAYERS), occamnets.OccamLoss(), steps=60)
    assert model.thresholds[1:-1].min() < 1
    return model.eval()


class User:
    """Holds a model, and the answers that every operation must leave it giving."""

    def __init__(self, pretrained, folder):
        self.model, self.folder = copy.deepcopy(start(pretrained)), folder
        torch.manual_seed(0)
        self.images = tinted(24)[0]
        self.expected = self.answers()

    @torch.no_grad()
    def answers(self):
        return self.model.eval()(self.images)

    def check(self, logits):
        """But for one image, which rounding may move across a threshold."""
        errors = (torch.as_tensor(logits) - self.expected).abs().amax(dim=1)
        assert errors.sort().values[-2] < 1e-3 * (1 + self.expected.abs().max())

    def train(self, learned_gates):
        train(self.model, occamnets.OccamLoss(tau_0=0.5 if learned_gates else None), steps=3)
        self.expected = self.answers()

    def calibrate(self, labelled):
        data = [batch if labelled else batch[0] for batch in batches(200)]
        point = occamnets.calibrate(self.model, data, max_accuracy_drop=0.2, shallowest=True)
        assert self.model.thresholds.tolist() == pytest.approx(point.thresholds)
        self.expected = self.answers()

    def refit(self):
        occamnets.debias.refit(self.model, batches(100), restyle=False)
        self.expected = self.answers()

    def distill(self):
        if self.model.cut.keeps_classifier:
            occamnets.distill(self.model, batches(100), epochs=1)
            self.expected = self.answers()
        else:
            with pytest.raises(ValueError, match="keep_head=True"):
                occamnets.distill(self.model, batches(100), epochs=1)

    def speed_up(self):
        options = {"max_accuracy_drop": 0.2, "sizes": [], "runtimes": ["torch"]}
        fast = occamnets.speed_up(self.model, batches(100), precisions=["float32"], **options)
        fast.save(self.folder / "cascade")
        assert_close(occamnets.load(self.folder / "cascade")(self.images), fast(self.images))
        self.check(fast.original()(self.images).logits)

    def copy(self, pickled):
        self.model = (
            pickle.loads(pickle.dumps(self.model)) if pickled else copy.deepcopy(self.model)
        )

    def save_and_load(self):
        occamnets.save(self.model, self.folder / "model")
        self.model = occamnets.load(self.folder / "model")

    def export(self):
        occamnets.export_onnx(self.model, file := self.folder / "model.onnx")
        self.check(onnxruntime.InferenceSession(file).run(None, {"images": self.images.numpy()})[0])

    def benchmark(self):
        assert occamnets.benchmark(self.model, self.images, warmup=0, repeats=1).speedup > 0

    def check_eval_mode_the_router_and_a_loaded_copy(self):
        self.check(self.answers())  # which only the four operations that say so may change
        self.check(occamnets.EarlyExit(self.model)(self.images).logits)
        occamnets.save(self.model, self.folder / "model")
        self.check(occamnets.load(self.folder / "model")(self.images).detach())


STEPS = [
    ("train", False),
    ("calibrate", True),
    ("calibrate", False),
    ("refit",),
    ("distill",),
    ("train", True),
    ("speed_up",),
    ("copy", False),
    ("copy", True),
    ("save_and_load",),
    ("export",),
    ("benchmark",),
]


# Every example takes every step: a few draws of a state machine would leave some out.
@pytest.mark.parametrize("pretrained", [False, True])
@settings(max_examples=2, phases=[Phase.generate])  # shrinking would take minutes
@given(steps=st.permutations(STEPS))
def test_any_order(pretrained, steps):
    with tempfile.TemporaryDirectory() as folder:
        user = User(pretrained, Path(folder))
        for name, *arguments in steps:
            getattr(user, name)(*arguments)
            user.check_eval_mode_the_router_and_a_loaded_copy()
