"""With made-up times, so that the choice does not depend on the machine."""

import copy
import sys
import warnings
from functools import partial
from types import MethodType

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from transformers import ViTConfig, ViTForImageClassification

import occamnets
from occamnets.backends.modules import StepModules
from occamnets.backends.step import Step
from occamnets.tune.candidates import Candidates
from occamnets.tune.measure import draw_sample
from tests.clocks import PricedSteps, using
from tests.helpers import as_if_trained, images, tiny_occamnet
from tests.serve.patterns import SIDE, PatternNet, batched, patterns

pytestmark = pytest.mark.usefixtures("times")
IMAGES, LABELS, HARD = patterns(400)
in_torch = partial(occamnets.speed_up, runtimes=["torch"], precisions=["float32"], sizes=[16])


def kinds(cascade):
    return [(step.size, step.precision, step.runtime) for step in cascade.steps]


def test_easy_images_are_answered_small_and_hard_ones_at_full_size(fast):
    assert kinds(fast) == [(16, "int8", "onnxruntime"), (32, "int8", "onnxruntime")]
    unseen, labels, hard = patterns(300, seed=1)
    logits, exit, confidence = fast(unseen)
    assert (logits.argmax(dim=1) == labels).double().mean() >= 0.99
    assert (exit == hard).double().mean() >= 0.98
    temperatures = torch.tensor([step.temperature for step in fast.steps])
    first, second = logits.topk(2).values.T * temperatures[exit]
    assert_close(confidence, (first - second) / (1 + first - second))
    assert (confidence[exit == 0] >= fast.steps[0].threshold).all()


def test_the_report_is_what_the_cascade_does(fast, tmp_path):
    report, late = fast.report, float(fast(IMAGES).exit.double().mean())
    assert [step.share for step in fast.steps] == pytest.approx([1 - late, late])
    assert (report.search_images, report.held_out_images) == (64, 336)
    assert (report.original.seconds, report.plain_int8.seconds) == pytest.approx((1e-3, 5e-4))
    assert report.best_single == report.plain_int8
    assert report.speedup == pytest.approx(1 / (0.125 + 0.5 * late))
    assert (report.original.accuracy, report.cascade.accuracy, report.loss) == (1, 1, 0)
    assert report.loss_interval == pytest.approx((-0.0113, 0.0113), abs=1e-4)
    assert "plain int8   int8 at 32 px" in str(report)
    for text in ("On 336 held-out images", "90% confidence", "Twice"):
        assert text in " ".join(str(report).split())
    assert f"{report.speedup / 2:.2f}x as fast as plain int8." in report.verdict
    labels = [text.get_text() for text in report.plot(tmp_path / "plot.png").legends[0].texts]
    assert {"original: 1.0x", "plain int8: 2.0x", "best single: 2.0x"} < set(labels)
    with Image.open(tmp_path / "plot.png") as picture:
        assert picture.width == 840


def test_the_images_that_set_the_passes_test_nothing_and_copies_count_once(monkeypatch, tested):
    samples, start = [], Candidates.__init__

    def noting(self, model, images, batch_size):
        samples.append(images)
        start(self, model, images, batch_size)

    monkeypatch.setattr(Candidates, "__init__", noting)
    fast = in_torch(PatternNet(), batched(IMAGES[:300], LABELS[:300]) * 2)
    assert (fast.report.search_images, fast.report.held_out_images) == (47, 253)
    assert samples[0].equal(IMAGES[tested()[:47]])


def test_order_and_kind_of_batches_change_nothing_and_the_model_stays_as_it_was():
    model = PatternNet().train()
    state = copy.deepcopy(model.state_dict())
    expected = in_torch(model, batched(IMAGES, LABELS))
    assert kinds(expected) == [(16, "float32", "torch"), (32, "float32", "torch")]
    buffer = torch.empty(32, 3, SIDE, SIDE)
    for batches in (
        DataLoader(TensorDataset(IMAGES, LABELS), 32, shuffle=True),
        ((buffer[: len(x)].copy_(x), y) for x, y in batched(IMAGES, LABELS)),
        [{"pixel_values": x, "labels": y} for x, y in batched(IMAGES, LABELS)],
    ):
        found = in_torch(nn.DataParallel(model), batches)
        assert found.thresholds == pytest.approx(expected.thresholds, abs=1e-5)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_close(model.state_dict(), state)


def test_the_sample_comes_from_the_whole_of_a_sorted_loader():
    sample = draw_sample(batched(torch.arange(1000.0)[:, None, None, None].expand(-1, 1, 2, 2)))
    assert len(sample.images) == 64
    assert sample.images[:, 0, 0, 0].histc(4, 0, 1000).min() > 5


def test_if_one_step_is_best_it_is_the_cascade():
    easy = patterns(300, hard_share=0)[0]
    cascade = in_torch(PatternNet(), easy.split(32))
    assert kinds(cascade) == [(16, "float32", "torch")]
    assert cascade.report.cascade.accuracy is None
    assert cascade.report.best_single.seconds == cascade.report.cascade.seconds


def test_steps_are_ordered_by_their_times_as_served():
    class LaunchBound(PricedSteps):
        """In the trials, whose jobs have a third part, the smaller size takes longer."""

        def seconds(self, job, run, device):
            seconds = super().seconds(job, run, device)
            return seconds * (3 if len(job) == 3 and job[0].size == 16 else 1)

    class Blurring(PatternNet):
        def forward(self, images):
            return super().forward(images) * (0.2 if images.shape[-1] == 24 else 1)

    with using(LaunchBound()):
        report = in_torch(Blurring(), IMAGES.split(32), sizes=[16, 24], crop=False).report
    assert [each.name[:16] for each in report.tried] == [f"float32 at {n} px" for n in (16, 24, 32)]


def test_a_crop_is_taken_only_if_it_helps():
    class Peak(PatternNet):
        def forward(self, images):
            return self.fc(self.conv(images).relu().amax(dim=(2, 3)))

    def first_crop(images, **options):
        return in_torch(Peak(), images.split(32), sizes=[22], **options).steps[0].crop

    centres, corners = torch.zeros(2, *IMAGES.shape)
    centres[..., 6:-6, 6:-6], corners[..., :2, :2] = IMAGES[..., 6:-6, 6:-6], IMAGES[..., :2, :2]
    assert first_crop(centres) == 0.7  # 22 px, which needs no resizing and so keeps the checker
    assert first_crop(centres, crop=False) == first_crop(corners) == 1


def test_too_few_images_leave_the_model_as_it_is():
    with pytest.warns(UserWarning, match="60 different images are too few.*at least 269"):
        cascade = in_torch(PatternNet(), batched(IMAGES[:60], LABELS[:60]))
    assert kinds(cascade) == [(32, "float32", "torch")]
    assert "too few to verify" in str(cascade.report)
    assert_close(cascade(IMAGES).logits, PatternNet().eval()(IMAGES))
    with pytest.warns(UserWarning, match="400 different images are too few.*at least 6"):
        assert len(in_torch(PatternNet(), IMAGES.split(32), confidence=0.99).steps) == 1
    sure = in_torch(PatternNet(), IMAGES.split(32), max_accuracy_drop=0.05, confidence=0.95)
    assert len(sure.steps) == 2
    assert "with 95% confidence" in " ".join(str(sure.report).split())


def test_labels_that_are_not_the_models_classes_are_questioned():
    with pytest.warns(UserWarning, match=r"right on only 0.0%.*normalised as in training"):
        in_torch(PatternNet(), batched(IMAGES, (LABELS + 1) % 3))


class OneSize(PatternNet):
    def forward(self, images):
        if images.shape[-1] != SIDE:
            raise AssertionError("Wrong image width!")
        return {"logits": super().forward(images.mul_(1) if images.isfinite().all() else -images)}


def test_what_the_model_cannot_take_is_left_out_with_the_reason():
    cascade = occamnets.speed_up(OneSize(), IMAGES.split(32), sizes=[16, 64])
    assert kinds(cascade) == [(32, "float32", "torch")]
    left_out = cascade.report.left_out
    assert left_out.keys() == {"ONNX Runtime", "int8", "16 px", "64 px"}
    assert "Left out 16 px: Wrong image width!" in str(cascade.report)
    assert cascade.report.plain_int8 is None


def test_without_the_extra_the_steps_are_in_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cascade = occamnets.speed_up(PatternNet(), IMAGES.split(32))
    assert {step.runtime for step in cascade.steps} == {"torch"}
    assert len(cascade.steps) > 1
    assert "occamnets[onnx]" in cascade.report.left_out["ONNX Runtime"]


def test_a_model_that_writes_to_its_input_spoils_no_later_step():
    class Negating(PatternNet):
        def forward(self, images):
            return super().forward(images.neg_())

    negated = -IMAGES
    cascade = in_torch(Negating(), batched(negated, LABELS), precisions=[torch.bfloat16])
    assert {step.precision for step in cascade.steps} == {"bfloat16"}
    assert (cascade(negated).logits.argmax(dim=1) == LABELS).double().mean() >= 0.99
    assert negated.equal(-IMAGES)


def test_an_occamnets_exits_are_candidates():
    model = as_if_trained(tiny_occamnet(), IMAGES)
    for head in model.exits:  # so that all agree
        head.classifier.bias.data[0] = 100
    (step,) = in_torch(model, IMAGES.split(32)).steps
    assert (step.size, step.exit) == (16, 1)
    model.threshold_floors[1:3] = 2
    with pytest.warns(UserWarning, match="stay shut"):
        assert [step.exit for step in in_torch(model, IMAGES.split(32)).steps] == [3]


class HuggingFaceLike(PatternNet):
    def forward(self, pixel_values, interpolate_pos_encoding=False):
        assert interpolate_pos_encoding or pixel_values.shape[-1] == SIDE
        return (super().forward(pixel_values),)


class HandsOnKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = HuggingFaceLike()

    def forward(self, pixel_values, **kwargs):
        return self.inner(pixel_values, **kwargs)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        return self.inner(images)[0]


class RemembersSmallImages(PatternNet):
    smallest = SIDE

    def forward(self, images):
        self.smallest = min(self.smallest, images.shape[-1])
        return super().forward(images) * self.smallest / SIDE


def test_a_small_pass_leaves_no_trace_in_the_others():
    logits, _ = in_torch(RemembersSmallImages(), IMAGES.split(32)).run_every_step(IMAGES)
    assert_close(logits[:, 1], PatternNet().eval()(IMAGES))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_model():
    cascade = in_torch(torch.jit.script(PatternNet()), IMAGES.split(32))
    assert [step.size for step in cascade.steps] == [16, 32]
    assert_close(cascade.run_every_step(IMAGES)[0][:, 1], PatternNet().eval()(IMAGES))


def test_transformers_are_told_the_size():
    for model in (HuggingFaceLike(), HandsOnKeywords(), Around(HuggingFaceLike())):
        assert in_torch(model, IMAGES.split(32)).steps[0].size == 16
    vit = timm.create_model("test_vit", img_size=64, num_classes=3).eval()
    small = StepModules(vit, (3, 64, 64)).logits(Step(32, "float32", "torch"))
    assert vit.patch_embed.img_size == (64, 64)
    vit.set_input_size(32)
    assert_close(small(images(2, 32)), vit(images(2, 32)))


def test_a_transformer_takes_oblong_images_at_small_sizes_and_is_saved_so(tmp_path):
    vit = timm.create_model("test_vit", img_size=(48, 64), num_classes=3, depth=1)
    vit.head.bias.data[0] = 100  # so that all sizes agree
    oblong = images(60, 48, 64)
    fast = in_torch(vit, oblong.split(32), max_accuracy_drop=0.2, sizes=[32])
    assert (fast.steps[0].size, fast.report.left_out) == (32, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is no stock model
        fast.save(tmp_path)
    assert_close(occamnets.Cascade.load(tmp_path, model=vit)(oblong), fast(oblong))


@pytest.mark.parametrize("library", ["timm", "Hugging Face"])
def test_a_transformers_tokens_can_keep_the_central_positions(library):
    if library == "timm":
        vit, name = timm.create_model("test_vit", img_size=64, depth=1), "pos_embed"
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vit = ViTForImageClassification(ViTConfig(image_size=64, intermediate_size=8, **sizes))
        name = "vit.embeddings.position_embeddings"
    table = vit.eval().get_parameter(name).detach().clone()
    step = Step(32, "float32", "torch", central_positions=True)
    small = StepModules(vit, (3, 64, 64)).logits(step)
    assert_close(small.model.get_parameter(name), table[:, [0, 6, 7, 10, 11]])
    assert small(images(2, 32)).isfinite().all()
    assert vit.get_parameter(name).equal(table)


class ReadsPositions(nn.Module):
    """Its logits are right if the mean of its position embeddings is `expected`."""

    def __init__(self, table, expected):
        super().__init__()
        self.patches, self.expected = nn.Conv2d(3, 3, 8, stride=8), expected
        self.pos_embed = nn.Parameter(table.view(1, 16, 1))

    def forward(self, images):
        return images.mean(dim=(2, 3)) * (1 - 2 * (self.pos_embed.mean() - self.expected).abs())


def test_central_positions_are_taken_only_if_they_help(tmp_path):
    class Squeezing(ReadsPositions):
        def set_input_size(self, img_size):
            self.pos_embed = nn.Parameter(self.pos_embed[:, [0, 3, 12, 15]])

    rim = nn.functional.pad(torch.zeros(2, 2), (1, 1, 1, 1), value=1)
    easy = patterns(300, hard_share=0)[0].split(32)
    assert not in_torch(ReadsPositions(rim, 0.75), easy).steps[0].central_positions
    corners = torch.zeros(16).index_fill(0, torch.tensor([0, 3, 12, 15]), 1)
    fast = in_torch(Squeezing(corners, 0.2), easy)
    assert [(step.size, step.central_positions) for step in fast.steps] == [(16, True)]
    with pytest.warns(UserWarning, match="not a stock"):
        fast.save(tmp_path)
    loaded = occamnets.Cascade.load(tmp_path, model=Squeezing(torch.zeros(16), 0.2))
    assert_close(loaded(easy[0]), fast(easy[0]))


def test_a_copy_that_differs_from_the_model_on_the_users_images_is_refused():
    model = PatternNet()
    flipped = {model.fc}  # a copy's layer is not in it
    model.fc.register_forward_hook(lambda layer, _, z: z.flip(1) if layer in flipped else z)
    with pytest.raises(ValueError, match="a copy of PatternNet does not give the model's own"):
        in_torch(model, IMAGES.split(32))


def test_a_device_that_int8_on_the_cpu_beats_is_named(monkeypatch):
    module = sys.modules["occamnets.tune.speed_up"]
    monkeypatch.setattr(module, "placement", lambda _: (torch.device("mps"), torch.float32))
    with pytest.warns(UserWarning, match=r"int8 on the CPU takes 0.50 ms .* this cascade 1.00"):
        in_torch(PatternNet(), IMAGES.split(32), sizes=[])


def untracked_norm():
    model = PatternNet()
    model.norm = nn.BatchNorm2d(6, track_running_stats=False)
    return model


@pytest.mark.parametrize(
    ("model", "batches", "options", "message"),
    [
        (PatternNet, [IMAGES], {"max_accuracy_drop": 1}, "0.01 is one point"),
        (PatternNet, [IMAGES], {"min_agreement": 99}, "one answer in 100"),
        (PatternNet, [IMAGES], {"confidence": None}, "a probability"),
        (PatternNet, [IMAGES], {"sizes": [0.5]}, "a list of sides"),
        (PatternNet, [IMAGES], {"precisions": ["int4"]}, "some of .'int8'"),
        (PatternNet, [IMAGES], {"runtimes": "torch"}, "runtimes is a list"),
        (PatternNet, [IMAGES], {"audit": 5}, "a share from 0 to 1"),
        (PatternNet, [IMAGES[:0]], {}, "no image"),
        (PatternNet, [IMAGES[:1]], {}, "different images"),
        (PatternNet, [IMAGES, IMAGES[..., :8]], {}, "one shape"),
        (PatternNet, [IMAGES[:, :2]], {}, "does not run on images of shape"),
        (PatternNet, [(IMAGES, LABELS + 1)], {}, "label 3 is out of range"),
        (PatternNet, [IMAGES * torch.inf], {}, "NaN or infinite"),
        (partial(nn.Conv2d, 3, 3, 1), [IMAGES], {}, r"\(batch, classes\) logits"),
        (untracked_norm, [IMAGES], {}, "rest of its batch"),
    ],
)
def test_bad_input(model, batches, options, message):
    with pytest.raises(ValueError, match=message):
        occamnets.speed_up(model(), batches, **options)


def test_a_forward_that_was_assigned_on_the_model_is_kept_or_refused():
    def accuracy(cascade, labels):
        return (cascade(IMAGES).logits.argmax(dim=1) == labels).double().mean()

    model = PatternNet().eval()
    model.forward = torch.compile(model.forward, backend="eager")
    assert accuracy(in_torch(model, IMAGES.split(32)), LABELS) >= 0.99
    model.forward = MethodType(lambda self, x: PatternNet.forward(self, x.flip(1)), model)
    batches = [{"pixel_values": x, "label": 2 - y} for x, y in batched(IMAGES, LABELS)]
    fast = in_torch(model, batches)
    assert accuracy(fast, 2 - LABELS) >= 0.99
    assert fast.report.original.accuracy == 1
    model.forward = lambda x: PatternNet.forward(model, x.flip(1))
    with pytest.raises(TypeError, match="MethodType"):
        in_torch(model, batches)
