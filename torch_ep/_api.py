"""The four functions, each a few lines over the op of its name.

T tokens on this rank, H hidden, I intermediate, L experts per rank, K top-k, N rows.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.sym_node import DynamicInt

from torch_ep._activations import Activation, GeGLU, SwiGLU  # noqa: F401 (pickles name them here)
from torch_ep._compat import spmd, tracing
from torch_ep._group import ExpertGroup
from torch_ep._lora import LoRA
from torch_ep._quantized import Quantized, made_from, parts
from torch_ep.backends._signature import tag_for
from torch_ep.meta._checks import strided
from torch_ep.meta._dispatch import check_fp8
from torch_ep.ops import _combine, _counts, _dispatch, _dispatch_fp8, _mega_moe, _rail_barrier
from torch_ep.ops._entry import closed_error

# Autograd drops it before the op runs, so it can stay on the CPU.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, dtype=torch.float64, device="cpu", requires_grad=True)

_LEAST_TAG, _MOST_TAG = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class LayerTag:
    """A tag for a module to hold. Dynamo would compile a graph for each value of a plain int."""

    number: int
    dynamic: int  # the same, which Dynamo makes an input of the graph. A strict export cannot take that


def layer_tag(name: str) -> LayerTag:
    number = tag_for(name)
    return LayerTag(number, DynamicInt(number))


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
    tag: int | LayerTag = 0,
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
        tag: Any int64 that says which layer this is. Ranks whose tags differ get an `OutOfStepError`.
    """
    if not (isinstance(expert_ids, Tensor) and isinstance(expert_weights, Tensor)):
        _require("dispatch", Tensor, expert_ids=expert_ids, expert_weights=expert_weights)
    if isinstance(x, Quantized):
        source = x.source
        data, scales = parts("dispatch", "x", x)
        like = check_fp8(data, scales, expert_weights, source)
    elif isinstance(x, Tensor):
        like = x
    else:
        raise TypeError(f"dispatch: x must be of type Tensor or Quantized, got {type(x).__name__}")
    anchor, serial = _join("dispatch", group)
    if type(capacity) is not int or type(align) is not int or type(headroom) is not int:
        _require_integers("dispatch", capacity=0 if capacity is None else capacity, align=align, headroom=headroom)
    tag = _tag_number("dispatch", tag)
    routing = expert_ids, expert_weights, group.name, group._config.local_experts
    if capacity is None:
        if like.is_meta:
            raise ValueError("dispatch: capacity must be an integer on the meta device, which has no ids to count")
        capacity = _dispatch.count(like, *routing, headroom, align, tag).item()
    settings = capacity, headroom, align, anchor
    if isinstance(x, Quantized):
        if not torch.is_grad_enabled() or (anchor is None and source is not None and not source.requires_grad):
            source = None
        elif anchor is not None and source is None:
            source = like  # A peer's tokens may need this rank's rows' gradients.
        scales, data, weights, counts, offsets, origins, slots, rows_source = _dispatch_fp8.dispatch_quantized(
            data, scales, *routing, *settings, source, tag, 0 if serial is None else serial
        )
        data = data.view(torch.float8_e4m3fn)
        rows = Quantized(data, scales) if source is None else made_from(data, scales, rows_source, source.requires_grad)
    else:
        rows, weights, counts, offsets, origins, slots = _dispatch.dispatch(
            x, *routing, *settings, tag, 0 if serial is None else serial
        )
    if serial is not None:
        _add_counts(group, expert_ids)
    return Routed(rows, weights, counts, offsets, (origins, slots))


def combine(
    rows: Tensor,
    handle: tuple[Tensor, ...],
    group: ExpertGroup,
    *,
    weights: Tensor | None = None,
    headroom: int = 2,
    tag: int | LayerTag = 0,
) -> Tensor:
    """Sends rows back, and returns each token's sum of its rows: [T, H].

    Args:
        rows: [N, H], in the order of `routed.rows`. Padding rows are never read.
        handle: `routed.handle`, from the `dispatch` that these rows answer.
        group: Every rank of it must make this call.
        weights: [N] factors for the rows, such as `routed.weights`; float32 or the rows' dtype.
        headroom: SMs to leave free. It never changes the result.
        tag: Any int64 that says which layer this is. Ranks whose tags differ get an `OutOfStepError`.
    """
    if not (isinstance(rows, Tensor) and (weights is None or isinstance(weights, Tensor))):
        _require("combine", Tensor, rows=rows, weights=rows if weights is None else weights)
    if isinstance(handle, Routed) or not (isinstance(handle, (tuple, list)) and all(map(torch.is_tensor, handle))):
        raise TypeError(f"combine: handle must be routed.handle, a tuple of tensors, got {type(handle).__name__}")
    anchor, serial = _join("combine", group)
    if type(headroom) is not int:
        _require_integers("combine", headroom=headroom)
    tag = _tag_number("combine", tag)
    return _combine.combine(rows, handle, group.name, headroom, weights, anchor, tag, 0 if serial is None else serial)


def mega_moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    down: Tensor | Quantized,
    group: ExpertGroup | None = None,
    *,
    activation: Activation = SwiGLU(),  # noqa: B008 (it is frozen)
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    fp8_activations: bool = False,
    saved_rows: int | None = None,
    headroom: int = 2,
    tag: int | LayerTag = 0,
) -> Tensor:
    """Dispatch, the experts and combine as one op. Returns a tensor like x.

    `y[t] = sum_k w[t, k] * (down[e] @ act(gate_up[e] @ x[t] + gate_up_bias[e]) + down_bias[e])`, `e = ids[t, k]`.

    Args:
        x: [T, H] tokens, or [..., H] with any leading sizes.
        expert_ids: [T, K] or [..., K] global expert ids, int32 or int64. -1 means no expert.
        expert_weights: [T, K] or [..., K] router weights, float32 or x's dtype.
        gate_up: [L, 2I, H] with the gate's rows first, or a pair `(gate, up)` of [L, I, H]. [L, I, H] with no gate.
        down: [L, H, I]. Like `gate_up`, it may be a transposed view. All matrices may be `Quantized`, in one format.
        group: Every rank of it must make this call. None is one rank that owns every expert.
        activation: `SwiGLU(...)`, `GeGLU()` or `ReLU2()`.
        interleaved: Whether the rows of `gate_up` alternate between gate and up.
        gate_up_bias: [L, 2I], ordered like the rows of `gate_up`. [L, I] with no gate.
        down_bias: [L, H].
        gate_up_lora: An adapter on `gate_up`: `a` is [L, r, H], and `b` is [L, 2I, r], ordered like the bias.
        down_lora: An adapter on `down`: `a` is [L, r, I], and `b` is [L, H, r].
        fp8_activations: Whether MXFP4 experts round x and the activations to FP8, as FP8 experts always do.
        saved_rows: How many received rows keep their pre-activations for backward, which recomputes the rest.
            The default is T * K. It never changes the result. Quantised experts keep none.
        headroom: SMs to leave free. It never changes the result.
        tag: Any int64 that says which layer this is. Ranks whose tags differ get an `OutOfStepError`.
    """
    if spmd.checking():
        return spmd.token_by_token(mega_moe, **locals())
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
    # Decoding feels each call, so the ones that only word a refusal are behind a test.
    if not (
        isinstance(x, Tensor)
        and isinstance(expert_ids, Tensor)
        and isinstance(expert_weights, Tensor)
        and isinstance(gate_up, Tensor)
        and isinstance(down, Tensor)
    ):
        _require("mega_moe", Tensor, x=x, expert_ids=expert_ids, expert_weights=expert_weights)
        _require("mega_moe", Tensor, gate_up=gate_up, down=down)
    if type(headroom) is not int or type(interleaved) is not bool or type(fp8_activations) is not bool:
        _require_integers("mega_moe", headroom=headroom)
        _require("mega_moe", bool, interleaved=interleaved, fp8_activations=fp8_activations)
    if gate_up_bias is not None:
        _require("mega_moe", Tensor, gate_up_bias=gate_up_bias)
    if down_bias is not None:
        _require("mega_moe", Tensor, down_bias=down_bias)
    if not isinstance(activation, Activation):
        raise TypeError(f"mega_moe: activation must be torch_ep.SwiGLU(...), GeGLU() or ReLU2(), got {activation!r}")
    tag = _tag_number("mega_moe", tag)
    name = anchor = serial = shape = None
    if group is not None:
        anchor, serial = _join("mega_moe", group)
        name = group.name
    if x.dim() not in (2, 0):
        strided("mega_moe", "x", x)
        shape = x.shape
        expert_ids, expert_weights = _flat("expert_ids", expert_ids, x), _flat("expert_weights", expert_weights, x)
        x = _flat("x", x, x)
    if saved_rows is not None:
        _require_integers("mega_moe", saved_rows=saved_rows)
        if not torch.is_grad_enabled():
            saved_rows = torch.sym_min(saved_rows, 0)  # nothing is kept, and a negative one is still refused
        elif not torch.compiler.is_compiling():  # In a graph, the bound would bring guards.
            saved_rows = torch.sym_min(saved_rows, expert_ids.numel() if group is None else group._most_rows)
    alpha, limit, up_offset = activation._settings()
    rest: tuple[Any, ...] = ()
    if gate_up_lora is not None or down_lora is not None or fp8_activations:
        rest = *_adapter("gate_up_lora", gate_up_lora), *_adapter("down_lora", down_lora), fp8_activations
    y, _ = _mega_moe.mega_moe(
        *(x, expert_ids, expert_weights, gate_up, down, name, headroom, saved_rows, anchor),
        *(up, gate_up_bias, down_bias, interleaved, activation._name, alpha, limit, up_offset),
        *(gate_up_scales, up_scales, down_scales, tag, 0 if serial is None else serial),
        *rest,
    )
    if group is not None and serial is not None:
        _add_counts(group, expert_ids)
    return y if shape is None else y.view(shape)


def _adapter(name: str, adapter: LoRA | None) -> tuple[Tensor | None, Tensor | None, float]:
    if adapter is None:
        return None, None, 1.0
    if not isinstance(adapter, LoRA):
        raise TypeError(f"mega_moe: {name} must be a torch_ep.LoRA(a, b, scale), got {type(adapter).__name__}")
    a, b, scale = adapter
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        _require("mega_moe", Tensor, **{f"{name}.a": a, f"{name}.b": b})
    if isinstance(scale, bool) or not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"mega_moe: {name}.scale must be of type float, got {type(scale).__name__}")
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        scale = guard_scalar(scale)  # The op needs a number.
    return a, b, float(scale)


def _flat(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """One row for each token of x. Routers often have flattened theirs already."""
    if tensor.dim() == 2:
        return tensor
    if tensor.dim() != x.dim() or tensor.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"mega_moe: {name} must be [T, K], or have the leading sizes of x, {list(x.shape[:-1])}, "
            f"got {list(tensor.shape)}"
        )
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def rail_barrier(group: ExpertGroup, *, tag: int = 0) -> None:
    """Waits, in stream order, for the ranks that have this rank's index in the other domains.

    Args:
        group: With one domain, a rank has no peer on its rail.
        tag: 0 to 15. Each tag counts its own rounds.
    """
    _, serial = _join("rail_barrier", group)
    _require_integers("rail_barrier", tag=tag)
    like = torch.empty(0, dtype=torch.bfloat16, device=group._device)
    _rail_barrier.rail_barrier(like, group.name, tag, 0 if serial is None else serial)


def _join(op: str, group: ExpertGroup) -> tuple[Tensor | None, int | None]:
    """An op's anchor, and its serial if Dynamo is compiling it. An exported program holds no such state.

    A peer's backward may need this rank's, whatever this rank needs: hence the anchor.
    """
    if not isinstance(group, ExpertGroup):
        _require(op, ExpertGroup, group=group)
    if group._lifetime.closed:  # The op gets only the name, which a later group may have taken.
        raise closed_error(group.name)
    anchored, compiled = group.world_size > 1 and torch.is_grad_enabled(), is_dynamo_compiling()
    if (anchored or compiled) and tracing.is_exporting():
        return None, None
    return _ANCHOR if anchored else None, group._serial if compiled else None


def _add_counts(group: ExpertGroup, like: Tensor) -> None:
    share = group._config.local_experts
    if not like.is_meta:
        counts = _counts.take_counts(like, group.name, share)
        group.expert_load.add_(counts[:share])
        group.computed_rows.add_(counts[share])


def _tag_number(op: str, tag: int | LayerTag) -> int:
    if type(tag) is not int:
        if isinstance(tag, LayerTag):
            return tag.dynamic if is_dynamo_compiling() and not tracing.is_exporting() else tag.number
        _require_integers(op, tag=tag)
    elif not is_dynamo_compiling() and not _LEAST_TAG <= tag <= _MOST_TAG:
        raise ValueError(f"{op}: tag must fit an int64, got {tag}")
    return tag


def _require(op: str, kind: type, **arguments: Any) -> None:
    """The dispatcher refuses a wrong type too, but with a RuntimeError and the whole schema."""
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise TypeError(f"{op}: {name} must be of type {kind.__name__}, got {type(value).__name__}")


def _require_integers(op: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, (torch.SymInt, Integral))):
            raise TypeError(f"{op}: {name} must be of type int, got {type(value).__name__}")
