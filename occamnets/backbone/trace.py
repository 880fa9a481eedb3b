"""Trace just enough of a model to cut it: only the modules that hold a cut are entered."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from timm.models import get_notrace_functions
from torch import Tensor, fx, nn

from occamnets.backbone.probe import Call

# While it traces, fx patches nn.Module for the whole process.
_ONE_TRACE_AT_A_TIME = threading.Lock()


def mark_cut(output: Any) -> None:
    """Stands in a trace where an endpoint has just returned `output`."""


def trace(
    model: nn.Module, names: Sequence[str], entered: Collection[nn.Module], calls: Sequence[Call]
) -> fx.Graph:
    """The graph up to the last of `names`, without the work that none of them needs."""
    tracer = _Tracer(model, names, entered, calls)
    random_state = torch.get_rng_state()
    with _ONE_TRACE_AT_A_TIME, _restoring_attributes(entered), suppress(_LastCut):
        tracer.trace(model)
    if tracer.reached != list(names):
        raise ValueError(f"its forward reaches {tracer.reached}, not {list(names)}")
    if not torch.equal(random_state, torch.get_rng_state()):
        raise ValueError("its forward draws a random number that a trace would freeze")
    graph = tracer.graph
    for node in reversed(graph.nodes):
        if not node.users and not _has_effect(model, node):
            graph.erase_node(node)
    for name, constant in tracer.constants.items():
        model.register_buffer(name, constant, persistent=False)  # so that `.to()` moves it
    return graph


class _LastCut(Exception):
    """Ends a trace."""


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        entered: Collection[nn.Module],
        calls: Sequence[Call],
    ) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        self.reached: list[str] = []
        self.constants: dict[str, Tensor] = {}
        self._cuts = names
        self._entered = entered
        self._names = {module: name for name, module in model.named_modules()}
        counts = Counter(call.name for call in calls)
        self._nestings = {call.name: call.nesting for call in calls if counts[call.name] == 1}
        self._thread = threading.get_ident()

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # Arguments after the images keep their defaults.
        return root_fn, [self.root, self.create_proxy("placeholder", "images", (), {})]

    def create_arg(self, a: Any) -> Any:
        argument = super().create_arg(a)
        if isinstance(a, Tensor) and isinstance(argument, fx.Node):
            name = str(argument.target)
            if name.startswith("_tensor_constant"):
                self.constants[name] = a
        return argument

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
            self.reached.append(name)
            if name == self._cuts[-1]:
                raise _LastCut
        return output


def _unpacked(proxy: Any, nesting: Any) -> Any:
    """A real list or tuple of proxies, on which `len`, `isinstance` and loops work."""
    if nesting is None:
        return proxy
    return type(nesting)(_unpacked(proxy[i], inner) for i, inner in enumerate(nesting))


@contextmanager
def _restoring_attributes(entered: Collection[nn.Module]) -> Iterator[None]:
    """A forward that stores a result on its module would leave a Proxy there."""
    before = {module: dict(vars(module)) for module in entered}
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


def works_in_place(model: nn.Module, node: fx.Node) -> bool:
    if node.op == "call_module":
        return bool(getattr(model.get_submodule(str(node.target)), "inplace", False))
    name = getattr(node.target, "__name__", str(node.target))
    return node.op != "get_attr" and (
        name.endswith("_") or name == "setitem" or bool(node.kwargs.get("inplace"))
    )


def _has_effect(model: nn.Module, node: fx.Node) -> bool:
    return (
        node.op == "placeholder"
        or node.target in (mark_cut, torch._assert)
        or works_in_place(model, node)
    )
