"""`mega_moe` and its backward."""

import math
from operator import ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _quantized

# The dispatcher drops trailing arguments that have their defaults, so the commonest options come first.
_OPTIONS = (
    "Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, bool interleaved=False, "
    'str activation="swiglu", float alpha=1.0, float? limit=None, float up_offset=0.0, '
    "Tensor? gate_up_scales=None, Tensor? up_scales=None, Tensor? down_scales=None"
)
SCHEMA = (
    "mega_moe(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, str? group=None, "
    f"SymInt headroom=2, SymInt? saved_rows=None, Tensor? anchor=None, {_OPTIONS}) -> (Tensor y, Tensor saved)"
)
# `needs` says which of the six gradients to return. The others are None.
BACKWARD_SCHEMA = (
    "_mega_moe_backward(Tensor grad, Tensor saved, bool[] needs, Tensor x, Tensor expert_ids, Tensor expert_weights, "
    f"Tensor gate_up, Tensor down, str? group, SymInt headroom, {_OPTIONS}) -> (Tensor? x, Tensor? expert_weights, "
    "Tensor? gate_up, Tensor? down, Tensor? gate_up_bias, Tensor? down_bias)"
)
_LARGEST = torch.finfo(torch.float32).max  # Activations are computed in float32.


class Options(NamedTuple):
    """The arguments that end both schemas."""

    up: Tensor | None = None  # when given, `gate_up` is only the gate
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    interleaved: bool = False
    activation: str = "swiglu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    gate_up_scales: Tensor | None = None
    up_scales: Tensor | None = None
    down_scales: Tensor | None = None


def check_activation(op: str, activation: str, alpha: float, limit: float | None, up_offset: float) -> None:
    if activation == "swiglu":
        if not (-_LARGEST <= alpha <= _LARGEST and -_LARGEST <= up_offset <= _LARGEST):
            raise ValueError(f"{op}: alpha and up_offset must be finite in float32, got {alpha} and {up_offset}")
        if limit is not None and not (0 < limit <= _LARGEST or limit == math.inf):
            raise ValueError(f"{op}: limit must be a positive float32 or None, got {limit}")
    elif activation != "geglu":
        raise ValueError(f"{op}: activation must be 'swiglu' or 'geglu', got {activation!r}")
    elif (alpha, limit, up_offset) != (1.0, None, 0.0):
        raise ValueError(f"{op}: 'geglu' takes no alpha, limit or up_offset, got {alpha}, {limit} and {up_offset}")


def _check_quantized(x: Tensor, gate_up: Tensor, down: Tensor, options: Options) -> tuple[int, int]:
    """L and I."""
    op, hidden = "mega_moe", x.shape[1]
    matrices = {"down": (down, options.down_scales)}
    if options.up is not None:
        matrices |= {"gate": (gate_up, options.gate_up_scales), "up": (options.up, options.up_scales)}
    elif options.up_scales is None:
        matrices["gate_up"] = gate_up, options.gate_up_scales
    else:
        raise ValueError(f"{op}: up_scales was given without up")

    kinds, shapes = {}, {}
    for name, (data, scales) in matrices.items():
        if data.device != x.device:
            raise ValueError(f"{op}: {name} is on {data.device}, but the first argument is on {x.device}")
        if scales is None:
            kinds[name] = f"{data.dtype} without scales"
        else:
            kinds[name], shapes[name] = _quantized.describe(op, name, data, scales)
    if len(set(kinds.values())) > 1:
        seen = ", ".join(f"{name} is {kind}" for name, kind in kinds.items())
        raise TypeError(f"{op}: all matrices must be quantised in one format, or none, but {seen}")

    experts, inner = shapes["down"][0], shapes["down"][-1]
    for name, shape in shapes.items():
        legend, *wanted = {
            "down": ("[L, H, I]", experts, hidden, inner),
            "gate_up": ("[L, 2I, H]", experts, 2 * inner, hidden),
        }.get(name, ("[L, I, H]", experts, inner, hidden))
        if len(shape) != 3 or any(map(_checks.known, map(ne, shape, wanted))):
            raise ValueError(f"{op}: {kinds[name]} {name} must hold {legend} = {wanted} values, got {list(shape)}")
    if _checks.known(hidden % 16 != 0) or _checks.known(inner % 16 != 0) or _checks.known(inner == 0):
        raise ValueError(
            f"{op}: quantised experts need H and I to be positive multiples of 16, got {hidden} and {inner}"
        )
    return experts, inner


def check(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    headroom: int,
    saved_rows: int | None,
    options: Options,
) -> tuple[int, int, int, int, int]:
    """T, H, K, L and I."""
    op = "mega_moe"
    up, gate_up_bias, down_bias, interleaved, activation, alpha, limit, up_offset, first, second, third = options
    tokens, hidden, top_k = _checks.routing(op, x, expert_ids, expert_weights)
    dtype, device = (x.dtype,), x.device
    if interleaved and up is not None:
        raise ValueError(f"{op}: interleaved=True needs gate_up as one tensor, got a (gate, up) pair")
    if first is None and second is None and third is None:  # no scales
        experts, _, inner = _checks.dimensions(op, "down", down, "[L, H, I]", 3)
        _checks.beside(op, "down", down, "[L, H, I]", (experts, hidden, inner), dtype, device)
        if _checks.known(inner % 8 != 0) or _checks.known(inner == 0):
            raise ValueError(f"{op}: down is [L, H, I] = {list(down.shape)}, but I must be a positive multiple of 8")
        if up is None:
            _checks.beside(op, "gate_up", gate_up, "[L, 2I, H]", (experts, 2 * inner, hidden), dtype, device)
        else:
            _checks.beside(op, "gate", gate_up, "[L, I, H]", (experts, inner, hidden), dtype, device)
            _checks.beside(op, "up", up, "[L, I, H]", (experts, inner, hidden), dtype, device)
    else:
        experts, inner = _check_quantized(x, gate_up, down, options)
    if gate_up_bias is not None:
        _checks.beside(op, "gate_up_bias", gate_up_bias, "[L, 2I]", (experts, 2 * inner), dtype, device)
    if down_bias is not None:
        _checks.beside(op, "down_bias", down_bias, "[L, H]", (experts, hidden), dtype, device)
    _checks.in_range(op, "L, the number of experts in down,", experts, 1, _checks.MAX_EXPERTS)
    _checks.in_range(op, "T * K", tokens * top_k, 0)
    _checks.in_range(op, "headroom", headroom, 0)
    if saved_rows is not None:
        _checks.in_range(op, "saved_rows", saved_rows, 0)
    check_activation(op, activation, alpha, limit, up_offset)
    return tokens, hidden, top_k, experts, inner


def fake(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    group: str | None = None,
    headroom: int = 2,
    saved_rows: int | None = None,
    anchor: Tensor | None = None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    options = Options(*rest)
    tokens, hidden, _, _, inner = check(x, expert_ids, expert_weights, gate_up, down, headroom, saved_rows, options)
    return x.new_empty(tokens, hidden), x.new_empty(rows_to_save(saved_rows, options), 2 * inner)


def rows_to_save(saved_rows: int | None, options: Options) -> int:
    """Autograd has already turned None into T * K if there are gradients. Quantised experts save nothing."""
    return 0 if saved_rows is None or options.down_scales is not None else saved_rows


def _matrix_gradient(matrix: Tensor, experts: int, rows: int, columns: int) -> Tensor:
    if matrix.stride(1) == 1:
        return matrix.new_empty_strided((experts, rows, columns), (rows * columns, 1, rows))
    return matrix.new_empty(experts, rows, columns)


def fake_backward(
    grad: Tensor,
    saved: Tensor,
    needs: list[bool],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    group: str | None,
    headroom: int,
    *options: Any,
) -> tuple[Tensor | None, ...]:
    experts, hidden, inner = down.shape[0], x.shape[1], saved.shape[1] // 2
    gradients = (
        x.new_empty(x.shape),
        expert_weights.new_empty(expert_weights.shape),
        _matrix_gradient(gate_up, experts, 2 * inner, hidden) if needs[2] else None,
        _matrix_gradient(down, experts, hidden, inner) if needs[3] else None,
        x.new_empty(experts, 2 * inner),
        x.new_empty(experts, hidden),
    )
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True))
