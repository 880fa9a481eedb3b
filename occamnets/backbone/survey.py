"""Find the places in a model where an exit can go."""

from __future__ import annotations

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from torch import Tensor, nn

from occamnets.backbone.copying import private_copy
from occamnets.backbone.dataflow import lineage, tensors_in
from occamnets.backbone.layout import Layout, Layouts, infer_layout
from occamnets.backbone.probe import PROBE_ROWS, Call, Recording, model_name, record, record_example

# A module with at most this share of the work is one block, and is not looked into.
_BLOCK_SHARE = 0.12
# A module with more than this share, or with three strides in it, only holds the stages.
_CONTAINER_SHARE = 0.8

_SEE_ENDPOINTS = "occamnets.endpoints(model) lists the choices."


@dataclass(frozen=True)
class Endpoint:
    """A module whose output an exit can read."""

    name: str
    channels: int
    stride: int
    cost: float
    """The share of the backbone's multiply-adds spent by the time it returns."""


@dataclass(frozen=True)
class Site:
    """An endpoint, with what it takes to cut there."""

    endpoint: Endpoint
    layouts: Layouts
    call: Call
    on_trunk: bool  # no other tensor goes past it

    @property
    def depth(self) -> int:
        return len(list(self.call.callers()))


def endpoints(model: nn.Module, example_input: Tensor | None = None) -> list[Endpoint]:
    """List the blocks of a model after which an exit can go, in the order in which they run.

    >>> import timm
    >>> [e.name for e in endpoints(timm.create_model("resnet18")) if e.stride == 8]
    ['layer2.0', 'layer2']

    `wrap` also accepts a module inside a block, if it runs once and gives a feature map.
    Only the shape of `example_input` is used.
    """
    return [site.endpoint for site in Survey(private_copy(model), example_input).blocks()]


class Survey:
    """Every module of a model that runs once and gives a feature map."""

    def __init__(self, model: nn.Module, example_input: Tensor | None) -> None:
        self.model = model
        self.recording = record_example(model, example_input)
        self._live_counts = self.recording.dataflow.live_counts()
        self._call_counts = Counter(call.name for call in self.recording.calls)
        # In a model that resizes its input, no map grows with the image.
        maps = self._feature_maps(self._record_larger()) or self._feature_maps(None)
        self._branching_calls = [
            call for call, layouts in maps.items() if sum(map(bool, layouts)) > 1
        ]
        self._macs = max([1, *(call.macs_after for call in maps)])
        self._sites = {call.name: self._site(call, layouts) for call, layouts in maps.items()}

    def blocks(self) -> list[Site]:
        """The sites between blocks, with one name for each place."""
        by_output: dict[object, Site] = {}
        for site in self._sites.values():
            *inner_callers, _ = site.call.callers()
            if not site.on_trunk and (inner_callers or self._unread_branches(site)):
                continue
            if any(self._share(caller) <= _BLOCK_SHARE for caller in inner_callers):
                continue
            output = tuple(site.call.outputs)
            twin = by_output.get(output)
            if twin is None or (site.call in twin.call.callers() and not self._is_container(site)):
                by_output[output] = site
        return list(by_output.values())

    def named(self, names: Sequence[str]) -> list[Site]:
        """The sites of these modules, or an error that says why one of them will not do."""
        if isinstance(names, str | int) or len(names) < 2:
            raise ValueError(
                f"An OccamNet needs a list of at least two exits, not {names!r}: the first only "
                f"serves training. {_SEE_ENDPOINTS}"
            )
        sites = [self._named(name) for name in names]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"The exit {name!r} is repeated. Name each exit once.")
        order = list(self._sites)
        if list(names) != (ordered := sorted(names, key=order.index)):
            raise ValueError(
                f"The exits {list(names)} are out of order. List them as they run: {ordered}."
            )
        for earlier, later in pairwise(sites):
            if earlier.call.outputs == later.call.outputs:
                raise ValueError(
                    f"{earlier.endpoint.name!r} and {later.endpoint.name!r} return the same "
                    "tensor. Keep one of them."
                )
        if branching := self._unread_branches(sites[-1]):
            raise ValueError(
                f"The last exit, {names[-1]!r}, reads only some branches of {branching!r}, so the "
                f"others would get no gradient. End at {branching!r}, or where they have joined."
            )
        return sites

    def _named(self, name: str) -> Site:
        if not isinstance(name, str):
            raise TypeError(f"Exits are module names such as 'layer2', not {type(name).__name__}.")
        if name in self._sites:
            return self._sites[name]
        owner, calls = model_name(self.model), self._call_counts[name]
        modules = dict(self.model.named_modules(remove_duplicate=False))
        first_name = next((n for n, m in modules.items() if m is modules.get(name)), None)
        if first_name is None:
            close = difflib.get_close_matches(name, self._sites, n=1)
            problem = f"{owner} has no module {name!r}."
            problem += f" Did you mean {close[0]!r}?" if close else ""
        elif first_name != name:
            problem = f"{name!r} is a second name for {first_name!r}. Use that one."
        elif calls == 0:
            problem = f"{owner} never calls {name!r} in eval mode. Name a module that runs."
        elif calls > 1:
            problem = (
                f"{owner} calls {name!r} more than once ({calls} times), so it marks no one "
                "place. Name the block that holds it."
            )
        else:
            problem = f"{name!r} does not give a feature map. Name a module before the classifier."
        raise ValueError(f"{problem} {_SEE_ENDPOINTS}")

    def _share(self, call: Call) -> float:
        return (call.macs_after - call.macs_before) / self._macs

    def _unread_branches(self, site: Site) -> str | None:
        """An earlier module with several outputs, one of which does not lead to this site."""
        earlier = [call for call in self._branching_calls if call.ends_at < site.call.ends_at]
        sources = lineage(site.call.outputs) if earlier else set()
        return next((call.name for call in earlier[::-1] if set(call.outputs) - sources), None)

    def _is_container(self, outer: Site) -> bool:
        """Such as `features`, whose output is better known as that of its last child."""
        strides = {
            s.endpoint.stride for s in self._sites.values() if outer.call in s.call.callers()
        }
        return self._share(outer.call) > _CONTAINER_SHARE or len(strides) >= 3

    def _is_classifier(self, call: Call) -> bool:
        """Whether this is part of a classifier that comes before the pooling."""
        if "pre_logits" in call.name.split("."):  # timm's name for a classifier's hidden layers
            return True
        module, outputs = self.model.get_submodule(call.name), tensors_in(self.recording.output)
        return (
            isinstance(module, nn.Conv2d)
            and module.kernel_size == (1, 1)
            and module.bias is not None
            and call.macs_after == self.recording.dataflow.macs
            and any(output.shape[1:] == (module.out_channels,) for output in outputs)
            and getattr(self.model, "num_classes", None) != 0
        )

    def _feature_maps(self, larger: Recording | None) -> dict[Call, Layouts]:
        larger_shapes = {call.name: call.shapes for call in larger.calls} if larger else {}
        image_size = self.recording.image_shape[1:]
        maps: dict[Call, Layouts] = {}
        previous: Layout | None = None
        for call in takewhile(lambda call: not self._is_classifier(call), self.recording.calls):
            if call.caller is None or self._call_counts[call.name] > 1 or not call.outputs:
                continue
            grown = dict(enumerate(larger_shapes.get(call.name, ())))
            layouts = tuple(
                infer_layout(shape, image_size, grown.get(i), previous)
                if shape[:1] == (PROBE_ROWS,)
                else None
                for i, shape in enumerate(call.shapes)
            )
            if any(layouts):
                maps[call] = layouts
                previous = next(filter(None, layouts))
        return maps

    def _record_larger(self) -> Recording | None:
        channels, height, width = self.recording.image_shape
        try:
            return record(self.model, (channels, height + 64, width + 64), rows=1)
        except Exception:  # the model takes one size only
            return None

    def _site(self, call: Call, layouts: Layouts) -> Site:
        image_size = self.recording.image_shape[1:]
        shapes = [
            layout.map_shape(shape, image_size)
            for shape, layout in zip(call.shapes, layouts, strict=True)
            if layout is not None
        ]
        endpoint = Endpoint(
            name=call.name,
            channels=sum(channels for channels, _, _ in shapes),
            stride=_stride(image_size[0], min(height for _, height, _ in shapes)),
            cost=call.macs_after / self._macs,
        )
        needed_later = sum(value.last_read_at > call.ends_at for value in set(call.outputs))
        on_trunk = self._live_counts[call.ends_at] == needed_later
        return Site(endpoint, layouts, call, on_trunk)


def _stride(image_height: int, map_height: int) -> int:
    """Exact where the map divides the image; else the power of two that padding has blurred."""
    if image_height % map_height == 0:
        return image_height // map_height
    return int(2 ** max(0, round(math.log2(image_height / map_height))))
