"""The variants of the kernels: what each is compiled for. A call's T and headroom are never part of one."""

from typing import NamedTuple

import torch

from torch_ep.backends.cuda.runtime import Source
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.meta._activations import KINDS

_NARROW = 512  # intermediate features, below which moving rows costs more than multiplying them
_NARROW_LINKED = 1024  # the same, for rows that cross NVLink

# The file of each kernel that depends on the dtype alone.
SMALL_KERNELS = {
    "barrier": "barrier.cu",
    "publish": "publish.cu",
    "quantize": "quantize.cu",
    "pack_adapters": "pack_adapters.cu",
    "histogram": "sort.cu",
    "sort": "sort.cu",
    "plan": "plan.cu",
    "plan_few": "plan_few.cu",
    "invert": "dispatch.cu",
    "dispatch": "dispatch.cu",
    "combine": "combine.cu",
    "finish": "finish.cu",
    "balance": "balance.cu",
    "await_lenders": "balance.cu",
    "lend": "lend.cu",
    "repay": "repay.cu",
    "route": "route.cu",
    "pack": "route.cu",
}


class Variant(NamedTuple):
    """One of the fused GEMM kernels. Tokens have H features, and activations I."""

    hidden: int
    intermediate: int
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16
    matrix_bits: int = 16  # the format: 8 is FP8, and 4 is MXFP4
    fp8_activations: bool = False  # MXFP4 matrices meet FP8 rows in the forward, as FP8 matrices always do
    activation: str = "swiglu"
    interleaved: bool = False
    gate_up_transposed: bool = False
    down_transposed: bool = False
    gathers: bool = False  # the source of the rows: this rank's memory, read in place, and not a ring of pulled rows
    on_chip: bool = False  # a forward that gathers, and whose activations stay in registers between its two GEMMs
    linked: bool = False  # its rows come from peers too
    borrows: bool = False  # it can compute experts of other ranks too
    adapted: bool = False  # it takes adapters, of any r

    @property
    def cooperative(self) -> bool:
        """Whether both warpgroups share each tile, as in a quantised forward."""
        return self.matrix_bits < 16 and not self.backward

    @property
    def fp8_rows(self) -> bool:
        return self.cooperative and (self.matrix_bits == 8 or self.fp8_activations)

    @property
    def name(self) -> str:
        if self.on_chip:
            return "forward_on_chip"
        if self.fp8_rows and self.matrix_bits == 4:
            return "forward_fp4_fp8"
        return "backward" if self.backward else f"forward_fp{self.matrix_bits}" if self.cooperative else "forward"

    @property
    def gated(self) -> bool:
        return KINDS[self.activation].gated

    @property
    def pre_activations(self) -> int:
        """How many a row has."""
        return self.intermediate * (1 + self.gated)

    @property
    def row_element_bytes(self) -> int:
        return 1 if self.fp8_rows else 2

    @property
    def tile_rows(self) -> int:
        return int(C.kCooperativeRows if self.cooperative or self.on_chip else C.kTileRows)

    @property
    def box(self) -> int:
        """The lines in half a tile of a matrix, and the elements of depth in a stage."""
        return int(C.kBox * (1 + self.cooperative))

    @property
    def can_gather(self) -> bool:
        in_place = not self.linked and self.hidden % C.kBox == 0
        return self.narrow and in_place and self.matrix_bits == 16 and not self.adapted

    @property
    def narrow(self) -> bool:
        return self.intermediate < (_NARROW_LINKED if self.linked else _NARROW)

    @property
    def stages(self) -> int:
        """Cooperative stages are larger. Narrow experts get through rows so fast that the pull needs the room more."""
        if self.fp8_rows and self.matrix_bits == 4:
            return 5  # Both operands are narrow.
        return 4 if self.cooperative or self.on_chip or (self.narrow and not self.gathers) else 5

    def source(self) -> Source:
        return Source.of(
            f"{self.name}.cu",
            self.dtype,
            hidden=self.hidden,
            intermediate=self.intermediate,
            activation=KINDS[self.activation].functor,
            interleaved=self.interleaved,
            gate_up_transposed=self.gate_up_transposed,
            down_transposed=self.down_transposed,
            matrix_bits=self.matrix_bits,
            gathers=self.gathers,
            linked=self.linked,
            borrows=self.borrows,
            adapted=self.adapted,
            stages=self.stages,
        )
