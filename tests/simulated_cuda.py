"""A pytest plugin that makes "cuda" a device of this process, whose numbers are on the CPU.

It refuses what CUDA refuses, and reports each wait as `set_sync_debug_mode` does. A graph repeats
the operators that it captured, on the same memory. Everything runs in order, so no race shows.
"""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from types import SimpleNamespace

import torch
from torch._decomp import decomposition_table
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch.utils._python_dispatch import TorchDispatchMode

aten, COMPOSITE = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
state = SimpleNamespace(sync_mode="default", graph=None, bytes=0, peak=0)
pinned, allocated = weakref.WeakSet(), weakref.WeakSet()  # storages


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # as such, it has no `.numpy()`

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="cuda:0")
        self.host = host
        if (storage := host.untyped_storage()) not in allocated:
            allocated.add(storage)
            allocate(storage.nbytes())
            weakref.finalize(storage, allocate, -storage.nbytes())
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def _set_data(self, value):
        torch._C.TensorBase.data.__set__(self, value)
        self.host = value.host

    data = property(torch._C.TensorBase.data.__get__, _set_data)

    def __deepcopy__(self, memo):  # several times faster than torch's
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"host": copy.host})
        return copy

    def tolist(self):
        return self.cpu().tolist()

    @torch.no_grad()
    def backward(self):
        """Latest node first. torch's own engine would ask the driver for its streams."""
        pending = {self.grad_fn: {0: torch.ones_like(self)}}
        while pending:
            given = pending.pop(node := max(pending, key=lambda each: each._sequence_nr()))
            grads = node(*map(given.get, range(len(node._input_metadata))))
            grads = grads if isinstance(grads, tuple) else (grads,)
            for (earlier, i), grad in zip(node.next_functions, grads, strict=False):
                if earlier is not None and grad is not None:
                    like, sums = earlier._input_metadata[i], pending.setdefault(earlier, {})
                    sums[i] = sums.get(i, 0) + grad.sum_to_size(like.shape).to(like.dtype)


class Mode(TorchDispatchMode):
    """Also sees the operators that make a tensor on the device out of none."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is aten.is_pinned:
            return args[0].is_cpu and args[0].untyped_storage() in pinned
        if is_composite(func):
            with self:  # inference mode hands these over whole, with any wait inside them
                return func._op_dk(COMPOSITE, *args, **(kwargs or {}))
        return run(func, args, kwargs or {})


@functools.cache
def is_composite(func):
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE)


def run(func, args, kwargs):
    operator, target, tensors = func.overloadpacket, kwargs.get("device"), leaves(args)
    if operator is aten._pin_memory or kwargs.get("pin_memory"):
        output = func(*args, **kwargs | {"pin_memory": False}) if kwargs else args[0].clone()
        pinned.add(output.untyped_storage())
        return output
    sent = target is not None and target.type == "cuda"
    if not sent and not any(each.is_cuda for each in tensors):
        return func(*args, **kwargs)
    stays, mixed = sent or target is None, any(each.is_cpu and each.ndim for each in tensors)
    if operator in (aten._to_copy, aten.copy_):
        crosses = not (stays and all(each.is_cuda for each in tensors))
        wait(crosses and not kwargs.get("non_blocking", args[2:] == (True,)))
    elif operator in INDEXING and args[0].is_cuda:  # which may take its positions from the host
        wait(mixed or any(index.dtype == torch.bool for index in leaves(args[1])))
    elif mixed and target is None:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
    else:
        wait(READS.intersection(func.tags))
    kernel = decomposition_table[func] if "cudnn" in func.__name__ else func
    args = mapped(lambda each: getattr(each, "host", each), args)
    kwargs = {key: getattr(each, "host", each) for key, each in kwargs.items()}
    kwargs |= {"device": "cpu"} if sent else {}
    given = {id(each.host): each for each in tensors if each.is_cuda and func._schema.is_mutable}
    # A view is an inference tensor only if its base is.
    with torch.inference_mode(tensors[0].is_inference()) if func.is_view else InOrder():
        output = kernel(*args, **kwargs)
        if state.graph is not None and not func.is_view:
            state.graph.append((lambda: kernel(*args, **kwargs), output))
        if not stays or (func._schema.is_mutable and tensors[0].is_cpu):
            return output
        return mapped(lambda host: given[id(host)] if id(host) in given else OnDevice(host), output)


def mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, v) for v in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def leaves(value):
    mapped((found := []).append, value)
    return found


def wait(needed):
    if needed and (state.graph is not None or state.sync_mode == "error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    if needed and state.sync_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def allocate(count):
    state.bytes += count
    state.peak = max(state.peak, state.bytes)


class Graph(list):
    @contextlib.contextmanager
    def capturing(self, *_, **__):
        state.graph = self
        try:
            yield
        finally:
            state.graph = None

    def replay(self):
        with torch._C._DisableTorchDispatch():
            for call, kept in self:
                for old, new in zip(leaves(kept), leaves(call()), strict=True):
                    old.copy_(new)


class InOrder(contextlib.nullcontext):
    """A stream, an event, or a call that has nothing to do."""

    def __init__(self, *_, **__):
        super().__init__()

    record = record_event = wait_event = synchronize = lambda self, *_: self


def pytest_configure():
    get_torch_obj_rule_map()  # which must see torch.cuda as it is
    idle = "Stream Event stream device current_stream graph_pool_handle _lazy_init synchronize"
    vars(torch.cuda).update(
        dict.fromkeys([*idle.split(), "empty_cache", "get_rng_state", "set_rng_state"], InOrder),
        **dict.fromkeys(("is_available", "is_bf16_supported"), lambda *_, **__: True),
        CUDAGraph=Graph,
        graph=Graph.capturing,
        is_current_stream_capturing=lambda: False,  # which torch 2.11's optimisers ask
        get_device_name=lambda *_: "a simulated GPU",
        get_device_capability=lambda *_: (9, 0),
        get_sync_debug_mode=lambda: state.sync_mode,
        set_sync_debug_mode=lambda mode: setattr(state, "sync_mode", mode),
        reset_peak_memory_stats=lambda: setattr(state, "peak", state.bytes),
        max_memory_allocated=lambda: state.peak,
    )
    OnDevice.record_stream = torch.accelerator.synchronize = InOrder
    # So that moving a module between devices makes new parameters, of the right class.
    torch._has_compatible_shallow_copy_type = lambda old, new: old.device == new.device
    torch._C._ensureCUDADeviceGuardSet()
    gc.freeze()  # or every collection walks all of torch
    work = threading.Thread.run
    threading.Thread.run = lambda thread: (enter(), work(thread))  # each has its own modes
    enter()


def enter():
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(device="cuda") passes modes by
    Mode().__enter__()
