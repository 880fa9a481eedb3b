"""The model without exits, which routing is measured against."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets.backbone.stage import Carried
from occamnets.inference.batch import Readings
from occamnets.inference.engine import Engine, Options
from occamnets.inference.segment import Segment
from occamnets.inference.tuning import Tuned, inference_copy
from occamnets.model.net import OccamNet


class PlainHead(nn.Module):
    """The model's own classifier or, where `wrap` dropped that, pooling and a linear layer."""

    def __init__(self, model: OccamNet) -> None:
        super().__init__()
        self.weight = None
        if not model._cut.keeps_classifier:
            head: Any = model.exits[-1]
            self.weight = head.conv1.weight.new_ones(model.num_classes, head.conv1.in_channels)

    def predict(self, feature_map: Tensor, carried: Carried) -> Readings:
        if self.weight is None:
            return (carried[0],)
        return (F.linear(feature_map.mean(dim=(2, 3)), self.weight),)


def eager_plain(model: OccamNet, dtype: torch.dtype) -> Segment:
    """As its owner would run it, with none of our tuning."""
    untuned = inference_copy(model).to(dtype)
    return Segment(untuned.backbone, untuned._cut.eval, PlainHead(untuned))


def optimized_plain(tuned: Tuned, options: Options) -> Engine:
    """Has one step."""
    return Engine(tuned, {len(tuned.model.exits) - 1: PlainHead(tuned.model)}, options)
