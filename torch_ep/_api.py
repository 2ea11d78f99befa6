"""The four functions, each a few lines over the op of its name.

T tokens on this rank, H hidden, I intermediate, L experts per rank, K top-k, N rows.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep._group import ExpertGroup
from torch_ep._quantized import Quantized, parts
from torch_ep.meta._dispatch import check_fp8
from torch_ep.meta._mega_moe import Options, check_activation
from torch_ep.ops import _combine, _dispatch, _dispatch_fp8, _groups, _mega_moe, _rail_barrier, _torch

# Autograd drops it before the op runs, so it can stay on the CPU. Autocast leaves float64 alone.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, dtype=torch.float64, device="cpu", requires_grad=True)


@dataclass(frozen=True)
class SwiGLU:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`."""

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    _plain = False

    def __post_init__(self) -> None:
        limit = 1.0 if self.limit is None else self.limit
        for name, value in ("alpha", self.alpha), ("limit", limit), ("up_offset", self.up_offset):
            if isinstance(value, bool) or not isinstance(value, (float, torch.SymFloat, Real)):
                raise TypeError(f"SwiGLU: {name} must be of type float, got {type(value).__name__}")
        check_activation("SwiGLU", "swiglu", self.alpha, self.limit, self.up_offset)
        # With `dynamic=True`, reading a float makes torch 2.11 trace the whole graph twice. Reading a bool does not.
        object.__setattr__(self, "_plain", self.alpha == 1 and self.limit is None and self.up_offset == 0)

    def _settings(self) -> tuple[Any, ...]:
        numbers = [self.alpha, self.limit, self.up_offset]
        if torch.compiler.is_dynamo_compiling():
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            # Torch 2.11 crashes on a symbolic float that two checkpoints share, and the op needs numbers anyway.
            numbers = [None if number is None else guard_scalar(number) for number in numbers]
        return "swiglu", *numbers


@dataclass(frozen=True)
class GeGLU:
    """`gelu(gate, approximate="tanh") * up`."""


class Routed(NamedTuple):
    """What `dispatch` brought to this rank. Padding is zero in `rows` and `weights`."""

    rows: Any  # [N, H], ordered by expert, then source rank, token and slot. A Tensor, or a Quantized if x was one
    weights: Tensor  # [N]: each row's router weight
    counts: Tensor  # [L] int64: real rows per expert
    offsets: Tensor  # [L] int32: each expert's end after padding, for `grouped_mm(offs=)`
    handle: tuple[Tensor, ...]  # for `combine`


def dispatch(
    x: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: ExpertGroup,
    *,
    capacity: int | None = None,
    align: int = 1,
    headroom: int = 2,
) -> Routed:
    """Sends each token to the ranks that own its experts.

    Args:
        x: [T, H] tokens, or on every rank `quantize(x, "fp8")`, which makes the rows a `Quantized` too.
        expert_ids: [T, K] global expert ids, int32 or int64. -1 means no expert.
        expert_weights: [T, K] router weights, float32 or x's dtype. Beside FP8 tokens, either 16-bit dtype.
        group: Every rank of it must make this call.
        capacity: N, the number of rows to return. None makes it exact, for one host sync.
        align: Each expert's rows are padded to a multiple of this.
        headroom: SMs to leave free. It never changes the result.
    """
    _require("dispatch", Tensor, expert_ids=expert_ids, expert_weights=expert_weights)
    fp8 = None
    if isinstance(x, Quantized):
        fp8 = parts("dispatch", "x", x)
        x = check_fp8(*fp8, expert_weights)
    elif not isinstance(x, Tensor):
        raise TypeError(f"dispatch: x must be of type Tensor or Quantized, got {type(x).__name__}")
    _require_open("dispatch", group)
    _require_integers("dispatch", capacity=0 if capacity is None else capacity, align=align, headroom=headroom)
    arguments = x, expert_ids, expert_weights, group.name, group._config.local_experts
    if capacity is None:
        if x.is_meta:
            raise ValueError("dispatch: capacity must be an integer on the meta device, which has no ids to count")
        capacity = _dispatch.count(*arguments, headroom, align).item()
    settings = capacity, headroom, align, _anchor(group)
    if fp8 is None:
        rows, weights, counts, offsets, *handle = _dispatch.dispatch(*arguments, *settings)
    else:
        scales, data, weights, counts, offsets, *handle = _dispatch_fp8.dispatch_fp8(*fp8, *arguments[1:], *settings)
        rows = Quantized(data.view(torch.float8_e4m3fn), scales)
    return Routed(rows, weights, counts, offsets, tuple(handle))


def combine(
    rows: Tensor, handle: tuple[Tensor, ...], group: ExpertGroup, *, weights: Tensor | None = None, headroom: int = 2
) -> Tensor:
    """Sends rows back, and returns each token's sum of its rows: [T, H].

    Args:
        rows: [N, H], in the order of `routed.rows`. Padding rows are never read.
        handle: `routed.handle`, from the `dispatch` that these rows answer.
        group: Every rank of it must make this call.
        weights: [N] factors for the rows, such as `routed.weights`; float32 or the rows' dtype.
        headroom: SMs to leave free. It never changes the result.
    """
    _require("combine", Tensor, rows=rows, weights=rows if weights is None else weights)
    if isinstance(handle, Routed) or not (isinstance(handle, (tuple, list)) and all(map(torch.is_tensor, handle))):
        raise TypeError(f"combine: handle must be routed.handle, a tuple of tensors, got {type(handle).__name__}")
    _require_open("combine", group)
    _require_integers("combine", headroom=headroom)
    return _combine.combine(rows, handle, group.name, headroom, weights, _anchor(group))


def mega_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    down: Tensor | Quantized,
    group: ExpertGroup | None = None,
    *,
    activation: SwiGLU | GeGLU = SwiGLU(),
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    saved_rows: int | None = None,
    headroom: int = 2,
) -> Tensor:
    """Dispatch, the experts and combine as one op. Returns [T, H].

    `y[t] = sum_k w[t, k] * (down[e] @ act(gate_up[e] @ x[t] + gate_up_bias[e]) + down_bias[e])`, `e = ids[t, k]`.

    Args:
        x: [T, H] tokens.
        expert_ids: [T, K] global expert ids, int32 or int64. -1 means no expert.
        expert_weights: [T, K] router weights, float32 or x's dtype.
        gate_up: [L, 2I, H] with the gate's rows first, or a pair `(gate, up)` of [L, I, H].
        down: [L, H, I]. Like `gate_up`, it may be a transposed view. All matrices may be `Quantized`, in one format.
        group: Every rank of it must make this call. None is one rank that owns every expert.
        activation: `SwiGLU(...)` or `GeGLU()`.
        interleaved: Whether the rows of `gate_up` alternate between gate and up.
        gate_up_bias: [L, 2I], ordered like the rows of `gate_up`.
        down_bias: [L, H].
        saved_rows: How many received rows keep their pre-activations for backward, which recomputes the rest.
            The default is T * K. It never changes the result. Quantised experts keep none.
        headroom: SMs to leave free. It never changes the result.
    """
    up: Any = None
    gate_up_scales = up_scales = down_scales = None
    if isinstance(gate_up, (tuple, list)):
        if not isinstance(gate_up, Quantized):
            if len(gate_up) != 2:
                raise ValueError(f"mega_moe: gate_up must be one tensor or a (gate, up) pair, got {len(gate_up)} items")
            gate_up, up = gate_up
            if isinstance(up, Quantized):
                up, up_scales = parts("mega_moe", "up", up)
            _require("mega_moe", Tensor, up=up)
        if isinstance(gate_up, Quantized):
            gate_up, gate_up_scales = parts("mega_moe", "gate_up", gate_up)
    if isinstance(down, Quantized):
        down, down_scales = parts("mega_moe", "down", down)
    _require("mega_moe", Tensor, x=x, expert_ids=expert_ids, expert_weights=expert_weights, gate_up=gate_up, down=down)
    if type(headroom) is not int or type(interleaved) is not bool:  # Decoding feels even these two calls.
        _require_integers("mega_moe", headroom=headroom)
        _require("mega_moe", bool, interleaved=interleaved)
    if gate_up_bias is not None:
        _require("mega_moe", Tensor, gate_up_bias=gate_up_bias)
    if down_bias is not None:
        _require("mega_moe", Tensor, down_bias=down_bias)
    name, anchor = None, None
    if group is not None:
        _require_open("mega_moe", group)
        name, anchor = group.name, _anchor(group)
    if saved_rows is not None:
        _require_integers("mega_moe", saved_rows=saved_rows)
        if not torch.is_grad_enabled():
            saved_rows = torch.sym_min(saved_rows, 0)  # nothing is kept, and a negative one is still refused
        elif not torch.compiler.is_compiling():  # In a graph, the bound would bring guards.
            saved_rows = torch.sym_min(saved_rows, expert_ids.numel() if group is None else group._most_rows)
    if isinstance(activation, SwiGLU):
        settings = () if activation._plain else activation._settings()
    elif isinstance(activation, GeGLU):
        settings = ("geglu",)
    else:
        raise TypeError(f"mega_moe: activation must be torch_ep.SwiGLU(...) or torch_ep.GeGLU(), got {activation!r}")
    options: tuple[Any, ...] = up, gate_up_bias, down_bias, interleaved, *settings
    if gate_up_scales is not None or up_scales is not None or down_scales is not None:
        options = *Options(*options)[:-3], gate_up_scales, up_scales, down_scales
    y, _ = _mega_moe.mega_moe(
        x, expert_ids, expert_weights, gate_up, down, name, headroom, saved_rows, anchor, *options
    )
    return y


def rail_barrier(group: ExpertGroup, *, tag: int = 0) -> None:
    """Waits, in stream order, for the ranks that have this rank's index in the other domains.

    Args:
        group: With one domain, a rank has no peer on its rail.
        tag: 0 to 15. Each tag counts its own rounds.
    """
    _require_open("rail_barrier", group)
    _require_integers("rail_barrier", tag=tag)
    _rail_barrier.rail_barrier(torch.empty(0, dtype=torch.bfloat16, device=group._device), group.name, tag)


def _anchor(group: ExpertGroup) -> Tensor | None:
    """A peer's backward may need this rank's, whatever this rank needs. An exported program holds no such state."""
    if group.world_size > 1 and torch.is_grad_enabled() and not _torch.is_exporting():
        return _ANCHOR
    return None


def _require(op: str, kind: type, **arguments: Any) -> None:
    """The dispatcher refuses a wrong type too, but with a RuntimeError and the whole schema."""
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{op}: {name} must be of type {kind.__name__}, got {type(value).__name__}")


def _require_open(op: str, group: ExpertGroup) -> None:
    """The op gets only the name, which a later group may have taken."""
    if not isinstance(group, ExpertGroup):
        _require(op, ExpertGroup, group=group)
    if group._lifetime.closed:
        raise _groups.closed_error(group.name)


def _require_integers(op: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, (torch.SymInt, Integral))):
            raise TypeError(f"{op}: {name} must be of type int, got {type(value).__name__}")
