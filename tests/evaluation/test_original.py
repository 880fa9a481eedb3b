"""A cascade beside the model that it was made from."""

from itertools import cycle

import pytest
import torch
from torch.testing import assert_close

import occamnets
from occamnets.evaluation import evaluate
from tests.cli import figures, invoke
from tests.clocks import PricedSteps, using
from tests.helpers import COLORS, write_class_folders
from tests.serve.patterns import PatternNet, batched, patterns

IMAGES, LABELS, HARD = patterns(40, seed=2)


class CascadeThriceAsFast(PricedSteps):
    def __init__(self):
        super().__init__()
        self._in_turn = cycle([0.06, 0.02])

    def seconds(self, job, run, device):
        seconds = super().seconds(job, run, device)
        return next(self._in_turn) if isinstance(job, occamnets.Cascade) else seconds


@pytest.fixture(autouse=True)
def _times():
    with using(CascadeThriceAsFast()):
        yield


def sped_up(count=300, hard_share=0, **options):
    images = patterns(count, hard_share=hard_share)[0]
    return occamnets.speed_up(PatternNet(), images.split(100), **{"sizes": [16]} | options)


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_it_shows_what_a_cascade_loses_on_images_unlike_its_own(runtime, tmp_path):
    sped_up(runtimes=[runtime], precisions=["float32"]).save(tmp_path)
    fast = occamnets.Cascade.load(tmp_path, model=PatternNet(), audit=1)
    assert [step.size for step in fast.steps] == [16]
    assert_close(fast.original()(IMAGES).logits, PatternNet().eval()(IMAGES))

    labels, (mislabelled, ignored) = LABELS.clone(), HARD.nonzero()[:2, 0]
    labels[mislabelled], labels[ignored] = (labels[mislabelled] + 1) % 3, -100
    scores = evaluate(fast, iter(batched(IMAGES, labels, size=20)), classes=list("abc"))
    plain = evaluate(PatternNet(), [(IMAGES, labels)], classes=list("abc"))
    found, hard = scores.original, int(HARD.sum())
    assert (found.changed, found.gained, found.lost) == (hard - 1, 1, hard - 2)
    assert (found.accuracy, found.class_accuracy) == (38 / 39, plain.class_accuracy)
    assert found.calibration_error == pytest.approx(plain.calibration_error, abs=1e-5)
    assert (found.seconds, found.speedup) == pytest.approx((0.003, 3))
    assert f"3.00x as fast as its original, and changes {hard - 1} answer" in str(scores)
    rows = {row[0]: row[1:3] for row in scores.tables()["original"].rows}
    assert rows["ms/image"] == ("3.00", "1.00")
    assert "exits" not in scores.tables()  # it has a single step
    assert rows["class b"] == tuple(f"{each.class_accuracy['b']:.1%}" for each in (plain, scores))
    assert plain.original is None
    assert fast.audit.images == 0


def test_a_cascades_scores_are_listed_by_step():
    scores = evaluate(sped_up(hard_share=0.3, precisions=["float32"]), [(IMAGES, LABELS)])
    table = scores.tables()["exits"]
    assert (table.header[0], [row[0] for row in table.rows]) == ("step", ["0", "1"])


def test_the_command_says_when_it_is_plain_int8_and_works_without_the_original(tmp_path):
    fast, folder = sped_up(sizes=[]), tmp_path / "fast"
    assert "just plain int8" in str(fast.report)
    halves = dict.fromkeys(("mean", "std"), [0.5] * 3)
    fast.metadata = {"classes": list(COLORS), "preprocessing": {"size": 32, **halves}}
    fast.save(folder)
    write_class_folders(tmp_path / "photos", 2)
    command = ["evaluate", folder, tmp_path / "photos", "--workers", 0]
    assert "just plain int8" in invoke(*command).stdout
    whole = figures(*command)
    assert whole["original"]["class_accuracy"].keys() == COLORS.keys()

    next(folder.glob("original-*")).unlink()
    assert figures(*command) == whole | {"original": None}
    assert "saved without its original" in invoke(*command).stderr


def test_an_original_that_is_the_last_step_is_kept_once(tmp_path):
    with pytest.warns(UserWarning, match="too few"):
        same = sped_up(20, sizes=[], precisions=["float32"])
    assert "just the original" in same.report.verdict
    same.save(tmp_path)
    assert len(list(tmp_path.glob("*.onnx"))) == 1
    assert torch.equal(occamnets.load(tmp_path).original()(IMAGES).logits, same(IMAGES).logits)
