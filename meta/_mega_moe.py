"""`mega_moe` and its backward."""

import functools
from collections.abc import Callable
from itertools import zip_longest
from operator import attrgetter, itemgetter
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from . import _activations, _checks, _quantized
from ._arguments import Anchor, Plain, Role, RouterWeights, Rows, Symbolic, Table, Text


class Arguments(NamedTuple):
    """P is the number of a row's pre-activations: 2I, or I without a gate. G is P, or I when `up` is given.

    r is an adapter's rank.
    """

    x: Rows
    expert_ids: Plain
    expert_weights: RouterWeights
    gate_up: Annotated[Tensor, Role("Tensor", "gate_up", "down", ("L", "G", "H"), "gate_up_scales")]
    down: Annotated[Tensor, Role("Tensor", "down", "down", ("L", "H", "I"), "down_scales")]
    group: Annotated[str | None, Role("str?")] = None
    headroom: Symbolic = 2
    saved_rows: Annotated[int | None, Role("SymInt?")] = None
    anchor: Anchor = None
    up: Annotated[Tensor | None, Role("Tensor?", "gate_up", "down", ("L", "I", "H"), "up_scales")] = None
    gate_up_bias: Annotated[Tensor | None, Role("Tensor?", "gate_up_bias", "down", ("L", "P"))] = None
    down_bias: Annotated[Tensor | None, Role("Tensor?", "down_bias", "down", ("L", "H"))] = None
    interleaved: Annotated[bool, Role("bool")] = False
    activation: Text = "swiglu"
    alpha: Annotated[float, Role("float")] = 1.0
    limit: Annotated[float | None, Role("float?")] = None
    up_offset: Annotated[float, Role("float")] = 0.0
    gate_up_scales: Annotated[Tensor | None, Role("Tensor?")] = None
    up_scales: Annotated[Tensor | None, Role("Tensor?")] = None
    down_scales: Annotated[Tensor | None, Role("Tensor?")] = None
    tag: Symbolic = 0
    serial: Symbolic = 0
    gate_up_lora_a: Annotated[Tensor | None, Role("Tensor?", "gate_up_lora_a", "wide", ("L", "r", "H"))] = None
    gate_up_lora_b: Annotated[Tensor | None, Role("Tensor?", "gate_up_lora_b", "wide", ("L", "P", "r"))] = None
    gate_up_lora_scale: Annotated[float, Role("float")] = 1.0
    down_lora_a: Annotated[Tensor | None, Role("Tensor?", "down_lora_a", "wide", ("L", "r", "I"))] = None
    down_lora_b: Annotated[Tensor | None, Role("Tensor?", "down_lora_b", "wide", ("L", "H", "r"))] = None
    down_lora_scale: Annotated[float, Role("float")] = 1.0
    fp8_activations: Annotated[bool, Role("bool")] = False


TABLE = Table(Arguments)
MATRICES = {name: role.scales for name, role in TABLE.roles.items() if role.scales}  # each with its scales
ADAPTERS = {name: attrgetter(f"{name}_a", f"{name}_b", f"{name}_scale") for name in ("gate_up_lora", "down_lora")}
GRADIENTS = tuple(dict.fromkeys(role.gradient for role in TABLE.roles.values() if role.gradient))

SCHEMA = f"mega_moe({TABLE.signature}) -> (Tensor y, Tensor saved)"
# `needs` says which of GRADIENTS to return. The others are None, also those past its end.
_RETURNS = f"({', '.join(f'Tensor? {name}' for name in GRADIENTS)})"
_BACKWARD = f"Tensor grad, Tensor saved, bool[] needs, {TABLE.signature}"
BACKWARD_SCHEMA = f"_mega_moe_backward({_BACKWARD}) -> {_RETURNS}"
# A matrix's gradient is added to its float32 sum, if one is given, and not returned. `memo` is `Call.memo`.
_INTO = "Tensor(a!)? gate_up_sum, Tensor(b!)? down_sum, Tensor(c!)? memo"
SUMS_SCHEMA = f"_mega_moe_backward_into({_INTO}, {_BACKWARD}) -> {_RETURNS}"

# The matrices and biases. `down` gives L and I, so it is the first to be blamed.
_SHAPED = sorted(
    (name for name, role in TABLE.roles.items() if role.shape and "r" not in role.shape),
    key=lambda name: name != "down",
)


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    top_k: int
    experts: int  # L
    intermediate: int
    pre_activations: int  # per row
    format: str  # "FP8", "MXFP4", or empty


def check(arguments: Arguments, op: str = "mega_moe") -> Sizes:
    x, down, pair = arguments.x, arguments.down, arguments.up is not None
    tokens, hidden, top_k = _checks.routing(op, x, arguments.expert_ids, arguments.expert_weights)
    gated = _activations.check(op, arguments.activation, arguments.alpha, arguments.limit, arguments.up_offset).gated
    if pair or arguments.interleaved:
        _check_layout(op, arguments, gated)

    shapes: dict[str, tuple[int, ...]] = {}  # of the quantised matrices' values
    if arguments.down_scales is None and arguments.gate_up_scales is None and arguments.up_scales is None:
        if arguments.fp8_activations:
            raise ValueError(f"{op}: fp8_activations=True needs quantised experts, but down is {down.dtype}")
        kind, unit = "", 8
        experts, outputs, inner = _checks.dimensions(op, "down", down, "[L, H, I]", 3)
    else:
        kind, unit = _describe_quantized(op, arguments, shapes), 16
        experts, outputs, inner = shapes["down"][0], shapes["down"][-2], shapes["down"][-1]
    if _checks.known(outputs != hidden):  # Either may be the wrong one.
        seen = list(shapes.get("down", down.shape))
        cure = "; if it is stored transposed, pass its .mT" if _checks.known(inner == hidden) else ""
        raise ValueError(f"{op}: x has H = {hidden}, but down is [L, H, I] = {seen}{'' if kind else cure}")
    width = 2 * inner if gated else inner
    letters = {"L": experts, "H": hidden, "I": inner, "P": width, "G": inner if pair else width}
    dtypes, device = (x.dtype,), x.device
    for name, shown, legend, spell in _shaped(pair, gated):
        if (tensor := getattr(arguments, name)) is None:
            continue
        wanted = spell(letters)
        if name not in shapes:
            _checks.beside(op, shown, tensor, legend, wanted, dtypes, device)
        elif _checks.differ(shapes[name], wanted):
            raise ValueError(
                f"{op}: {kind} {shown} must hold {legend} = {list(wanted)} values, got {list(shapes[name])}"
            )

    if _checks.known((inner % unit != 0) | (inner == 0) | (hidden % unit != 0)):
        if kind:
            raise ValueError(
                f"{op}: quantised experts need H and I to be positive multiples of 16, got {hidden} and {inner}"
            )
        raise ValueError(f"{op}: down is [L, H, I] = {list(down.shape)}, but I must be a positive multiple of 8")
    _checks.in_range(op, "L, the number of experts in down,", experts, 1, _checks.MAX_EXPERTS)
    _checks.in_range(op, "T * K", tokens * top_k, 0)
    _checks.in_range(op, "headroom", arguments.headroom, 0)
    if arguments.saved_rows is not None:
        _checks.in_range(op, "saved_rows", arguments.saved_rows, 0)
    if not (
        arguments.gate_up_lora_a is arguments.gate_up_lora_b is arguments.down_lora_a is arguments.down_lora_b is None
    ):
        for name in ADAPTERS:
            _check_adapter(op, name, arguments, letters, gated)
    return Sizes(tokens, hidden, top_k, experts, inner, width, kind)


def _check_adapter(op: str, name: str, arguments: Arguments, letters: dict[str, int], gated: bool) -> None:
    (a, b, scale), x = ADAPTERS[name](arguments), arguments.x
    if a is None or b is None:
        if a is not b:
            raise ValueError(f"{op}: {name} needs both a and b, got only {'a' if b is None else 'b'}")
        return
    rank = _checks.dimensions(op, f"{name}.a", a, _naming(f"{name}_a", False, gated)[1], 3)[1]
    letters, dtypes = letters | {"r": rank}, (torch.float32, x.dtype)
    for part, tensor in ("a", a), ("b", b):
        wanted = itemgetter(*TABLE.roles[f"{name}_{part}"].shape)(letters)
        _checks.beside(
            op, f"{name}.{part}", tensor, _naming(f"{name}_{part}", False, gated)[1], wanted, dtypes, x.device
        )
    _checks.in_range(op, f"r, the rank of {name},", rank, 1, _checks.MAX_LORA_RANK)
    if not -_checks.MAX_FLOAT <= scale <= _checks.MAX_FLOAT:
        raise ValueError(f"{op}: {name}.scale must be finite in float32, got {scale}")


def _check_layout(op: str, arguments: Arguments, gated: bool) -> None:
    if not gated:
        given = "interleaved=True" if arguments.interleaved else "a (gate, up) pair"
        raise ValueError(f"{op}: {arguments.activation!r} has no gate, so gate_up must be one [L, I, H], got {given}")
    if arguments.interleaved and arguments.up is not None:
        raise ValueError(f"{op}: interleaved=True needs gate_up as one tensor, got a (gate, up) pair")


@functools.cache
def _shaped(pair: bool, gated: bool) -> list[tuple[str, str, str, Callable[[dict[str, int]], Any]]]:
    """Each of `_SHAPED` with its `_naming`, and a function from the letters' values to its shape."""
    return [(name, *_naming(name, pair, gated), itemgetter(*TABLE.roles[name].shape)) for name in _SHAPED]


@functools.cache
def _naming(name: str, pair: bool, gated: bool = True) -> tuple[str, str]:
    """What an error calls an argument, and its shape."""
    width = "2I" if gated else "I"
    letters = [{"P": width, "G": "I" if pair else width}.get(each, each) for each in TABLE.roles[name].shape]
    return "gate" if pair and name == "gate_up" else name, f"[{', '.join(letters)}]"


def _describe_quantized(op: str, arguments: Arguments, shapes: dict[str, tuple[int, ...]]) -> str:
    """The matrices' one format. Fills `shapes`."""
    kinds, device, pair = {}, arguments.x.device, arguments.up is not None
    for name, shown, _, _ in _shaped(pair, True):
        if (scales_name := MATRICES.get(name)) is None:
            continue
        data, scales = getattr(arguments, name), getattr(arguments, scales_name)
        if data is None:
            if scales is not None:
                raise ValueError(f"{op}: {scales_name} was given without {name}")
        elif data.device != device:
            raise ValueError(f"{op}: {shown} is on {data.device}, but the first argument is on {device}")
        elif scales is None:
            kinds[shown] = f"{data.dtype} without scales"
        else:
            kinds[shown], shapes[name] = _quantized.describe(op, shown, data, scales)
    if len(set(kinds.values())) > 1:
        seen = ", ".join(f"{name} is {kind}" for name, kind in kinds.items())
        raise TypeError(f"{op}: all matrices must be quantised in one format, or none, but {seen}")
    return kinds["down"]


def rows_to_save(arguments: Arguments) -> int:
    """Autograd has already turned None into T * K if there are gradients. Quantised experts save nothing."""
    return 0 if arguments.saved_rows is None or arguments.down_scales is not None else arguments.saved_rows


def fake(*args: Any) -> tuple[Tensor, Tensor]:
    arguments = Arguments(*args)
    sizes, x = check(arguments), arguments.x
    return x.new_empty(sizes.tokens, sizes.hidden), x.new_empty(rows_to_save(arguments), sizes.pre_activations)


def check_backward(grad: Tensor, saved: Tensor, arguments: Arguments) -> Sizes:
    """A saved-tensor hook may have given back anything."""
    op, x = "mega_moe backward", arguments.x
    sizes = check(arguments, op)
    _checks.beside(op, "grad", grad, "[T, H]", (sizes.tokens, sizes.hidden), (x.dtype,), x.device)
    kept = rows_to_save(arguments), sizes.pre_activations
    _checks.beside(op, "saved", saved, "as forward left it, [rows, pre-activations]", kept, (x.dtype,), x.device)
    return sizes


def gradient_strides(matrix: Tensor, rows: int, columns: int) -> tuple[int, int, int]:
    """A matrix's gradient is transposed if the matrix is."""
    return (rows * columns, 1, rows) if matrix.stride(1) == 1 else (rows * columns, columns, 1)


def fake_backward(grad: Tensor, saved: Tensor, needs: list[bool], *args: Any) -> tuple[Tensor | None, ...]:
    arguments = Arguments(*args)
    sizes = check_backward(grad, saved, arguments)
    letters = {"L": sizes.experts, "H": sizes.hidden, "I": sizes.intermediate}
    letters["P"] = letters["G"] = sizes.pre_activations  # A pair gets one gradient.

    def gradient(name: str) -> Tensor:
        first = next(each for each, role in TABLE.roles.items() if role.gradient == name)
        like, role = getattr(arguments, first), TABLE.roles[first]
        if not role.shape or "r" in role.shape:
            return like.new_empty(like.shape)
        shape = [letters[letter] for letter in role.shape]
        if first in MATRICES:
            return grad.new_empty_strided(shape, gradient_strides(like, shape[1], shape[2]))
        return grad.new_empty(shape)

    return tuple(gradient(name) if needed else None for name, needed in zip_longest(GRADIENTS, needs))


def fake_backward_into(
    gate_up_sum: Tensor | None, down_sum: Tensor | None, memo: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    grad, saved, needs, *args = rest
    sums = {"gate_up": gate_up_sum, "down": down_sum}
    returned = [needed and sums.get(name) is None for name, needed in zip(GRADIENTS, needs, strict=False)]
    return fake_backward(grad, saved, returned, *args)
