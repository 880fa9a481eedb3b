"""Turn a trace into one plain function for each stage."""

from __future__ import annotations

import importlib
import linecache
import zlib
from types import ModuleType
from typing import Any

from torch import fx

from occamnets.backbone.trace import mark_cut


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

    def __deepcopy__(self, memo: dict[int, Any]) -> StageCode:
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
