import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn

import occamnets
from occamnets.backends.int8 import Grid, Layer, Quantizer
from occamnets.backends.onnx_graph import Session, export_module
from tests.helpers import images
from tests.serve.patterns import patterns

BATCH = images(48, 32)


def exported(model, batch=BATCH):
    with torch.no_grad():
        return export_module(model.eval(), [batch]), model(batch)


def error(graph, expected, batch=BATCH):
    (found,) = Session(graph.SerializeToString()).run(batch)
    return float((found - expected).norm() / expected.norm())


def operators(graph, folder):
    """Those that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return [node.op_type for node in onnx.load(folder / "run.onnx").graph.node]


def test_a_resnet_stays_in_integers_from_its_first_layer_to_its_last_block(tmp_path):
    graph, expected = exported(timm.create_model("test_resnet", zero_init_last=False))
    quantized = Quantizer(graph, BATCH).quantized()
    onnx.checker.check_model(quantized, full_check=True)
    assert error(quantized, expected) < 0.03
    assert quantized.ByteSize() < graph.ByteSize()
    run = operators(quantized, tmp_path)
    assert (run.count("QLinearConv"), run.count("QLinearAdd")) == (15, 3)
    assert run.count("QuantizeLinear") == 1


def test_a_transformers_linear_layers_are_in_integers_and_its_sums_in_float(tmp_path):
    model = timm.create_model("test_vit", img_size=32, depth=1)
    graph, expected = exported(model)
    quantized = Quantizer(graph, BATCH).quantized()
    assert error(quantized, expected) < 0.05
    run = operators(quantized, tmp_path)
    assert run.count("MatMulIntegerToFloat") == 4
    assert not {"QLinearAdd", "Erf"} & set(run)


def test_hidden_linear_layers_uneven_padding_and_dead_channels():
    model = nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 2)),
        nn.Conv2d(3, 6, 3, stride=2, dilation=2, groups=3),
        nn.ReLU6(),
        nn.Flatten(),
        nn.Linear(6 * 15 * 15, 8),
        nn.ReLU(),
        nn.Linear(8, 3),
    )
    with torch.no_grad():
        model[1].weight[0], model[1].weight[1], model[1].bias[:2] = 0, 1e-10, 2
    graph, expected = exported(model)
    assert error(Quantizer(graph, BATCH).quantized(), expected) < 0.03


def test_the_bias_makes_up_for_the_shift_that_rounded_weights_cause(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 5), nn.AvgPool2d(28), nn.Flatten(), nn.Linear(4, 4))
    with torch.no_grad():
        model[0].weight.fill_(0.007)[:, 0, 0, 0] = 1  # so that all the others round to 0
    batch = 1 + 0.1 * BATCH
    graph, expected = exported(model, batch)
    assert error(Quantizer(graph, batch).quantized(), expected, batch) < 0.01
    monkeypatch.setattr(Layer, "_mean_output", lambda *_: 0)
    assert error(Quantizer(graph, batch).quantized(), expected, batch) > 0.1


def test_a_grid_clips_rare_large_values_and_keeps_common_ones():
    values = torch.tensor([0.5, 1, 2.55]).double()
    rare, common = (Grid.fitting(values, values.new_tensor([1e7, 1e7, n])) for n in (1, 1e5))
    assert (rare.step, common.step) == pytest.approx((0.004, 0.01))


def with_an_outlier():
    """It passes each colour on. Between layers 2 and 3, an unused channel is 1,000 times larger."""
    layers = [nn.Conv2d(3 if i == 0 else 4, 4, 1) for i in range(8)]
    last = nn.Linear(4, 3, bias=False)
    with torch.no_grad():
        for layer in layers:
            nn.init.dirac_(layer.weight)
            layer.bias.zero_()
        layers[2].bias[3], layers[3].weight[3] = 1000, 0
        last.weight.copy_(5 * torch.eye(3, 4))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last)


@pytest.mark.usefixtures("times")
def test_the_sensitive_layers_stay_in_float_where_plain_int8_is_useless():
    batches = patterns(300, hard_share=0)[0].split(32)
    fast = occamnets.speed_up(with_an_outlier(), batches, sizes=[])
    assert list(map(str, fast.steps)) == ["int8 at 32 px, 2 layer(s) in float"]
    assert fast.report.cascade.agreement == 1
    assert fast.report.plain_int8.agreement < 0.6


def test_one_logit_shows_the_sensitive_layers_too():
    model, batch = with_an_outlier(), patterns(32, hard_share=0)[0]
    model[-1].weight = nn.Parameter(-model[-1].weight[:2].diff(dim=0))
    assert Quantizer(exported(model, batch)[0], batch).sensitive_layers() == [2, 3]
