"""The last exit of a refitted OccamNet reads each channel's deviation as well as its mean."""

import onnxruntime
import pytest
import torch

import occamnets
from occamnets import debias
from occamnets.model.head import DeviationHead
from occamnets.model.wrap import use_linear_heads
from tests.debias.layered import TRAINING, accuracy, wrapped
from tests.helpers import images, stock


@pytest.mark.filterwarnings("ignore:1 of the model")
def test_it_tells_classes_whose_means_are_the_same():
    labels = torch.arange(60) % 2
    batch = 10 + 0.1 * torch.randn(60, *TRAINING[0].shape[1:])
    batch[:, 0, :, :16] += labels[:, None, None]
    batch[:, 0, :, 16:] -= labels[:, None, None]
    scores = []
    for model in (wrapped(), wrapped(keep_head=True)):
        debias.refit(model, [(batch[:30], labels[:30])], strength=0)
        scores.append(accuracy(model, (batch[30:], labels[30:])))
    assert scores[0] == 1
    assert scores[1] < 0.8


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("size", [1, 5])
def test_serving_and_class_maps_give_its_logits_and_a_dead_channel_does_no_harm(dtype, size):
    head, maps = DeviationHead(4, 3).to(dtype), torch.rand(2, 4, size, size, dtype=dtype)
    maps[:, 0] = 0
    statistics = torch.cat([maps.mean(dim=(2, 3)), maps.std(dim=(2, 3), correction=0)], dim=1)
    output, tolerance = head(maps.requires_grad_()), 2e-3 if dtype == torch.float16 else 1e-5
    from_cells = head.classifier(output.features.movedim(1, -1)).mean(dim=(1, 2))
    for logits in (output.logits, head.predict(maps, ())[0], from_cells):
        torch.testing.assert_close(logits, head.classifier(statistics), atol=tolerance, rtol=0)
    output.logits.sum().backward()
    assert maps.grad.isfinite().all()


@pytest.mark.parametrize("deviations", [True, False])
def test_linear_heads_of_both_kinds_are_saved_and_exported(deviations, tmp_path):
    batch = images(3, 64)
    model = occamnets.wrap(stock("test_resnet"), example_input=batch).eval()
    use_linear_heads(model, deviations)
    model.thresholds[:-1] = 2
    occamnets.save(model, tmp_path)
    occamnets.export_onnx(occamnets.load(tmp_path), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = session.run(["logits"], {session.get_inputs()[0].name: batch.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(logits), model(batch), atol=1e-4, rtol=0)
