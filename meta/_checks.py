"""Checks that the ops share. Real and fake implementations both run them.

A symbolic size fails a check only when it is wrong for every value. So tracing adds no guard, and the real op, which
sees the numbers, has the last word.
"""

from operator import ne
from typing import Any

import torch
from torch import Tensor

MAX_EXPERTS = 8192
MAX_TOP_K = 32
MAX_ROWS = 2**31 - 1
MAX_TAG = 15
MAX_LORA_RANK = 128
MAX_FLOAT = torch.finfo(torch.float32).max

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
IDS = (torch.int64, torch.int32)
REAL = (Tensor, torch.nn.Parameter)  # types whose sizes are numbers, so that comparing them adds no guard


def known(condition: Any) -> bool:
    """Whether a comparison of sizes, which may be symbolic, is certain to be true."""
    if condition is False or condition is True:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # eager calls never pay for sympy

    return statically_known_true(condition)


def in_range(op: str, name: str, value: int, low: int, high: int = MAX_ROWS) -> None:
    if type(value) is int and low <= value <= high:
        return
    if known(value < low) or known(value > high):
        raise ValueError(f"{op}: {name} must be from {low} to {high}, got {value}")


def dimensions(op: str, name: str, tensor: Tensor, legend: str, count: int) -> torch.Size:
    """The tensor's shape, which must have `count` dimensions."""
    seen = tensor.shape
    if len(seen) != count:
        raise ValueError(f"{op}: {name} must be {legend}, got {list(seen)}")
    return seen


def one_of(op: str, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{op}: {name} must be {' or '.join(map(str, dict.fromkeys(dtypes)))}, got {tensor.dtype}")


def strided(op: str, name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "a nested one" if tensor.is_nested else tensor.layout
        raise TypeError(f"{op}: {name} must be a dense tensor, got {kind}")


def differ(seen: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes, which may be symbolic, are certain to."""
    return len(seen) != len(wanted) or any(map(known, map(ne, seen, wanted)))


def beside(
    op: str,
    name: str,
    tensor: Tensor,
    legend: str,
    wanted: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """A tensor that goes with the op's first argument, which is on `device`."""
    seen = tensor.shape
    if not (type(tensor) in REAL and seen == wanted) and differ(seen, wanted):
        raise ValueError(f"{op}: {name} must be {legend} = {list(wanted)}, got {list(seen)}")
    if tensor.dtype not in dtypes or tensor.device != device:
        one_of(op, name, tensor, dtypes)
        raise ValueError(f"{op}: {name} is on {tensor.device}, but the first argument is on {device}")


def matrix(op: str, name: str, tensor: Tensor, legend: str) -> torch.Size:
    """The shape of an op's first argument: tokens or rows."""
    seen = dimensions(op, name, tensor, legend, 2)
    one_of(op, name, tensor, FLOATS)
    if known((seen[1] % 8 != 0) | (seen[1] == 0)):
        raise ValueError(f"{op}: {name} is {legend} = {list(seen)}, but H must be a positive multiple of 8")
    return seen


def routing(op: str, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> tuple[int, int, int]:
    """T, H and K."""
    shape, device = matrix(op, "x", x, "[T, H]"), x.device
    top_k = dimensions(op, "expert_ids", expert_ids, "[T, K]", 2)[1]
    slots = shape[0], top_k
    beside(op, "expert_ids", expert_ids, "[T, K]", slots, IDS, device)
    beside(op, "expert_weights", expert_weights, "[T, K]", slots, (torch.float32, x.dtype), device)
    in_range(op, "K, the width of expert_ids,", top_k, 1, MAX_TOP_K)
    return shape[0], shape[1], top_k


def handle(op: str, tensors: list[Tensor], device: torch.device) -> tuple[int, int, int]:
    """N, T and K."""
    if len(tensors) != 2 or tensors[0].dim() != 1 or tensors[1].dim() != 2:
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ValueError(f"{op}: handle must be what dispatch returned, [N] and [T, K], got {shapes}")
    origins, slots = tensors
    (count,), (tokens, top_k) = origins.shape, slots.shape
    if not (origins.dtype == slots.dtype == torch.int32 and origins.device == slots.device == device):
        beside(op, "handle[0]", origins, "[N]", (count,), (torch.int32,), device)
        beside(op, "handle[1]", slots, "[T, K]", (tokens, top_k), (torch.int32,), device)
    return count, tokens, top_k


def bytes_needed(tensor: Tensor) -> int:
    """Of its storage, up to its last element. It has at least one."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
