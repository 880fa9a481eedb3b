"""With made-up times for the passes."""

import copy
import pickle
import sys
import warnings
from functools import partial
from unittest.mock import Mock

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import RandomResizedCrop

import occamnets
from occamnets.tune import measure, teacher
from occamnets.tune.measure import checksums, observe
from tests.clocks import Ticking, using
from tests.helpers import tiny_occamnet
from tests.serve.patterns import PatternNet, Tinted, colours, patterns, scenes

IMAGES, OTHERS, UNSEEN = colours(500), colours(96, seed=1), colours(200, seed=2)
in_torch = partial(occamnets.speed_up, runtimes=["torch"], precisions=["float32"], sizes=[16])


@pytest.fixture(autouse=True)
def _clock():
    with using(Ticking()):
        yield


@pytest.fixture
def lessons(monkeypatch):
    """The images that a teacher was given, and of which it then reported the use."""
    found, teach = [], teacher.Teacher.teach

    def noting(self, step):
        step = teach(self, step)
        found.extend(self._images[key][None] for key in self.used)
        return step

    monkeypatch.setattr(teacher.Teacher, "teach", noting)
    return found


def taught(model, **options):
    return in_torch(model, IMAGES.split(32), teach_minutes=1, teach_on=OTHERS.split(32), **options)


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_a_taught_pass_answers_more_and_the_original_is_as_it_was(runtime):
    model = Tinted()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        fast = taught(model, runtimes=[runtime])
    assert fast.steps[0].taught
    assert fast.steps[0].share > 0.9 > in_torch(model, IMAGES.split(32)).steps[0].share
    expected = model(UNSEEN).detach()
    assert (fast(UNSEEN).logits.argmax(dim=1) == expected.argmax(dim=1)).double().mean() >= 0.98
    assert_close(fast.original()(UNSEEN).logits, expected, atol=1e-3, rtol=0)
    assert_close(model.state_dict(), state)
    assert torch.get_rng_state().equal(random_state)
    assert fast.report.search_images + fast.report.held_out_images == 500
    assert "Distillation took 0.5 min, on 96 other images." in str(fast.report)


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_an_occamnets_student_has_exits(runtime, tmp_path):
    def layer():
        conv = nn.Conv2d(3, 3, 3, padding=1, bias=False)
        conv.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 3, 3) / 9
        return nn.Sequential(conv, nn.BatchNorm2d(3), nn.Softplus())

    def wrapped():
        """Finds the brightest channel. Its padding dims a small image, and its exits guess."""
        torch.manual_seed(0)
        plain = nn.Sequential(layer(), layer(), layer(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        plain.append(nn.Linear(3, 3, bias=False))
        plain[-1].weight.data = 50 * torch.eye(3)
        return occamnets.wrap(plain, ["0", "1", "2"], keep_head=True, example_input=IMAGES[:1])

    model = wrapped().eval()
    state = copy.deepcopy(model.state_dict())
    fast = taught(model, runtimes=[runtime], sizes=[4], crop=False)
    assert (fast.steps[0].taught, fast.steps[0].exit) == (True, 1)
    assert fast.steps[0].share > 0.5
    agrees = fast(UNSEEN).logits.argmax(dim=1) == model(UNSEEN).argmax(dim=1)
    assert agrees.double().mean() >= 0.98
    assert_close(model.state_dict(), state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is no stock model
        fast.save(tmp_path)
    assert_close(occamnets.Cascade.load(tmp_path, model=wrapped())(UNSEEN), fast(UNSEEN))


@pytest.mark.parametrize(("side", "flips"), [(slice(None), True), (slice(0, 8), False)])
def test_images_are_mirrored_only_if_the_model_answers_mirrors_alike(side, flips, monkeypatch):
    class Looking(Tinted):
        def forward(self, images):
            return self.fc(images[..., side].mean(dim=(2, 3)))

    monkeypatch.setattr(teacher.Teacher, "_train", train := Mock())
    in_torch(Looking(), IMAGES.split(32), teach_minutes=1, teach_on=[scenes(64)])
    assert train.call_args.args[3] is flips


def test_taught_steps_in_torch_are_saved_pickled_and_exported(tmp_path):
    fast = taught(Tinted())
    expected = fast(UNSEEN)
    with pytest.warns(UserWarning, match="not a stock"):
        fast.save(tmp_path)
    assert_close(occamnets.Cascade.load(tmp_path, model=Tinted())(UNSEEN), expected)
    assert_close(pickle.loads(pickle.dumps(fast))(UNSEEN), expected)
    occamnets.export_onnx(fast, tmp_path / "fast.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "fast.onnx")
    logits = torch.from_numpy(session.run(None, {"images": UNSEEN.numpy()})[0])
    assert_close(logits, expected.logits, atol=1e-2, rtol=1e-3)
    next(tmp_path.glob("taught-16-*")).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"taught-16.* is damaged"):
        occamnets.Cascade.load(tmp_path, model=Tinted())


@pytest.mark.parametrize(
    ("teach_on", "teaching", "left"), [(None, 150, 350), ([IMAGES[:99], OTHERS], 96, 500)]
)
def test_no_image_both_teaches_and_tests(teach_on, teaching, left, lessons, tested):
    fast = in_torch(Tinted(), IMAGES.split(32), teach_minutes=1, teach_on=teach_on)
    observed = IMAGES[tested()]
    assert (fast.report.teaching_images, len(observed)) == (teaching, left)
    assert not set(checksums(torch.cat(lessons))) & set(checksums(observed))


class Jittered:
    """Shuffles, and adds new noise at every pass. The first pixel tells which image it was."""

    def __init__(self, images):
        self.images = images.clone()
        self.images[:, 0, 0, 0] = torch.arange(len(images)) / 1024

    def __iter__(self):
        images = self.images[torch.randperm(len(self.images))]
        images[..., 1:] += 0.01 * torch.randn_like(images[..., 1:])
        return iter(images.split(32))


def test_a_loader_with_random_transforms_tests_no_image_that_taught_or_fitted(
    lessons, monkeypatch, tested
):
    observed = []
    monkeypatch.setattr(measure, "BYTES_IN_MEMORY", 2**22)  # so that the recording goes to a file
    module = sys.modules["occamnets.tune.speed_up"]
    monkeypatch.setattr(
        measure, "observe", lambda engine, x: observed.extend(x) or observe(engine, observed)
    )
    fitting = Mock(wraps=module.Candidates)
    monkeypatch.setattr(module, "Candidates", fitting)
    fast = in_torch(Tinted(), Jittered(IMAGES), teach_minutes=1)
    counted = torch.cat([images for images, _ in observed])[tested(), 0, 0, 0]
    assert (fast.report.teaching_images, len(counted.unique())) == (150, 350)
    assert not torch.isin(torch.cat(lessons)[:, 0, 0, 0], counted).any()
    assert fitting.call_args.args[1][:, 0, 0, 0].equal(counted[: fast.report.search_images])


def test_no_source_both_teaches_and_tests(lessons, tested):
    sources = torch.arange(500) // 2
    options = {"teach_minutes": 1, "sources": sources, "max_accuracy_drop": 0.05}
    fast = in_torch(Tinted(), IMAGES.split(32), **options)
    assert (fast.report.teaching_images, fast.report.effective_images) == (150, 175)
    counted = IMAGES[torch.isin(sources, sources[tested()])]
    assert not set(checksums(torch.cat(lessons))) & set(checksums(counted))


def test_views_of_the_tested_images_do_not_teach():
    images, others = scenes(160).split(120)
    options = {"teach_minutes": 0.1, "max_accuracy_drop": 0.05}
    views = images.flip(3).roll(2, dims=2)
    report = in_torch(Tinted(), images.split(32), teach_on=[views, others], **options).report
    assert report.teaching_images == 40
    cropped = torch.stack([RandomResizedCrop(32, (0.4, 1))(image) for image in images])
    with pytest.raises(ValueError, match="augmented copies"):
        in_torch(Tinted(), images.split(32), teach_on=[cropped], **options)


def test_the_time_is_kept_however_many_images_and_sizes_there_are():
    fast = in_torch(Tinted(), IMAGES.split(32), teach_minutes=0.015, sizes=[8, 16, 24])
    assert 0 < fast.report.teaching_seconds < 0.9 + 0.35  # the last step may end late
    assert fast.report.teaching_images < 150


def test_with_no_small_size_every_image_tests():
    report = in_torch(Tinted(), IMAGES.split(32), teach_minutes=1, sizes=[]).report
    assert (report.teaching_images, report.search_images + report.held_out_images) == (0, 500)
    assert "no smaller size" in report.left_out["distillation"]


def test_a_pass_that_teaching_spoils_stays_untaught(monkeypatch):
    def spoil(self, student, *_, **__):
        nn.init.zeros_(student.model.fc.weight)

    monkeypatch.setattr(teacher.Teacher, "_train", spoil)
    fast = in_torch(PatternNet(), patterns(500)[0].split(32), teach_minutes=1)
    assert [(step.size, step.taught) for step in fast.steps] == [(16, False), (32, False)]
    assert "no closer" in fast.report.left_out["distillation"]


@pytest.mark.parametrize(
    ("model", "images", "options", "message"),
    [
        (Tinted, 500, {"teach_minutes": -1}, "a number of minutes"),
        (Tinted, 500, {"teach_on": [OTHERS]}, "needs a time limit"),
        (Tinted, 500, {"teach_minutes": 1, "teach_on": [OTHERS[..., :8]]}, "one shape"),
        (Tinted, 500, {"teach_minutes": 1, "teach_on": [IMAGES]}, "at least 32 images.* has 0"),
        (Tinted, 500, {"teach_minutes": 1, "teach_on": []}, "at least 32 images.* has 0"),
        (Tinted, 500, {"teach_minutes": 1, "teach_on": [(OTHERS - 0.1).log()]}, "infinite pixel"),
        (Tinted, 330, {"teach_minutes": 1}, "at least 32 images.* has 13"),
        (tiny_occamnet, 500, {"teach_minutes": 1}, "distill"),
    ],
)
def test_bad_input(model, images, options, message):
    with pytest.raises(ValueError, match=message):
        in_torch(model(), IMAGES[:images].split(32), **options)
