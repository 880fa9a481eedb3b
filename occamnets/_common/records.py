"""Turn what was read from JSON into a dataclass, and check every field's type on the way."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

T = TypeVar("T")

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def as_record(kind: type[T], content: Any) -> T:
    """`kind` is a dataclass or a TypedDict, whose fields may hold others.

    >>> from typing import TypedDict
    >>> as_record(TypedDict("Shape", {"sides": tuple[int, ...]}), {"sides": [3, "32"]})
    Traceback (most recent call last):
    ValueError: sides[1] must be a whole number, not "32"
    """
    return _convert(kind, content, "")


def _convert(kind: Any, value: Any, name: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in parts):
        return value
    if origin in (Union, UnionType):
        (kind,) = set(parts) - {NoneType}
        return _convert(kind, value, name)
    if origin is Literal:
        _require(value in parts, name, f"one of {', '.join(parts)}", value)
        return value
    if origin in (list, tuple, Sequence):
        _require(isinstance(value, list | tuple), name, "a list", value)
        if origin is tuple and ... not in parts:
            _require(len(value) == len(parts), name, f"a list of {len(parts)}", value)
        items = [_convert(parts[0], item, f"{name}[{i}]") for i, item in enumerate(value)]
        return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping) or is_typeddict(kind) or is_dataclass(kind):
        _require(isinstance(value, dict), name or "it", "an object", value)
        return _convert_object(kind, value, f"{name}." if name else "")
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    fits = {
        bool: value in (False, True),
        int: is_number and value % 1 == 0,
        float: is_number,
        str: isinstance(value, str),
    }
    _require(fits[kind], name, _WORDS[kind], value)
    return kind(value)


def _convert_object(kind: Any, content: dict[str, Any], prefix: str) -> Any:
    kinds = dict.fromkeys(content, get_args(kind)[1]) if get_args(kind) else get_type_hints(kind)
    converted = {k: _convert(kinds.get(k, Any), v, prefix + k) for k, v in content.items()}
    if not is_dataclass(kind):
        required = getattr(kind, "__required_keys__", ())
    else:
        required = [f.name for f in fields(kind) if f.default is f.default_factory is MISSING]
    if missing := sorted(set(required) - content.keys()):
        raise ValueError(f"{prefix}{missing[0]} is missing")
    return kind(**converted) if isinstance(kind, type) and is_dataclass(kind) else converted


def _require(fits: bool, name: str, expected: str, value: Any) -> None:
    if not fits:
        raise ValueError(f"{name} must be {expected}, not {json.dumps(value, default=str)[:40]}")
