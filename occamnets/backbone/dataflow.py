"""Watch one forward pass, operator by operator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from occamnets._common.modules import logits_of

aten = torch.ops.aten


def _linear_flops(input: Tensor, weight: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * out_val.numel() * weight.shape[-1]


# torch's counter knows CUDA's fused attention alone, and only the products that `linear` comes to.
# On Apple's MPS that is an operator of its own.
_ATTENTION = flop_registry[aten._scaled_dot_product_flash_attention]
_FLOPS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: _ATTENTION,
    aten._scaled_dot_product_attention_math_for_mps: _ATTENTION,
    aten.linear: _linear_flops,
}


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def answers_in(output: Any) -> list[Any]:
    """Of a model's output, the part that is named `logits`, or else every part."""
    unnamed = isinstance(output, tuple | list) and not hasattr(output, "logits")
    named = None if unnamed else logits_of(output)
    return [leaf for leaf in tree_leaves(output if named is None else named) if leaf is not None]


@dataclass(eq=False)
class Value:
    """A tensor computed from the images. An in-place operator makes a new value."""

    made_at: int
    nbytes: int
    made_from: list[Value] = field(repr=False)
    made_by: Any = None  # the operator
    last_read_at: int = 0
    reads: int = 0


def lineage(values: list[Value]) -> set[Value]:
    """These values, and all that they were computed from."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.made_from
    return found


class Dataflow(TorchDispatchMode):
    """Counts multiply-adds, and records when each value is made and read."""

    def __init__(self, images: Any) -> None:
        super().__init__()
        self.step = 0
        self.macs = 0
        self.values: list[Value] = []
        self._current = WeakIdKeyDictionary()
        self._track(images, made_from=[])

    def values_in(self, nested: Any) -> list[Value]:
        return [self._current[tensor] for tensor in tensors_in(nested) if tensor in self._current]

    def live_counts(self) -> list[int]:
        """For each step, how many of the values made by then are read later."""
        changes = [0] * (self.step + 1)
        for value in self.values:
            if value.reads:
                changes[value.made_at] += 1
                changes[value.last_read_at] -= 1
        return list(accumulate(changes))

    def last_operators(self, nested: Any, after: int) -> Iterator[Any]:
        """Those that made these tensors from one value each, back to a layer or to a step."""
        for value in self.values_in(nested):
            while value.made_at > after and value.made_by not in _FLOPS:
                if len(value.made_from) > 1:
                    break
                yield value.made_by
                (value,) = value.made_from

    def _track(self, nested: Any, made_from: list[Value], made_by: Any = None) -> None:
        for tensor in tensors_in(nested):
            self._current[tensor] = value = Value(self.step, tensor.nbytes, made_from, made_by)
            self.values.append(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        self.step += 1
        read = self.values_in((args, kwargs))
        for value in read:
            value.last_read_at = self.step
            value.reads += 1
        operator = func.overloadpacket
        if read:
            self._track(output, read, operator)
        if count_flops := _FLOPS.get(operator):
            self.macs += count_flops(*args, **kwargs, out_val=output) // 2
        return output
