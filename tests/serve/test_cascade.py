import copy
import json
import pickle
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import occamnets
from occamnets import Cascade
from occamnets.backends.modules import StepModules
from occamnets.backends.step import Step
from occamnets.backends.views import Resize
from occamnets.evaluation import evaluate
from occamnets.store.formats import read_signatures, read_weights, write_weights
from tests.helpers import as_if_trained, images, left_by_each_kill, tiny_occamnet
from tests.serve import BATCH
from tests.serve.patterns import CHECKER, PatternNet, patterns

IMAGES, LABELS, HARD = patterns(40, seed=2)
CALIBRATION = patterns(400)[0].split(32)
IN_TORCH = {"runtimes": ["torch"], "precisions": ["float32"], "sizes": [16]}


def test_an_answer_does_not_depend_on_the_batch_the_thread_or_the_stream(fast):
    whole, batches = fast(IMAGES), [*IMAGES.split([1, 0, 7, 2, 30])]
    with ThreadPoolExecutor(3) as threads:
        called = list(threads.map(fast, batches))
    for results in (called, fast.stream(batches), fast.stream(batches, max_wait=0)):
        assert_close(list(map(torch.cat, zip(*results, strict=True))), list(whole))
    for same in (IMAGES.double(), IMAGES.contiguous(memory_format=torch.channels_last)):
        assert_close(fast(same), whole)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(other(IMAGES), whole)
    whole.logits.zero_()


def test_other_images_are_refused(fast):
    with pytest.raises(ValueError, match=r"made for images of shape \(3, 32, 32\)"):
        fast(images(2, 48))
    with pytest.raises(TypeError, match="floating-point"):
        fast(IMAGES.byte())


@given(st.integers(8, 40), st.integers(8, 40), st.integers(2, 8), st.sampled_from([1, 0.7]))
def test_the_two_products_are_a_crop_and_a_bicubic_resize(height, width, size, crop):
    batch = images(2, height, width)
    if resize := Resize.of(batch.shape[1:], Step(size, "float32", "torch", crop)):
        top, left = round(height * (1 - crop) / 2), round(width * (1 - crop) / 2)
        found, centre = resize(batch), batch[..., top : height - top, left : width - left]
        assert min(found.shape[2:]) == size
        assert found.shape[2] / found.shape[3] == pytest.approx(height / width, rel=0.25)
        assert_close(found, F.interpolate(centre, found.shape[2:], mode="bicubic", antialias=True))


def test_the_audit_compares_service_with_calibration_and_changes_no_answer(fast):
    audited = copy.deepcopy(fast)
    audited(IMAGES)
    assert audited.audit.images == 0
    audited.audit.share = 1
    assert_close(audited(IMAGES), expected := fast(IMAGES))
    early = int((expected.exit == 0).sum())
    assert (audited.audit.checked, audited.audit.agreement) == (early, 1)
    assert audited.audit.exit_rates == (early / 40, (40 - early) / 40)
    assert audited.audit.holds

    # Bright in one channel, with a stronger checker in another: the small pass is sure, and wrong.
    shifted = torch.zeros(400, 3, 32, 32)
    shifted[:, 0], shifted[:, 1] = 0.55, 1.45 * CHECKER
    buffer = torch.empty_like(IMAGES)
    audited.audit.reset()
    audited.audit.share = 0.25
    list(audited.stream(buffer.copy_(x) for x in shifted.split(40)))
    assert audited.audit.images == 400
    assert 70 < audited.audit.checked < 130
    assert audited.audit.agreement < 0.05 < 0.98 < audited.audit.calibrated_agreement
    assert not audited.audit.holds
    assert "Run speed_up again" in str(audited.audit)


@pytest.mark.parametrize(
    ("scale", "holds"),
    [
        (lambda x: 255 * x.clamp(0, 1), False),
        (lambda x: torch.full_like(x[:1], 255), False),
        (lambda x: x.clamp(0, 1), False),
        (lambda x: 1.5 * x, True),
        (lambda x: 0 * x[:1], True),  # one blank image
        (lambda x: x[:0], True),
    ],
)
def test_the_audit_sees_pixels_on_another_scale_though_the_steps_agree(fast, scale, holds):
    audited = copy.deepcopy(fast)
    audited.audit.share = 1e-9  # no image need be drawn
    list(audited.stream([scale(IMAGES)]))
    assert audited.audit.holds == holds
    assert ("Scale and normalise the images" in str(audited.audit)) != holds
    audited.audit.reset()
    audited(IMAGES)
    assert audited.audit.holds


def stems(folder):
    return sorted(path.name.rsplit("-", 1)[0] for path in folder.iterdir())


def test_a_folder_loads_without_the_models_class(fast, tmp_path):
    fast.save(tmp_path)
    assert stems(tmp_path) == ["cascade.json", "original", "step-0", "step-1"]
    loaded = Cascade.load(tmp_path, audit=0.5)
    assert (loaded.report, loaded.audit.share) == (fast.report, 0.5)
    assert_close(loaded(IMAGES), fast(IMAGES), rtol=0, atol=0)


def test_the_first_format_still_opens():
    folder = Path(__file__).with_name("saved") / "cascade-v1"
    logits, exit, _ = Cascade.load(folder)(IMAGES)
    assert logits.argmax(dim=1).equal(LABELS)
    assert exit.equal(HARD.long())


@pytest.mark.usefixtures("times")
def test_a_killed_save_leaves_the_old_cascade_or_the_new_one(fast, tmp_path):
    folder = tmp_path / "fast"
    with pytest.warns(UserWarning, match="not a stock"):
        occamnets.speed_up(PatternNet(), CALIBRATION, **IN_TORCH).save(folder)
    (folder / "notes.txt").write_text("mine")
    old = Cascade.load(folder, model=PatternNet()).report
    kills = left_by_each_kill(folder, lambda: fast.save(folder))
    reports = [Cascade.load(left, model=PatternNet()).report for left in kills]
    assert [report for report, _ in groupby(reports)] == [old, fast.report]
    assert stems(folder) == ["cascade.json", "notes.txt", "original", "step-0", "step-1"]


@pytest.mark.usefixtures("times")
@pytest.mark.parametrize(
    "build", [lambda: timm.create_model("test_resnet", num_classes=3), tiny_occamnet]
)
@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_steps_in_torch_load_from_a_blueprint_or_a_given_model(build, tmp_path):
    model = as_if_trained(build(), IMAGES)
    cascade = occamnets.speed_up(model, CALIBRATION, min_agreement=0.8, **IN_TORCH)
    cascade.save(tmp_path)
    assert_close(Cascade.load(tmp_path, model=build())(IMAGES), cascade(IMAGES))
    with pytest.raises(ValueError, match=r"do not fit|no module"):
        Cascade.load(tmp_path, model=PatternNet())
    if isinstance(model, occamnets.OccamNet):
        with pytest.raises(ValueError, match=r"model=\.\.\."):
            Cascade.load(tmp_path)
    else:
        assert_close(Cascade.load(tmp_path)(IMAGES), cascade(IMAGES))


def edit_description(change):
    def damage(folder):
        fields = json.loads((folder / "cascade.json").read_text())
        change(fields)
        (folder / "cascade.json").write_text(json.dumps(fields))

    return damage


def junk_with_its_checksum(folder):
    (folder / (name := f"step-0-{zlib.crc32(b'junk'):08x}.onnx")).write_bytes(b"junk")
    edit_description(lambda fields: fields.update(graphs=[name, fields["graphs"][1]]))(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("step*")).write_bytes(b"cut"), "checksum is wrong"),
        (lambda folder: next(folder.glob("original*")).write_bytes(b"cut"), "checksum is wrong"),
        (edit_description(lambda f: f.update(original="../a.onnx")), "not the name"),
        (lambda folder: next(folder.glob("step*.onnx")).unlink(), "Copy the whole folder"),
        (lambda folder: (folder / "cascade.json").unlink(), "has no cascade.json"),
        (edit_description(lambda f: f.update(format_version=2)), "newer occamnets"),
        (edit_description(lambda f: f.update(graphs=["../a.onnx"] * 2)), "not the name"),
        (edit_description(lambda f: f["report"]["steps"][0].update(threshold="x")), "damaged"),
        (edit_description(lambda f: f["report"]["steps"][0].update(temperature=0)), "damaged"),
        (edit_description(lambda f: f["report"].update(num_classes=7)), "7 classes. Restore"),
        (edit_description(lambda f: f["report"].update(image_shape=[3, 9, 9])), "images. Restore"),
        (junk_with_its_checksum, "A step is damaged.*Restore"),
    ],
)
def test_a_damaged_folder_is_named(fast, tmp_path, damage, message):
    fast.save(tmp_path)
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Cascade.load(tmp_path)


def edit_blueprint(fields):
    fields["model"]["blueprint"]["arguments"]["num_classes"] = 7


@pytest.mark.usefixtures("times")
@pytest.mark.parametrize("has_exits", [False, True])
def test_steps_in_torch_refuse_an_edited_description(has_exits, tmp_path):
    def refusal(damage):
        damage(folder := shutil.copytree(tmp_path / "saved", tmp_path / "e", dirs_exist_ok=True))
        with pytest.raises(ValueError, match=r"\.json is damaged.*Restore it") as raised:
            Cascade.load(folder)
        return str(raised.value)

    def edit_config(folder):
        (file,) = folder.glob("model-*/config.json")
        file.write_text(file.read_text().replace('"num_classes": 3', '"num_classes": 7'))

    model = timm.create_model("test_resnet", num_classes=3)
    model = as_if_trained(occamnets.wrap(model) if has_exits else model, IMAGES)
    occamnets.speed_up(model, CALIBRATION, min_agreement=0.8, **IN_TORCH).save(tmp_path / "saved")
    in_report = edit_description(lambda fields: fields["report"].update(num_classes=7))
    assert "num_classes is 7, and the saved model has 3" in refusal(in_report)
    assert "num_classes is 7" in refusal(edit_config)
    if not has_exits:  # earlier releases described it only in cascade.json
        next(tmp_path.glob("saved/model-*/config.json")).unlink()
        assert Cascade.load(tmp_path / "saved").num_classes == 3
        shutil.rmtree(tmp_path / "e")
        assert "num_classes is 7" in refusal(edit_description(edit_blueprint))
    assert "not a floating-point dtype" in refusal(
        edit_description(lambda f: f["model"].update(dtype="int8"))
    )


def run_file(file, batch):
    outputs = onnxruntime.InferenceSession(file).run(None, {"images": batch.numpy()})
    return occamnets.Prediction(*map(torch.from_numpy, outputs))


def test_one_file_resizes_and_routes_in_int8_without_torch(fast, tmp_path):
    occamnets.export_onnx(fast, file := tmp_path / "fast.onnx")
    for batch in (IMAGES, IMAGES[HARD], IMAGES[~HARD], IMAGES[:1]):
        assert_close(run_file(file, batch), fast(batch))

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(file, options)
    session.run(None, {"images": IMAGES.numpy()})
    profile = json.loads(Path(session.end_profiling()).read_text())
    events = [e["args"] for e in profile if e["name"].endswith("kernel_time")]
    convolutions = [e["output_type_shape"][0] for e in events if "Conv" in e.get("op_name", "")]
    assert convolutions == [{"uint8": [40, 15, 15, 6]}, {"uint8": [int(HARD.sum()), 31, 31, 6]}]

    script = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession('fast.onnx'); "
        "outputs = session.run(None, {'images': numpy.ones((5, 3, 32, 32), 'float32')}); "
        "print(outputs[0].shape, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "(5, 3) False\n"
    with pytest.raises(ValueError, match="Leave out example_input"):
        occamnets.export_onnx(fast, file, example_input=images(1, 48))


@pytest.mark.usefixtures("times")
def test_steps_in_torch_and_plain_models_export_too(tmp_path):
    cascade = occamnets.speed_up(PatternNet(), CALIBRATION, **IN_TORCH)
    occamnets.export_onnx(cascade, file := tmp_path / "model.onnx")
    assert_close(run_file(file, IMAGES), cascade(IMAGES), rtol=1e-4, atol=1e-4)
    occamnets.export_onnx(PatternNet(), file, example_input=IMAGES)
    assert_close(run_file(file, IMAGES).logits, PatternNet().eval()(IMAGES))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_gives_no_answer_for_a_pixel_that_is_not_finite(fast, value):
    spoilt = IMAGES.clone()
    spoilt[0, 0, 16, 16] = value
    logits = fast(spoilt).logits
    assert logits[0].isnan().all()
    assert_close(logits[1:], fast(IMAGES).logits[1:])


FORKING = """
import os, signal, sys, torch, occamnets
torch.set_num_threads(2)
fast = occamnets.load(sys.argv[1])
expected = fast(torch.ones(32, 3, 32, 32)).logits
if not os.fork():
    signal.alarm(60)
    sys.exit(not fast(torch.ones(32, 3, 32, 32)).logits.equal(expected))
sys.exit(bool(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_answers_and_ends(fast, tmp_path):
    occamnets.save(fast, tmp_path)
    assert subprocess.run([sys.executable, "-c", FORKING, tmp_path]).returncode == 0


@pytest.mark.parametrize("shut", [[], [1], [1, 2]])
def test_a_whole_occamnets_pass_gives_its_answer_and_runs_no_shut_exit(model, shut):
    model.thresholds[shut] = 2
    expected = model.eval()(BATCH)
    whole = StepModules(model, BATCH.shape[1:]).logits(Step(BATCH.shape[2], "float32", "torch"))
    assert_close(whole(BATCH), expected, atol=1e-4, rtol=1e-3)
    assert len(whole.segments) == 3 - len(shut)


def test_an_empty_batch_has_no_answers_and_counts_for_nothing(fast):
    logits, probability = fast.run_every_step(IMAGES[:0])
    assert (logits.shape, probability.shape) == ((0, 2, 3), (0, 2))
    empty = IMAGES[:0], LABELS[:0]
    assert evaluate(fast, [empty, (IMAGES, LABELS)]).images == 40
    with pytest.raises(ValueError, match="no images to evaluate"):
        evaluate(fast, [empty])


def test_steps_for_onnx_runtime_refuse_another_device(fast, tmp_path):
    fast.save(tmp_path)
    with pytest.raises(ValueError, match="on the CPU and not on cuda"):
        Cascade.load(tmp_path, device="cuda")
    loaded = Cascade.load(tmp_path, device="cpu")
    with pytest.raises(ValueError, match="on the CPU and not on meta"):
        loaded.to("meta")
    assert_close(loaded.cpu()(IMAGES), fast(IMAGES))


@pytest.mark.usefixtures("times")
@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_16_bits_that_were_chosen_on_a_gpu_are_float32_on_a_cpu(tmp_path):
    options = IN_TORCH | {"precisions": ["bfloat16"]}
    occamnets.speed_up(PatternNet(), CALIBRATION, **options).save(tmp_path)
    assert Cascade.load(tmp_path, model=PatternNet()).steps[0].precision == "bfloat16"
    edit_description(lambda fields: fields["report"].update(device="NVIDIA H100"))(tmp_path)
    loaded = Cascade.load(tmp_path, model=PatternNet())
    assert [step.precision for step in loaded.steps] == ["float32"] * 2
    found = loaded.run_every_step(IMAGES)[0][:, -1] * loaded.steps[-1].temperature
    assert_close(found, PatternNet().eval()(IMAGES))


@pytest.mark.usefixtures("times")
@pytest.mark.filterwarnings("ignore:.*not a stock")
def test_a_bfloat16_model_loads_where_kernels_round_otherwise(tmp_path):
    cascade = occamnets.speed_up(PatternNet().bfloat16(), CALIBRATION, **IN_TORCH)
    cascade.save(tmp_path)
    (file,) = tmp_path.glob("*/model.safetensors")
    state, signature = read_weights(file), read_signatures(file)[0]
    write_weights(file, state, signature * (1 + 2**-7))  # the last bit
    assert_close(Cascade.load(tmp_path, model=PatternNet())(IMAGES), cascade(IMAGES))
    write_weights(file, state, signature * 1.2)
    with pytest.raises(ValueError, match="computes something else"):
        Cascade.load(tmp_path, model=PatternNet())
