"""Trace just enough of a model to cut it, and turn the trace into one function for each stage."""

import importlib
import linecache
import operator
import pickle
import random
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from timm.models import get_notrace_functions
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

from occamnets._common.probe import Recording, answers_in, tensors_in

# While it traces, fx patches nn.Module for the whole process.
_ONE_TRACE_AT_A_TIME = threading.Lock()


def mark_cut(output: Any) -> None:
    """Mark the place in a trace where an endpoint has just returned `output`."""


def detached(value: Any) -> Any:
    """Detach a result that the model computed under `torch.no_grad()`. Traces call this."""
    return tree_map_only(Tensor, Tensor.detach, value) if tensors_in(value) else value


class _Images(fx.Proxy):
    """Lets a forward check that it was given a batch."""

    ndim = 4

    def dim(self) -> int:
        return self.ndim


class _LastCut(Exception):
    """Ends a trace."""


class CutTracer(fx.Tracer):
    """Traces the `entered` modules up to the last of `names`, or on to the logits."""

    proxy_buffer_attributes = True

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        entered: Collection[nn.Module],
        recording: Recording,
        to_the_end: bool,
    ) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self._reached: list[str] = []
        self._constants: dict[str, Tensor] = {}
        self._model = model
        self._cuts = list(names)
        self._to_the_end = to_the_end
        self._entered = entered
        self._names = {module: name for name, module in model.named_modules()}
        calls, self._channels = recording.calls, recording.image_shape[0]
        counts = Counter(call.name for call in calls)
        self._nestings = {call.name: call.nesting for call in calls if counts[call.name] == 1}
        self._autocast_depth = _autocast_depth()
        self._thread = threading.get_ident()

    def run(self) -> fx.Graph:
        """Trace the model, and return the graph without its unused nodes."""
        model = self._model
        with _ONE_TRACE_AT_A_TIME, torch.enable_grad(), _no_side_effects(model), suppress(_LastCut):
            self.trace(model)
        if self._reached != self._cuts:
            raise ValueError(f"its forward reaches {self._reached}, not {self._cuts}")
        for node in reversed(self.graph.nodes):
            if not node.users and not _has_effect(model, node):
                self.graph.erase_node(node)
        for name, constant in self._constants.items():
            model.register_buffer(name, constant, persistent=False)  # so that `.to()` moves it
        return self.graph

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        def forward(model: nn.Module, images: Any) -> None:
            # Arguments after the images keep their defaults. Any aux outputs follow the logits.
            logits = answers_in(root_fn(model, images))[:1]
            self.create_proxy("call_function", mark_cut, tuple(logits), {})

        images = _Images(self.create_node("placeholder", "images", (), {}), self)
        return forward, [self.root, images]

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if _autocast_depth() != self._autocast_depth:
            raise ValueError("a trace would lose its torch.autocast block")
        if not torch._C._is_fwd_grad_enabled():  # torch switches it off in just these two
            raise ValueError("a trace would lose its custom autograd.Function or inference mode")
        proxy = super().create_proxy(kind, target, *args, **kwargs)
        if torch.is_grad_enabled() or kind == "get_attr":
            return proxy
        return super().create_proxy("call_function", detached, (proxy,), {})

    def create_arg(self, a: Any) -> Any:
        argument = super().create_arg(a)
        if isinstance(a, Tensor) and isinstance(argument, fx.Node):
            name = str(argument.target)
            if name.startswith("_tensor_constant"):
                self._constants[name] = a
        return argument

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Lets a forward check the images' dtype and channels, as Hugging Face's models do."""
        node = obj.node
        if node.target in (operator.eq, operator.ne):
            left, right = node.args
            if {_owner(left, "dtype"), _owner(right, "dtype")} == {"placeholder", "get_attr"}:
                return node.target is operator.eq  # they come in the weights' dtype
            if _is_channel_count(left) and isinstance(right, int):
                message = f"The model was wrapped for images with {self._channels} channels."
                torch._assert(fx.Proxy(cast(fx.Node, left), self) == self._channels, message)
                return (self._channels == right) == (node.target is operator.eq)
        return super().to_bool(obj)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        name = self._names.get(m, "")
        if not name or m in self._entered:  # a slice of a Sequential has no name
            output = m.forward(*args, **kwargs)  # past its hooks, which must not see a Proxy
        else:
            output = self.create_proxy("call_module", name, args, kwargs)
            output = _unpacked(output, self._nestings.get(name))
        if name in self._cuts:
            self.create_proxy("call_function", mark_cut, (output,), {})
            self._reached.append(name)
            if name == self._cuts[-1] and not self._to_the_end:
                raise _LastCut
        return output


def _owner(node: Any, attribute: str) -> str | None:
    """If the node reads that attribute, the kind of node that it reads it from."""
    if isinstance(node, fx.Node) and node.target is getattr and node.args[1] == attribute:
        return getattr(node.args[0], "op", None)
    return None


def _is_channel_count(node: Any) -> bool:
    """Whether the node is `images.shape[1]`."""
    return (
        isinstance(node, fx.Node)
        and node.target is operator.getitem
        and (_owner(node.args[0], "shape"), node.args[1]) == ("placeholder", 1)
    )


def _unpacked(proxy: Any, nesting: Any) -> Any:
    """A real list or tuple of proxies, on which `len`, `isinstance` and loops work."""
    if nesting is None:
        return proxy
    return type(nesting)(_unpacked(proxy[i], inner) for i, inner in enumerate(nesting))


def _has_effect(model: nn.Module, node: fx.Node) -> bool:
    """Whether a node is needed although nothing reads it, as one that works in place is."""
    if node.op == "placeholder" or node.target in (mark_cut, torch._assert):
        return True
    if node.op == "call_module":
        return bool(getattr(model.get_submodule(str(node.target)), "inplace", False))
    name = getattr(node.target, "__name__", str(node.target))
    return node.op != "get_attr" and (
        name.endswith("_") or name == "setitem" or bool(node.kwargs.get("inplace"))
    )


def _autocast_depth() -> int:
    """How many `torch.autocast` blocks are open, enabled or not. Torch has no plain getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _no_side_effects(model: nn.Module) -> Iterator[None]:
    """Forget what a traced forward stores on its modules; raise if that matters."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    random_state = _random_state()
    try:
        yield
    finally:
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
    if _random_state() != random_state:
        raise ValueError("its forward draws a random number that a trace would freeze")
    for name, buffer in model.named_buffers():
        if isinstance(buffer, fx.Proxy):
            raise ValueError(f"its forward assigns to the buffer {name!r}; update it in place")


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


class StageCode:
    """`function(backbone, *carried) -> (endpoint's output, carried)`.

    It holds no module, so every copy of a model shares it. It pickles as source, because
    unpickling a `GraphModule` would trace again.
    """

    def __init__(self, source: str, modules: dict[str, str], objects: dict[str, Any]) -> None:
        self.source = source
        self._arguments = (source, modules, objects)
        namespace = {alias: importlib.import_module(name) for alias, name in modules.items()}
        namespace |= objects
        filename = f"<occamnets stage {zlib.crc32(source.encode()):08x}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        exec(compile(source, filename, "exec"), namespace)
        self.function: Any = namespace["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        return StageCode, self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "StageCode":
        return self


def split(graph: fx.Graph) -> list[StageCode]:
    """Cut after each mark, and carry across every value that is still needed."""
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    stages = []
    carried, start = nodes[:1], 1
    for end, mark in enumerate(nodes):
        if mark.target is mark_cut:
            live = [
                node
                for node in nodes[:end]
                if node.op != "get_attr" and any(position[user] > end for user in node.users)
            ]
            stages.append(_stage(carried, nodes[start:end], (mark.args[0], tuple(live))))
            carried, start = live, end + 1
    return stages


def _stage(inputs: list[fx.Node], body: list[fx.Node], outputs: Any) -> StageCode:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:  # also a weight that an earlier stage looked up
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta.clear()
        return copies[node]

    for node in body:
        copy_of(node)
    graph.output(fx.map_arg(outputs, copy_of))
    code = graph.python_code(root_module="self")
    used = {name: value for name, value in code.globals.items() if name in code.src}
    modules = {name: v.__name__ for name, v in used.items() if isinstance(v, ModuleType)}
    objects = {name: value for name, value in used.items() if name not in modules}
    return StageCode(code.src, modules, objects)
