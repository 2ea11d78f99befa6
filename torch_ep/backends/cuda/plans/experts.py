"""The experts' tensors as the fused kernels take them: shapes and strides, with their addresses left open.

L experts, H hidden, I intermediate.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans.plan import Fields, Map, Value, named
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.runtime.tensor_maps import MapShape
from torch_ep.meta._activations import Activation


class Stack(NamedTuple):
    """A matrix for each expert, of contiguous lines. A bias is one line. Widths and strides are bytes."""

    address: Value
    width: int
    lines: int
    line_stride: int
    expert_stride: int


class Factor(NamedTuple):
    """An adapter's `a` or `b`, as a value for each expert, feature and rank. Its strides count values."""

    name: str  # of its address
    wide: bool  # float32
    features: int
    expert_stride: int
    feature_stride: int
    rank_stride: int


class Adapter(NamedTuple):
    a: Factor
    b: Factor
    rank: int
    scale: float


class Layer(NamedTuple):
    """This rank's experts."""

    variant: Variant  # of the forward, pulling its rows
    experts: int  # L
    activation: Activation
    stacks: tuple[tuple[str, Stack], ...]  # by the names of `Experts`' tensors, of those that are there
    adapters: tuple[Adapter | None, Adapter | None] = None, None  # on `gate_up`, and on `down`

    def has(self, name: str) -> bool:
        return name in dict(self.stacks)


def stack(name: str, width: int, lines: int, line_stride: int, expert_stride: int) -> tuple[str, Stack]:
    return name, Stack(named(name), width, lines, line_stride, expert_stride)


def matrix_maps(variant: Variant, stacks: Mapping[str, Stack], count: int, read_once: bool) -> dict[int, Map]:
    matrices = {C.kGate: stacks["gate_up"], C.kDown: stacks["down"]}
    if "up" in stacks:
        matrices[C.kUp] = stacks["up"]
    elif variant.gated and not variant.interleaved:
        both, half = stacks["gate_up"], variant.intermediate
        gate = both._replace(width=2 * half) if variant.gate_up_transposed else both._replace(lines=half)
        step = 2 * half if variant.gate_up_transposed else half * both.line_stride
        matrices |= {C.kGate: gate, C.kUp: gate._replace(address=gate.address + step)}
    return {
        index: Map(
            each.address,
            MapShape(
                width=each.width,
                lines=each.lines,
                matrices=count,
                line_stride=each.line_stride,
                matrix_stride=each.expert_stride,
                box_width=variant.box * variant.matrix_bits // 8,
                box_lines=variant.box,
                swizzled=not variant.backward or variant.matrix_bits == 16,  # The backward expands packed lines itself.
                read_once=read_once,
            ),
        )
        for index, each in sorted(matrices.items())
    }


def scales(variant: Variant, stacks: Mapping[str, Stack]) -> list[Fields]:
    """The `Scales` of the gate, of up and of down, or none."""
    if "down_scales" not in stacks:
        return []
    element_bytes = 4 if variant.matrix_bits == 8 else 1

    def of(name: str, first_line: int, lines: int, columns: int) -> Fields:
        each = stacks[name]
        strides = {"expert_stride": each.expert_stride // element_bytes, "stride": each.line_stride // element_bytes}
        return {"data": each.address, **strides, "first_line": first_line, "lines": lines, "columns": columns}

    hidden, half = variant.hidden, variant.intermediate
    gate = of("gate_up_scales", 0, 2 * half if variant.interleaved else half, hidden)
    up = of("up_scales", 0, half, hidden) if "up_scales" in stacks else of("gate_up_scales", half, half, hidden)
    return [gate, up, of("down_scales", 0, hidden, half)]


def biases(stacks: Mapping[str, Stack]) -> Fields:
    return {name: stacks[name].address for name in ("gate_up_bias", "down_bias") if name in stacks}
