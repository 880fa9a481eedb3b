"""The public signatures and flags, as plain data."""

import dataclasses
import importlib
import inspect
from typing import Literal, get_args, get_origin, get_type_hints

import typer

from occamnets.cli.app import app

PACKAGES = ("occamnets", "occamnets.debias", "occamnets.data", "occamnets.evaluation")


def python_surface():
    """Each public name, and each public member of a class, with its parameters if it has any."""
    surface = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            surface[path] = _parameters(thing)
            for member in _members(thing) if inspect.isclass(thing) else ():
                surface[f"{path}.{member}"] = _parameters(getattr(thing, member, None))
    return surface


def _members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("occamnets")]
    names = {name for base in own for name in vars(base)}
    names |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def _parameters(thing):
    if not callable(thing):
        return []
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
    ]


def command_surface():
    """Each command's flags, and its arguments by position, with what they take."""
    surface = {}
    for name, command in typer.main.get_command(app).commands.items():
        hints = get_type_hints(command.callback)
        for position, each in enumerate(command.params):
            is_option = each.param_type_name == "option"
            for flag in each.opts + each.secondary_opts if is_option else [f"#{position}"]:
                surface[f"{name} {flag}"] = {
                    "required": each.required,
                    "is_switch": is_option and each.is_flag,
                    "choices": _choices(hints[each.name]),
                }
    return surface


def _choices(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]
