"""Serving an `EarlyExit` or a `Cascade`: uint8 images, traces, and several processes."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import functional

from occamnets import EarlyExit
from occamnets.serve.pixels import Pixels
from tests.serve import BATCH, assert_answers_as
from tests.serve.patterns import patterns

MEAN, STD = (0.4, 0.5, 0.6), (0.1, 0.15, 0.2)


def as_uint8(images):
    mean, std = (torch.tensor(each)[:, None, None] for each in (MEAN, STD))
    return (255 * (images * std + mean)).round().clamp(0, 255).byte()


def normalised(pixels):
    return functional.normalize(pixels / 255, MEAN, STD)


def test_uint8_images_get_the_answers_of_normalised_ones(model):
    pixels = as_uint8(BATCH)
    with pytest.raises(TypeError, match="accept_uint8"):
        EarlyExit(model)(pixels)
    router = EarlyExit(model).accept_uint8(MEAN, STD).warm_up(pixels)
    as_decoded = pixels.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    results = [router(pixels), router(as_decoded), router(normalised(pixels))]
    results += [*router.stream([pixels, (pixels, None)])]
    results += [pickle.loads(pickle.dumps(router))(pixels), router.float()(pixels)]
    for result in results:
        assert_answers_as(model, normalised(pixels), result, atol=1e-4, rtol=1e-4)
    assert router(pixels[:0]).logits.shape == (0, 5)
    assert router.bfloat16()(pixels).logits.dtype == torch.bfloat16


def test_a_cascade_crops_uint8_images_to_its_own_size_and_audits_them(fast):
    fast, pixels = copy.deepcopy(fast).accept_uint8(MEAN, STD), as_uint8(patterns(20, seed=1)[0])
    fast.audit.share, wide = 1, functional.pad(pixels, [7, 0])
    for result in (fast(wide), *fast.stream([wide])):
        assert_close(result, fast(normalised(pixels)), atol=1e-4, rtol=1e-4)
    assert fast.audit.checked > 0


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_crop_and_the_resize_match_pillows(interpolation):
    photo = Image.fromarray(np.random.default_rng(0).integers(40, 216, (64, 80, 3), np.uint8))
    resample = Image.Resampling[interpolation.upper()]
    expected = functional.pil_to_tensor(photo.crop((16, 8, 64, 56)).resize((20, 20), resample))
    pixels = Pixels.of([0] * 3, [1] * 3, 20, 0.75, interpolation)
    prepared = pixels(functional.pil_to_tensor(photo)[None], torch.float32)[0]
    assert_close(255 * prepared, expected.float(), atol=1.1, rtol=0)  # Pillow rounds twice


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": (123.7, 116.3, 103.5)}, "pixels from 0 to 1"),
        ({"std": (0.2, 0, 0.2)}, "std is not 0"),
        ({"std": (0.2, 0.2)}, "for each channel"),
        ({"size": (3, 32, 32)}, "height, width"),
        ({"crop_share": 0.875}, "needs a size"),
        ({"interpolation": "lanczos"}, "'bilinear' or 'bicubic'"),
        ({}, r"permute\(0, 3, 1, 2\)"),
    ],
)
def test_what_cannot_be_prepared_is_named(model, arguments, message):
    router, channels_last = EarlyExit(model), as_uint8(BATCH).permute(0, 2, 3, 1)
    with pytest.raises(ValueError, match=message):
        router.accept_uint8(**{"mean": MEAN, "std": STD} | arguments)(channels_last)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_would_freeze_one_route_and_is_refused(model, fast):
    for router, batch in ((EarlyExit(model), BATCH), (fast, patterns(4)[0])):
        for traced in (router, torch.nn.Sequential(router)):
            with pytest.raises(RuntimeError, match=r"cannot be traced.*export_onnx"):
                torch.jit.trace(traced, batch)
        with pytest.raises(RuntimeError, match="export_onnx"):
            torch.export.export(router, (batch,))


def test_audits_from_several_processes_add_up(fast):
    batch, (whole, first, second) = patterns(30, seed=1)[0], (copy.deepcopy(fast) for _ in range(3))
    for cascade, rows in ((whole, batch), (first, batch[:11]), (second, batch[11:])):
        cascade.audit.share = 1
        cascade(rows)
    first.audit.add(pickle.loads(pickle.dumps(second.audit)))
    assert first.audit.to_dict() == whole.audit.to_dict()
    assert 0 < first.audit.checked < first.audit.images == 30


def test_a_router_stands_where_a_classifier_stood(model, fast):
    for router, batch in ((EarlyExit(model), BATCH), (copy.deepcopy(fast), patterns(4)[0])):
        classifier = router.as_classifier().to("cpu").eval()
        for rows in (batch, batch[:1], batch[:0]):
            assert_close(classifier(rows), router(rows).logits)
