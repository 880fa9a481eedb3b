from collections import defaultdict

import torch
from torch import nn
from torch.testing import assert_close

from occamnets._common.answers import choose_exits
from tests.helpers import LAYERS, images

BATCH = images(12)


def graph_count(router):
    return len(router.engine.backends["torch"].graphs)


def watched(model, build):
    """A router, and the row counts that each of its layers is then called with."""
    rows = defaultdict(list)
    for name in LAYERS:
        model.backbone.get_submodule(name).register_forward_pre_hook(
            lambda module, args, name=name: rows[name].append(len(args[0]))
        )
    router = build(model)
    rows.clear()
    return router, rows


@torch.no_grad()
def assert_answers_as(model, batch, prediction, **tolerances):
    output = model.forward_exits(batch)
    exits = choose_exits(output.gate_logits, model.thresholds)
    assert_close(prediction.exit, exits)
    assert_close(prediction.logits, output.logits, **tolerances)
    gates = output.gate_logits.gather(1, exits[:, None])[:, 0].sigmoid().float()
    assert_close(prediction.gate_probability, gates, rtol=0, atol=5e-3)


class CarriesEverything(nn.Module):
    """The images, the batch size and a shared tensor all cross its cuts."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.scale, self.last = nn.Parameter(torch.rand(3, 1, 1)), nn.Conv2d(3, 3, 1)

    def forward(self, images):
        rows, scale = images.shape[0], self.scale.exp()
        x = self.third(self.second(self.first(images).relu()).relu() + images)
        x = x.reshape(rows, 3, -1).softmax(dim=1).reshape(x.shape)
        return self.last(x * scale + images)
