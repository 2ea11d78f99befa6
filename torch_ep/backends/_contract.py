"""What a back end is given, and what it provides.

T tokens on this rank, H hidden, I intermediate, E experts, L experts per rank, K top-k, R ranks, N rows.

The ops check arguments before they call a back end, and turn `fault()` into exceptions. A back end never raises a
fault: it records the first one, tells its peers, and from then on returns NaN in float outputs, 0 in counts and
offsets, and -1 in handles. Inputs may have any strides. Outputs are fresh, and contiguous unless said otherwise.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_ep._lora import LoRA
from torch_ep.backends._faults import Fault
from torch_ep.backends._signature import Signature
from torch_ep.meta._activations import Activation


@dataclass(frozen=True)
class Config:
    """A group's settings, equal on all of its ranks."""

    world_size: int
    ranks_per_domain: int
    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    timeout: float
    intermediate: int = 0  # the largest I of an expert that can be borrowed
    spare_experts: int = 0

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.world_size


class Members(Protocol):
    """The ranks of a group as its hosts see them: processes, threads of one process, or one rank alone."""

    rank: int
    global_ranks: list[int]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank. Blocks until all have called, so it is a host barrier too."""

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        """Collective. This rank's `nbytes` of peer memory (uint8, not zeroed), and the address of every rank's."""

    def all_or_none(self, step: str) -> AbstractContextManager[None]:
        """Collective. If the block raises on any rank, it raises `Unavailable` on all."""

    def heed(self) -> None:
        """For a rank that waits for a library inside `all_or_none`: leaves the block if a peer has."""

    @property
    def runner(self) -> Any:
        """None for processes. Threads that share a GPU have a `cuda.run.Runner`, which paces their launches."""


class Counters(NamedTuple):
    """Where a call adds its rows. Both are int64, on the device."""

    load: Tensor  # [L]: by the expert that they chose, of those that this rank owns
    computed: Tensor  # a scalar: those that this rank computed, for its own experts or for borrowed ones


class Call(NamedTuple):
    """What every op is given beside its tensors."""

    headroom: int
    signature: Signature
    counters: Counters | None = None  # only `dispatch` and `mega_moe` look at it
    # For a split `mega_moe_backward`. A pass that wants no gradient of the experts gets it empty, and may resize and
    # fill it. The next pass gets it back if this rank's gradient is the same, which says nothing of its peers'.
    memo: Tensor | None = None


class Experts(NamedTuple):
    """This rank's experts. Any of the matrices may be a transposed view.

    With scales, all of the matrices are quantised, in one format. For a matrix [L, out, in]:
    - FP8: float8_e4m3fn, with float32 scales [L, ceil(out / 128), ceil(in / 128)]. H and I are multiples of 16.
      The forward rounds x and the activations to FP8, with a scale of amax / 448 for every 128 values of a row.
    - MXFP4: uint8 [L, out, in / 2], low nibble first, with uint8 exponents [L, out, in / 32]. The forward is that of
      the matrices dequantised to x's dtype. With `fp8_activations`, it rounds x and the activations as above.
    Either way nothing is saved, the backward is that of the dequantised matrices, and they get no gradient.

    An adapter has r from 1 to 128, and each of its tensors is float32 or has x's dtype. Its shapes are the same when
    its matrix is a transposed view, or a pair. `a` and `b` are rounded to x's dtype, and so is
    `low = scale * (rows @ a.T)`. Then `low @ b.T` joins the float32 sum of the matrix's product, which keeps its bits
    if `b` is zero. (A library's 16-bit GEMM gives that sum already rounded.) In an FP8 forward, `rows` are taken before
    or after their rounding to FP8. Backward rounds `scale * (gradient @ b)` as forward rounds `low`.
    """

    gate_up: Tensor  # [L, 2I, H]; or [L, I, H]: the gate when `up` is given, or all that an ungated activation has
    up: Tensor | None
    down: Tensor  # [L, H, I]
    gate_up_bias: Tensor | None  # [L, 2I]
    down_bias: Tensor | None  # [L, H]
    interleaved: bool
    activation: Activation
    gate_up_scales: Tensor | None = None
    up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    gate_up_lora: LoRA | None = None  # a is [L, r, H]; b is [L, 2I, r] like `gate_up_bias`, or [L, I, r] with no gate
    down_lora: LoRA | None = None  # a is [L, r, I]; b is [L, H, r]
    fp8_activations: bool = False

    @property
    def fp8(self) -> bool:
        """Whether the forward rounds x and the activations to FP8."""
        return self.fp8_activations or self.down.dtype == torch.float8_e4m3fn

    @property
    def adapted(self) -> bool:
        return self.gate_up_lora is not None or self.down_lora is not None


class Handle(NamedTuple):
    """How to send rows back. What a value means is the back end's own affair, except that -1 is "no row"."""

    origins: Tensor  # [N] int32: where each row came from
    slots: Tensor  # [T, K] int32: where each of this rank's slots went


class Dispatched(NamedTuple):
    rows: Tensor  # [N, H]
    weights: Tensor  # [N], in the dtype that they were given in
    counts: Tensor  # [L] int64
    offsets: Tensor  # [L] int32
    handle: Handle


class Needs(NamedTuple):
    """Which gradients this rank wants. Ranks may differ."""

    x: bool
    weights: bool
    gate_up: bool
    down: bool
    gate_up_bias: bool
    down_bias: bool
    gate_up_lora_a: bool = False
    gate_up_lora_b: bool = False
    down_lora_a: bool = False
    down_lora_b: bool = False

    @property
    def of_experts(self) -> bool:
        return any(self._replace(x=False, weights=False))


class MatrixSums(NamedTuple):
    """Float32 tensors that the matrices' gradients are added to, in place of being returned.

    Each has the shape and the strides that `Gradients` gives. After a fault they may hold anything.
    """

    gate_up: Tensor | None = None
    down: Tensor | None = None


class Gradients(NamedTuple):
    """None where not needed. Each has the dtype of its input.

    A matrix's gradient is the `.mT` of a contiguous tensor if the matrix has `stride(1) == 1`, else contiguous.
    An adapter's is always contiguous, and is rounded once, to its own dtype.
    """

    x: Tensor | None
    weights: Tensor | None
    gate_up: Tensor | None  # [L, 2I, H], also for a (gate, up) pair, where the gate decides the strides
    down: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_lora_a: Tensor | None = None
    gate_up_lora_b: Tensor | None = None
    down_lora_a: Tensor | None = None
    down_lora_b: Tensor | None = None


class Backend(Protocol):
    name: str  # "cuda" or "collective"

    def count(self, ids: Tensor, align: int, call: Call) -> Tensor:
        """The N that `dispatch` needs, padding included: an int64 scalar on the device. 0 after a fault."""

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, call: Call) -> Dispatched:
        """Sends tokens to their experts."""

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, call: Call) -> tuple[Tensor, Tensor]:
        """Each token's plain sum of `rows`, [T, H], and `weights` [N] back in their slots, [T, K], 0 where no row."""

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, call: Call) -> Tensor:
        """Each token's sum of its rows, each times its weight."""

    def combine_backward(self, tokens: Tensor, handle: Handle, call: Call) -> Tensor:
        """Each row's token, [N, H], unweighted; 0 in padding rows."""

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        """y, and the pre-activations of the first received rows.

        Those are [saved_rows, 2I], or I wide with no gate, in x's dtype, with 0 wherever nothing is kept.

        If `experts.fp8`, a back end that serves one of several domains gets x as it crossed the network: as FP8 rows
        (see `_formats.fp8_row_bytes`), viewed as x's dtype.
        """

    def mega_moe_backward(
        self,
        grad: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        saved: Tensor,
        needs: Needs,
        sums: MatrixSums,
        call: Call,
    ) -> Gradients:
        """Routes again from `ids`, and recomputes the pre-activations that `saved` lacks."""

    def rail_barrier(self, tag: int) -> None:
        """Joins this rank's rail."""

    def fault(self) -> Fault | None:
        """The first fault that has reached the host. Cheap, and never waits for the device."""

    def synchronize(self) -> None:
        """Waits for the queued ops."""

    def reset(self) -> None:
        """Collective: forgets the fault."""

    def close(self) -> None:
        """Frees the workspace. Not collective, but it lets the queued ops end first."""


class Kernels(Backend, Protocol):
    """The back end that a group prefers, which takes only 16-bit rows."""

    def announce(self, op: str, call: Call) -> None:
        """For a call that this rank makes on the other back end. If a peer makes it here, both get a fault."""

    def keep(self, *tensors: Tensor) -> None:
        """Holds the group's counters until it is closed, and every CUDA graph that points at them has gone."""
