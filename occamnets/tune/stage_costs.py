"""Time an OccamNet's stages and heads apart, and the same model without its exits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import gate_probability
from occamnets._common.copying import Tuned
from occamnets._common.probe import probing
from occamnets.backbone.stage import Carried
from occamnets.backends.pytorch import Options
from occamnets.backends.segments import Segment
from occamnets.backends.step import TORCH, Batch, Readings, Runner, Work
from occamnets.model.net import OccamNet
from occamnets.risk.thresholds import SHARES, Costs
from occamnets.serve.engine import Engine
from occamnets.serve.routers import exit_engine, exit_steps
from occamnets.tune.measure import mean_seconds, row_counts, time_in_turn

_REPEATS = 5


@torch.inference_mode()
def stage_costs(tuned: Tuned[OccamNet], options: Options, images: Tensor, progress: bool) -> Costs:
    """The times of each stage and each head, for batches as large as `images`."""
    model, last = tuned.model, len(tuned.model.exits) - 1
    # Some head must read the last stage, or a compiler would drop it.
    bare = with_heads(tuned, {**dict.fromkeys(range(1, last)), last: _Pooled()}, options)
    counts = row_counts(len(images))
    runs: dict[Any, Callable[[], object]] = {}
    batch, after = bare.enter(images), None
    for stage in bare.steps:
        exit, before, batch = stage.number, batch, stage(batch)[1]
        at_head = _at_head(Segment(model, after, exit, _FeatureMap(), tuned.channels_last), before)
        head, after = _head_runner(bare, model.exits[exit], at_head), exit
        for rows in counts if exit > 1 else counts[-1:]:
            survivors = batch.resized(rows) if exit < last else None
            runs["stage", exit, rows] = partial(stage, before.resized(rows))
            runs["head", exit, rows] = partial(
                _run_and_route, head, at_head.resized(rows), survivors
            )
    runs["plain"] = partial(_head_runner(bare, PlainHead(model), at_head), at_head)
    seconds = time_in_turn(runs, bare.device, warmup=1, repeats=_REPEATS, progress=progress)

    def table(kind: str) -> Tensor:
        rows = [torch.zeros_like(SHARES)]  # exit 0's stage is timed with exit 1's
        for exit in range(1, last + 1):
            timed = [count for count in counts if (kind, exit, count) in seconds]
            rows.append(mean_seconds(timed, [seconds[kind, exit, count] for count in timed]))
        return torch.stack(rows)

    stages = table("stage")
    return Costs(stages, table("head"), float(stages[:, -1].sum()) + seconds["plain"])


def with_heads(
    tuned: Tuned[OccamNet], heads: dict[int, nn.Module | None], options: Options
) -> Engine:
    """An engine with a step for each of these exits, which ends in the given head or in none."""
    steps = exit_steps(tuned.model, tuned.model.thresholds.tolist(), heads)
    untempered = {exit: replace(step, temperature=1.0) for exit, step in steps.items()}
    return exit_engine(tuned, untempered, options, heads)


class PlainHead(nn.Module):
    """The model's own classifier or, where `wrap` dropped that, pooling and a linear layer."""

    def __init__(self, model: OccamNet) -> None:
        super().__init__()
        self.weight, self.layer = None, model.moved_layer or nn.Identity()
        if not model.cut.keeps_classifier:
            head: Any = model.exits[-1]
            self.weight = next(head.parameters()).new_ones(model.num_classes, head.widths[0])

    def predict(self, feature_map: Tensor, carried: Carried) -> Readings:
        if self.weight is None:
            return (self.layer(carried[0]),)
        return (F.linear(feature_map.mean(dim=(2, 3)), self.weight),)


class _FeatureMap(nn.Module):
    def predict(self, feature_map: Tensor, carried: Any) -> Readings:
        return (feature_map,)


class _Pooled(nn.Module):
    def predict(self, feature_map: Tensor, carried: Any) -> Readings:
        return (feature_map.mean(dim=(2, 3)),)


class _HeadAlone(nn.Module):
    """Takes a batch that carries a feature map, and then what its stage carried."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        feature_map, carried = batch.carried
        return self.head.predict(feature_map, carried), batch.emptied()


def _run_and_route(work: Work, batch: Batch, after: Batch | None) -> None:
    """Run `work` and, unless `after` is None, read its gate and gather half of those rows."""
    (_, gate_logit), _ = work(batch)
    if after is not None:
        gate_probability(gate_logit).cpu()
        after.take(torch.arange(0, after.rows, 2))


def _at_head(segment: Segment, batch: Batch) -> Batch:
    """Make an input for timing the segment's head, by repeating one row."""
    (feature_map,), after = segment(batch.resized(1))
    row = after._replace(carried=(feature_map, after.carried), kind=("rows", after.kind))
    return row.resized(batch.rows)


def _head_runner(engine: Engine, head: nn.Module, batch: Batch) -> Runner:
    with probing(head):
        row = batch.take(torch.tensor([0]))
        backend: Any = engine.backends[TORCH]
        runner, _ = backend.runner(_HeadAlone(head), row, first=False)
    if engine.options.compile:
        runner.compile_for(batch)
    return runner
