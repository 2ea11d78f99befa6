"""`dispatch`, its form for FP8 tokens, the count that sizes them, and their backward."""

import torch
from torch import Tensor

from . import _checks, _quantized

SCHEMA = (
    "dispatch(Tensor x, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt capacity, "
    "SymInt headroom=2, int align=1, Tensor? anchor=None) "
    "-> (Tensor rows, Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots)"
)
# `scales` comes out first because opcheck sums the outputs in the dtype of the first.
FP8_SCHEMA = (
    "_dispatch_fp8(Tensor data, Tensor scales, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, "
    "SymInt capacity, SymInt headroom, int align, Tensor? anchor) "
    "-> (Tensor scales, Tensor data, Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots)"
)
# It takes all of dispatch's tensors so that a wrong one is refused before any rank is met.
COUNT_SCHEMA = (
    "_count(Tensor x, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt headroom, "
    "int align) -> Tensor"
)
BACKWARD_SCHEMA = (
    "_dispatch_backward(Tensor rows, Tensor weights, Tensor[] handle, str group, SymInt headroom) "
    "-> (Tensor x, Tensor expert_weights)"
)


def check(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, local_experts: int, capacity: int, headroom: int, align: int
) -> tuple[int, int, int]:
    """T, H and K."""
    sizes = _checks.routing("dispatch", x, expert_ids, expert_weights)
    _checks.in_range("dispatch", "local_experts", local_experts, 1, _checks.MAX_EXPERTS)
    _checks.in_range("dispatch", "capacity", capacity, 0)
    _checks.in_range("dispatch", "headroom", headroom, 0)
    _checks.in_range("dispatch", "align", align, 1, _checks.MAX_ROWS // local_experts)
    return sizes


def fake(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: str,
    local_experts: int,
    capacity: int,
    headroom: int = 2,
    align: int = 1,
    anchor: Tensor | None = None,
) -> tuple[Tensor, ...]:
    tokens, hidden, top_k = check(x, expert_ids, expert_weights, local_experts, capacity, headroom, align)
    return (
        x.new_empty(capacity, hidden),
        expert_weights.new_empty(capacity),
        x.new_empty(local_experts, dtype=torch.int64),
        x.new_empty(local_experts, dtype=torch.int32),
        x.new_empty(capacity, dtype=torch.int32),
        x.new_empty(tokens, top_k, dtype=torch.int32),
    )


def carrier(weights: torch.dtype) -> torch.dtype:
    """The 16-bit dtype that FP8 tokens travel as: one that their router weights may go with."""
    return torch.float16 if weights == torch.float16 else torch.bfloat16


def check_fp8(data: Tensor, scales: Tensor, expert_weights: Tensor) -> Tensor:
    """A stand-in for x in the other checks, which takes no memory."""
    kind, shape = _quantized.describe("dispatch", "x", data, scales)
    if kind != "FP8":
        raise TypeError(f"dispatch: a quantised x must be FP8, got {kind}")
    return scales.new_empty((), dtype=carrier(expert_weights.dtype)).expand(shape)


def fake_fp8(
    data: Tensor,
    scales: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: str,
    local_experts: int,
    capacity: int,
    headroom: int,
    align: int,
    anchor: Tensor | None,
) -> tuple[Tensor, ...]:
    like = check_fp8(data, scales, expert_weights)
    rows, *rest = fake(like, expert_ids, expert_weights, group, local_experts, capacity, headroom, align)
    return scales.new_empty(capacity, scales.shape[1]), data.new_empty(rows.shape), *rest


def fake_count(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, group: str, local_experts: int, headroom: int, align: int
) -> Tensor:
    check(x, expert_ids, expert_weights, local_experts, 0, headroom, align)
    return x.new_empty((), dtype=torch.int64)


def fake_backward(
    rows: Tensor, weights: Tensor, handle: list[Tensor], group: str, headroom: int
) -> tuple[Tensor, Tensor]:
    slots = handle[1]
    return rows.new_empty(slots.shape[0], rows.shape[1]), weights.new_empty(slots.shape)
