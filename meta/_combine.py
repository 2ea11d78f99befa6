"""`combine` and its backward."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from . import _checks
from ._arguments import Anchor, Handle, Role, Rows, Symbolic, Table, Text


class Arguments(NamedTuple):
    rows: Rows
    handle: Handle
    group: Text
    headroom: Symbolic = 2
    weights: Annotated[Tensor | None, Role("Tensor?", gradient="weights", cast="wide")] = None
    anchor: Anchor = None
    tag: Symbolic = 0
    serial: Symbolic = 0


TABLE = Table(Arguments)
SCHEMA = f"combine({TABLE.signature}) -> Tensor"
BACKWARD_SCHEMA = (
    "_combine_backward(Tensor tokens, Tensor[] handle, str group, SymInt headroom, SymInt tag=0, SymInt serial=0) "
    "-> Tensor"
)


def check(arguments: Arguments) -> tuple[int, int, int]:
    """T, H and K."""
    rows, weights, device = arguments.rows, arguments.weights, arguments.rows.device
    count, hidden = _checks.matrix("combine", "rows", rows, "[N, H]")
    dispatched, tokens, top_k = _checks.handle("combine", arguments.handle, device)
    if _checks.known(count != dispatched):
        raise ValueError(f"combine: rows has {count} rows, but the dispatch of this handle gave {dispatched}")
    if weights is not None:
        _checks.beside("combine", "weights", weights, "[N]", (count,), (torch.float32, rows.dtype), device)
    _checks.in_range("combine", "headroom", arguments.headroom, 0)
    return tokens, hidden, top_k


def fake(*args: Any) -> Tensor:
    arguments = Arguments(*args)
    tokens, hidden, _ = check(arguments)
    return arguments.rows.new_empty(tokens, hidden)


def check_backward(tokens: Tensor, handle: list[Tensor]) -> tuple[int, int, int]:
    """N, H and K. A saved-tensor hook may have given back anything for the handle."""
    op = "combine backward"
    hidden = _checks.matrix(op, "grad", tokens, "[T, H]")[1]
    count, length, top_k = _checks.handle(op, handle, tokens.device)
    _checks.beside(op, "grad", tokens, "[T, H]", (length, hidden), (tokens.dtype,), tokens.device)
    return count, hidden, top_k


def check_saved(grad_rows: Tensor, rows: Tensor | None, weights: Tensor) -> None:
    """What backward multiplies by, where a wrong shape could broadcast."""
    op, dtype, device = "combine backward", grad_rows.dtype, grad_rows.device
    _checks.beside(op, "weights", weights, "[N]", (grad_rows.shape[0],), (torch.float32, dtype), device)
    if rows is not None:
        _checks.beside(op, "rows", rows, "[N, H]", tuple(grad_rows.shape), (dtype,), device)


def fake_backward(tokens: Tensor, handle: list[Tensor], *_: Any) -> Tensor:
    count, hidden, _top_k = check_backward(tokens, handle)
    return tokens.new_empty(count, hidden)
