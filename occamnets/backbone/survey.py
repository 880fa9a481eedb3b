"""Find the places in a model where an exit can go, and choose the default ones."""

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.copying import deep_copy, unwrapped
from occamnets._common.probe import (
    PROBE_ROWS,
    Call,
    Recording,
    lineage,
    model_name,
    record,
    record_example,
    tensors_in,
)
from occamnets.backbone.stage import Cut, Layout, Layouts, feature_map, infer_layout

# A module with at most this share of the work is one block, and is not looked into.
_BLOCK_SHARE = 0.12
# A module with more than this share, or with three strides in it, only holds the stages.
_CONTAINER_SHARE = 0.8

_SEE_ENDPOINTS = "occamnets.endpoints(model) lists the choices."

_COUNT = 4
_MIN_STRIDE = 4  # on a finer map, a head costs as much as a stage
_MIN_COST_GAP = 0.03
# The ends of the resolution stages are kept if they come no later than this.
_LATEST_COSTS = (0.45, 0.7, 0.97, 1.0)


@dataclass(frozen=True)
class Endpoint:
    """A module whose output an exit can read, as `endpoints` lists it.

    Attributes:
        name: The module's name, to pass in `wrap(exits=...)`.
        channels: The number of channels in its feature map.
        stride: How many times smaller than the image that map is, along each side.
        cost: The share of the backbone's multiply-adds that are done when the module returns.
    """

    name: str
    channels: int
    stride: int
    cost: float


@dataclass(frozen=True)
class Site:
    """An endpoint, with what it takes to cut there."""

    endpoint: Endpoint
    layouts: Layouts
    call: Call
    on_trunk: bool  # no other tensor goes past it
    map_size: tuple[int, int]

    @property
    def depth(self) -> int:
        return len(list(self.call.callers()))


def endpoints(model: nn.Module, example_input: Tensor | None = None) -> list[Endpoint]:
    """List the blocks of a model after which an exit can go, in the order in which they run.

    Examples:
        >>> import timm
        >>> [e.name for e in endpoints(timm.create_model("resnet18")) if e.stride == 8]
        ['layer2.0', 'layer2']

    `wrap` also accepts a module inside a block, if it runs once and gives a feature map.

    Args:
        model: An image classifier.
        example_input: A batch that the model accepts, if its image size cannot be guessed. Only its
            shape is used.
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
        self.macs = max([1, *(call.macs_after for call in maps)])
        self._sites = {call.name: self._site(call, layouts) for call, layouts in maps.items()}

    @property
    def name(self) -> str:
        return model_name(self.model)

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
                f"An OccamNet needs a list of at least two exits, not {names!r}: the first is used "
                f"only in training. {_SEE_ENDPOINTS}"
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
        owner, calls = self.name, self._call_counts[name]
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
                f"{owner} calls {name!r} more than once ({calls} times), so it does not mark a "
                "single place. Name the block that holds it."
            )
        else:
            problem = f"{name!r} does not give a feature map. Name a module before the classifier."
        raise ValueError(f"{problem} {_SEE_ENDPOINTS}")

    def _share(self, call: Call) -> float:
        return (call.macs_after - call.macs_before) / self.macs

    def _unread_branches(self, site: Site) -> str | None:
        """An earlier module with several outputs, one of which does not lead to this site."""
        earlier = [call for call in self._branching_calls if call.ends_at < site.call.ends_at]
        sources = lineage(site.call.outputs) if earlier else set()
        return next((call.name for call in earlier[::-1] if set(call.outputs) - sources), None)

    def _is_container(self, outer: Site) -> bool:
        """Whether a module only holds stages, as `features` does, so its last child names it."""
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
        outputs = [torch.empty(shape, device="meta") for shape in call.shapes]
        _, channels, height, width = feature_map(outputs, layouts, image_size).shape
        stride, cost = _stride(image_size[0], height), call.macs_after / self.macs
        needed_later = sum(value.last_read_at > call.ends_at for value in set(call.outputs))
        on_trunk = self._live_counts[call.ends_at] == needed_later
        return Site(
            Endpoint(call.name, channels, stride, cost), layouts, call, on_trunk, (height, width)
        )


def _stride(image_height: int, map_height: int) -> int:
    """The ratio of the heights, or the nearest power of two where padding makes it uneven."""
    if image_height % map_height == 0:
        return image_height // map_height
    return int(2 ** max(0, round(math.log2(image_height / map_height))))


def default_sites(survey: Survey) -> list[Site]:
    """Up to four sites: the ends of the last stages or, if those are lopsided, by cost."""
    blocks = [site for site in survey.blocks() if site.endpoint.cost > 0]
    trunk = [site for site in blocks if site.on_trunk]
    if trunk and trunk[-1].endpoint.cost < blocks[-1].endpoint.cost:  # drop none of the work
        trunk.append(blocks[-1])
    for candidates in (trunk, blocks):
        for choose in (_stage_ends, _evenly_by_cost):
            if _well_spread(sites := choose(_one_per_cost(candidates))):
                return sites
    if len(sites) < 2:
        raise ValueError(
            f"{survey.name} has fewer than two blocks that run one after the other and give a "
            "feature map, so there is nowhere to cut it by default. Name the exits, or group its "
            "layers into modules."
        )
    return sites


def _one_per_cost(sites: list[Site]) -> list[Site]:
    """Keep one site for each convolution: the last of those after it that precedes pooling."""
    kept: list[Site] = []
    for site in sites:
        if not kept or site.endpoint.cost > kept[-1].endpoint.cost:
            kept.append(site)
        elif site.endpoint.stride == kept[-1].endpoint.stride and site.depth <= kept[-1].depth:
            kept[-1] = site
    return kept


def _stage_ends(sites: list[Site]) -> list[Site]:
    ends = [a for a, b in pairwise(sites) if _MIN_STRIDE <= a.endpoint.stride < b.endpoint.stride]
    return (ends + sites[-1:])[-_COUNT:]


def _evenly_by_cost(sites: list[Site]) -> list[Site]:
    chosen = sites[-1:]
    for position in range(_COUNT - 1, 0, -1):
        earlier = [
            site for site in sites if site.endpoint.cost <= chosen[0].endpoint.cost - _MIN_COST_GAP
        ]
        if earlier:
            # Leave a site for each of the cuts that come before this one.
            room = earlier[position - 1 :] or earlier[-1:]
            chosen.insert(0, _nearest(room, cost=position / _COUNT))
    return chosen


def _nearest(sites: list[Site], cost: float) -> Site:
    def distance(site: Site) -> float:
        too_fine = site.endpoint.stride < _MIN_STRIDE
        return abs(site.endpoint.cost - cost) + 0.15 * too_fine + 0.05 * site.depth

    return min(sites, key=distance)


def _well_spread(sites: list[Site]) -> bool:
    costs = [site.endpoint.cost for site in sites]
    return (
        len(costs) == _COUNT
        and all(cost <= latest for cost, latest in zip(costs, _LATEST_COSTS, strict=True))
        and all(later - earlier >= _MIN_COST_GAP for earlier, later in pairwise(costs))
    )


def is_trained(model: nn.Module) -> bool:
    """Whether half of the layers have moved from where an initialiser puts them.

    Norm layers tell best, since their scales start equal. Without any, the biases tell.
    """
    layers: list[Any] = [m for m in model.modules() if _has_values(m._parameters.get("weight"))]
    moved = [_varies(layer.weight) for layer in layers if layer.weight.ndim == 1] or [
        _varies(layer.bias) and bool(exceeds_torchs_start(layer.weight))
        for layer in layers
        if _has_values(layer._parameters.get("bias"))
    ]
    return 2 * sum(moved) >= max(len(moved), 1)


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_meta and tensor.numel() > 1


def _varies(tensor: Tensor) -> bool:
    return bool(tensor.min() < tensor.max())


def exceeds_torchs_start(weight: Tensor) -> Tensor:
    """Whether a weight has left torch's initial range, which is within 1 / sqrt(inputs)."""
    return weight.abs().max() > 1.01 * weight[0].numel() ** -0.5


def private_copy(model: nn.Module) -> nn.Module:
    """Copy a model that is to be cut, or raise if it is compiled, parallelised or wrapped."""
    if unwrapped(model) is not model or any(
        hasattr(module, "_orig_mod") or isinstance(module, torch.jit.ScriptModule)
        for module in model.modules()
    ):
        raise TypeError(
            "This model is compiled, scripted or parallelised, which hides its modules. "
            "Pass the plain model, and compile or parallelise the result."
        )
    if any(isinstance(getattr(module, "cut", None), Cut) for module in model.modules()):
        raise ValueError(
            "This model is already wrapped. Pass the original model, and wrap it once."
        )
    return deep_copy(model)
