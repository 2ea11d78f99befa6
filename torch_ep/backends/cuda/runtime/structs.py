"""The structs, enums and constants that host and device share, which Python derives from the headers' text."""

import ctypes
import functools
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch_ep.backends.cuda.runtime.compile import CSRC

_SCALARS = {"int": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "float": ctypes.c_float}
_DECLARATION = re.compile(
    r"""\s*(?:
        constexpr\ int\ (?P<constant>\w+)\ =\ (?P<value>\d+)
      | using\ (?P<alias>\w+)\ =\ (?P<original>\w+)
      | enum\ (?P<enum>\w+)\ \{(?P<names>[^{}]*)\}
      | struct\ (?:alignas\((?P<alignment>\d+)\)\ )?(?P<struct>\w+)\ \{(?P<fields>[^{}]*)\}
    );""",
    re.VERBOSE,
)
_FIELD = re.compile(r"(?:const )?(?P<type>\w+)(?P<pointer>\*?) (?P<name>\w+)(?:\[(?P<length>\w+)\])?")
_ENUMERATOR = re.compile(r"(?P<name>k\w+)(?: = (?P<value>\d+))?")
_SCALARS_HEADER = "layout/types.cuh"


@functools.cache
def declarations(header: str) -> Any:
    """What a header declares, with what its includes do.

    In the result `kTileRows` is a constant, `Context` a ctypes struct, and `Op[kMegaMoe]` is "mega_moe".
    """
    text = (CSRC / header).read_text(encoding="utf-8")
    known: dict[str, Any] = {}
    for included in re.findall(r'^#include "(.+)"$', text, flags=re.MULTILINE):
        if included != _SCALARS_HEADER:
            known |= vars(declarations(included))
    return SimpleNamespace(**parse(text, known))


def parse(text: str, known: dict[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` at anything that it cannot read, since a field that it dropped would shift all the others."""
    found = _SCALARS | known
    text = re.sub(r"//.*", "", text)
    text = re.sub(r"^(#pragma once|#include .*|namespace ep \{|\} *)$", "", text, flags=re.MULTILINE).rstrip()
    position = 0
    while position < len(text):
        match = _DECLARATION.match(text, position)
        if match is None:
            raise ValueError(f"cannot read the declaration {text[position:].strip().splitlines()[0]!r}")
        position = match.end()
        if match["constant"]:
            found[match["constant"]] = int(match["value"])
        elif match["alias"]:
            found[match["alias"]] = _type(match["original"], found)
        elif match["enum"]:
            values = dict(_enumerators(match["names"]))
            found |= values
            found[match["enum"]] = {value: _snake_case(name) for name, value in values.items()}
        else:
            found[match["struct"]] = _struct(match["struct"], match["fields"], int(match["alignment"] or 0), found)
    return found


def _snake_case(enumerator: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", enumerator[1:]).lower()


def _items(body: str, separator: str, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    for item in filter(None, map(str.strip, body.split(separator))):
        if (match := pattern.fullmatch(item)) is None:
            raise ValueError(f"cannot read {item!r}: keep to one plain declaration")
        yield match


def _enumerators(body: str) -> Iterator[tuple[str, int]]:
    value = -1
    for match in _items(body, ",", _ENUMERATOR):
        value = int(match["value"] or value + 1)
        yield match["name"], value


def _type(name: str, found: dict[str, Any]) -> Any:
    if not isinstance(found.get(name), type) or getattr(found[name], "overaligned", False):
        raise ValueError(f"cannot lay out the type {name!r}")
    return found[name]


def _struct(name: str, body: str, alignment: int, found: dict[str, Any]) -> type:
    fields = []
    for match in _items(body, ";", _FIELD):
        kind = ctypes.c_uint64 if match["pointer"] else _type(match["type"], found)
        if length := match["length"]:
            if not length.isdigit() and not isinstance(found.get(length), int):
                raise ValueError(f"cannot read the length of {match[0]!r}")
            kind *= int(length) if length.isdigit() else found[length]
        fields.append((match["name"], kind))
    # With no __dict__, a misspelt field is an error.
    struct = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": (), "overaligned": bool(alignment)})
    if alignment and ctypes.sizeof(struct) % alignment:
        raise ValueError(f"cannot lay out {name}: pad it to a multiple of its alignment")
    return struct


def leaves(kind: Any, value: Any, offset: int = 0) -> Iterator[tuple[int, Any, Any]]:
    """The offset, the ctypes type and the value of each scalar in `value`.

    A struct's value is a dict by field name, and an array's a sequence. What they leave out is zero.
    """
    if issubclass(kind, ctypes.Structure):
        types = {field[0]: field[1] for field in kind._fields_}
        for name, item in value.items():
            if name not in types:
                raise ValueError(f"{kind.__name__} has no field {name!r}")
            yield from leaves(types[name], item, offset + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        element: Any = kind._type_
        if len(value) * ctypes.sizeof(element) > ctypes.sizeof(kind):
            raise ValueError(f"{len(value)} items do not fit {kind.__name__}")
        for index, item in enumerate(value):
            yield from leaves(element, item, offset + index * ctypes.sizeof(element))
    else:
        yield offset, kind, value


C = declarations("rails/params.cuh")  # which includes all the others
