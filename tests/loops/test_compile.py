import copy

import pytest
import torch
from torch.testing import assert_close

import occamnets
from tests.helpers import images, labels, spread_over_exits, stock, tiny_resnet, train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def loss_of(model, criterion, batch, target):
    return criterion(model(batch), target)


def assert_compiles(model, backend, sizes):
    twin, criterion = copy.deepcopy(model), occamnets.OccamLoss(label_smoothing=0.1)
    compiled = torch.compile(loss_of, fullgraph=True, backend=backend)
    for size in sizes:
        arguments = (criterion, images(*size), labels(size[0]))
        loss, expected = compiled(twin, *arguments), loss_of(model, *arguments)
        assert_close(loss, expected)
        assert_close(
            torch.autograd.grad(loss, list(twin.parameters())),
            torch.autograd.grad(expected, list(model.parameters())),
            rtol=1e-3,
            atol=1e-4,
        )
        assert_close(twin.exit_policy.mistakes, model.exit_policy.mistakes)
        assert twin.exit_policy.steps == model.exit_policy.steps > 0


def test_forward_and_loss_compile_whole_with_inductor():
    model = occamnets.wrap(tiny_resnet(), ["maxpool", "layer1"], example_input=images(1))
    assert_compiles(model, "inductor", [(8, 32)])


def test_a_compiled_model_trains_with_an_eager_loss(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    train(compiled, occamnets.OccamLoss(), steps=50)
    assert model.thresholds[1:3].min() < 1


def test_the_batch_and_image_size_may_change(model):
    assert_compiles(model, "eager", [(8, 48), (6, 64, 40), (1, 64)])


def test_tokens_and_checkpointing_compile_whole():
    model = occamnets.wrap(stock("test_vit", img_size=64))
    model.set_grad_checkpointing()
    assert_compiles(model, "aot_eager", [(4, 64)])


def test_eval_forward_exports_with_a_dynamic_batch_and_routes(model):
    batch = images(9)
    spread_over_exits(model, batch)
    program = torch.export.export(
        model, (batch[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert_close(program.module()(batch), model(batch))


def test_a_frozen_models_output_is_read_in_compiled_code():
    model = occamnets.wrap(tiny_resnet(), ["conv1", "maxpool"], example_input=images(1))

    def step(batch):
        output = model(batch)
        return torch.max(output, 1)[1], output.argmax(1), output.softmax(1), output.logits

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    model.freeze_backbone()
    *read, logits = compiled(images())
    assert_close(read, [logits.argmax(1), logits.argmax(1), logits.softmax(1)])
