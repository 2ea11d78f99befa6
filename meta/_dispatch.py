"""`dispatch`, its form for FP8 tokens, the count that sizes them, and their backward."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _quantized
from ._arguments import Anchor, Fixed, Plain, Role, RouterWeights, Rows, Symbolic, Table, Text


class Arguments(NamedTuple):
    x: Rows
    expert_ids: Plain
    expert_weights: RouterWeights
    group: Text
    local_experts: Fixed
    capacity: Symbolic
    headroom: Symbolic = 2
    align: Fixed = 1
    anchor: Anchor = None
    tag: Symbolic = 0
    serial: Symbolic = 0


class QuantizedArguments(NamedTuple):
    data: Plain
    scales: Plain
    expert_ids: Plain
    expert_weights: Annotated[Tensor, Role("Tensor", gradient="weights")]
    group: Text
    local_experts: Fixed
    capacity: Symbolic
    headroom: Symbolic
    align: Fixed
    anchor: Anchor
    source: Annotated[Tensor | None, Role("Tensor?", gradient="x")] = None  # as in `Quantized`
    tag: Symbolic = 0
    serial: Symbolic = 0


class CountArguments(NamedTuple):
    """It takes all of dispatch's tensors so that a wrong one is refused before any rank is met."""

    x: Rows
    expert_ids: Plain
    expert_weights: RouterWeights
    group: Text
    local_experts: Fixed
    headroom: Symbolic
    align: Fixed
    tag: Symbolic = 0


TABLE, QUANTIZED_TABLE, COUNT_TABLE = Table(Arguments), Table(QuantizedArguments), Table(CountArguments)
_ROUTING = "Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots"
SCHEMA = f"dispatch({TABLE.signature}) -> (Tensor rows, {_ROUTING})"
# `scales` comes out first because opcheck sums the outputs in the dtype of the first.
QUANTIZED_SCHEMA = (
    f"_dispatch_quantized({QUANTIZED_TABLE.signature}) -> (Tensor scales, Tensor data, {_ROUTING}, Tensor source)"
)
# The same without a source, as exported programs of format 1 hold it.
FP8_SCHEMA = (
    "_dispatch_fp8(Tensor data, Tensor scales, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, "
    f"SymInt capacity, SymInt headroom, int align, Tensor? anchor) -> (Tensor scales, Tensor data, {_ROUTING})"
)
COUNT_SCHEMA = f"_count({COUNT_TABLE.signature}) -> Tensor"
BACKWARD_SCHEMA = (
    "_dispatch_backward(Tensor rows, Tensor weights, Tensor[] handle, str group, SymInt headroom, SymInt tag=0, "
    "SymInt serial=0) -> (Tensor x, Tensor expert_weights)"
)


def check(x: Tensor, arguments: Arguments | QuantizedArguments | CountArguments, capacity: int) -> tuple[int, int, int]:
    """T, H and K."""
    sizes = _checks.routing("dispatch", x, arguments.expert_ids, arguments.expert_weights)
    _checks.in_range("dispatch", "local_experts", arguments.local_experts, 1, _checks.MAX_EXPERTS)
    _checks.in_range("dispatch", "capacity", capacity, 0)
    _checks.in_range("dispatch", "headroom", arguments.headroom, 0)
    _checks.in_range("dispatch", "align", arguments.align, 1, _checks.MAX_ROWS // arguments.local_experts)
    return sizes


def _fake_routing(x: Tensor, arguments: Arguments | QuantizedArguments) -> tuple[Tensor, ...]:
    tokens, _, top_k = check(x, arguments, arguments.capacity)
    return (
        arguments.expert_weights.new_empty(arguments.capacity),
        x.new_empty(arguments.local_experts, dtype=torch.int64),
        x.new_empty(arguments.local_experts, dtype=torch.int32),
        x.new_empty(arguments.capacity, dtype=torch.int32),
        x.new_empty(tokens, top_k, dtype=torch.int32),
    )


def fake(*args: Any) -> tuple[Tensor, ...]:
    arguments = Arguments(*args)
    routing = _fake_routing(arguments.x, arguments)
    return arguments.x.new_empty(arguments.capacity, arguments.x.shape[1]), *routing


def carrier(weights: torch.dtype) -> torch.dtype:
    """The 16-bit dtype that FP8 tokens travel as: one that their router weights may go with."""
    return torch.float16 if weights == torch.float16 else torch.bfloat16


def check_fp8(data: Tensor, scales: Tensor, expert_weights: Tensor, source: Tensor | None) -> Tensor:
    """A stand-in for x in the other checks, which takes no memory."""
    kind, shape = _quantized.describe("dispatch", "x", data, scales)
    if kind != "FP8":
        raise TypeError(f"dispatch: a quantised x must be FP8, got {kind}")
    if source is not None:
        _checks.beside("dispatch", "x.source", source, "[T, H]", shape, _checks.FLOATS, data.device)
    return scales.new_empty((), dtype=carrier(expert_weights.dtype)).expand(shape)


def rows_source(arguments: QuantizedArguments) -> Tensor:
    """What the rows' gradient flows into: [N, H] in one element. Without a source it is empty."""
    if arguments.source is None:
        return arguments.expert_weights.new_empty(0)
    return arguments.source.new_empty_strided((arguments.capacity, arguments.data.shape[1]), (0, 0))


def fake_quantized(*args: Any) -> tuple[Tensor, ...]:
    arguments = QuantizedArguments(*args)
    data, scales, capacity = arguments.data, arguments.scales, arguments.capacity
    routing = _fake_routing(check_fp8(data, scales, arguments.expert_weights, arguments.source), arguments)
    row_scales = scales.new_empty(capacity, scales.shape[1], dtype=torch.float32)
    return row_scales, data.new_empty(capacity, data.shape[1]), *routing, rows_source(arguments)


def fake_count(*args: Any) -> Tensor:
    arguments = CountArguments(*args)
    check(arguments.x, arguments, 0)
    return arguments.x.new_empty((), dtype=torch.int64)


def check_backward(rows: Tensor, weights: Tensor, handle: list[Tensor]) -> tuple[int, int, int]:
    """T, H and K. A saved-tensor hook may have given back anything for the handle."""
    op, device = "dispatch backward", rows.device
    hidden = _checks.matrix(op, "the rows' gradient", rows, "[N, H]")[1]
    count, tokens, top_k = _checks.handle(op, handle, device)
    _checks.beside(op, "the rows' gradient", rows, "[N, H]", (count, hidden), _checks.FLOATS, device)
    _checks.beside(op, "the weights' gradient", weights, "[N]", (count,), _checks.FLOATS, device)
    return tokens, hidden, top_k


def fake_backward(rows: Tensor, weights: Tensor, handle: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    tokens, hidden, top_k = check_backward(rows, weights, handle)
    return rows.new_empty(tokens, hidden), weights.new_empty(tokens, top_k)
