"""The small kernels' launches: sort and publish before the first barrier, plan after it, finish after the second."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ep.backends._formats import fp8_row_bytes
from torch_ep.backends.cuda._domain import Solo
from torch_ep.backends.cuda._launch import Launcher
from torch_ep.backends.cuda._memory import carve, starts_bytes
from torch_ep.backends.cuda._source import C

_WARPS = C.kRoutingThreads // 32
_LEAST_THREADS = 128
_LEAST_CHUNK = 256  # ids
_FEW_IDS = 8192  # which every block of the sort counts sooner than one more kernel would
_SORT_COUNTERS = 24576  # words of shared memory, for as many warps as it gives a counter per expert


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _threads_for(items: int) -> int:
    """Of a block that scans. Every warp runs every step, so spare ones only slow it down."""
    return int(min(C.kRoutingThreads, 1 << (max(items, _LEAST_THREADS) - 1).bit_length()))


def scalars(tensor: Tensor | None) -> Any:
    """`tensor` must be contiguous."""
    return C.Scalars() if tensor is None else C.Scalars(tensor.data_ptr(), tensor.dtype == torch.float32)


def quantize(launcher: Launcher, rows: Tensor, target: int, in_group: bool = True) -> None:
    """Writes `rows` as FP8 rows, end to end."""
    tokens, hidden = rows.shape
    copy = rows.data_ptr(), rows.stride(0) * 2, target
    params = C.QuantizeParams(copy, tokens, hidden, fp8_row_bytes(hidden), in_group)
    launcher.spread("quantize", tokens * ceil_div(hidden, 1024) // 4, params)


def finish(
    launcher: Launcher,
    spoiled: Sequence[Tensor | None],
    zeroed: Sequence[Tensor],
    tokens: int = 0,
    row_bytes: int = 0,
    **sums: Any,
) -> None:
    """Sums the rows of `tokens` tokens, from where `sums` says.

    After a fault, `spoiled` get all bits set, which is NaN or -1, and `zeroed` get none.
    """
    fills = [(each.data_ptr(), each.nbytes, -1) for each in spoiled if each is not None]
    fills += [(each.data_ptr(), each.nbytes, 0) for each in zeroed]
    # With few tokens, several warps share each.
    spans = max(1, min(ceil_div(row_bytes, 512), ceil_div(4 * launcher.sms * C.kFinishThreads // 32, tokens or 1)))
    params = C.FinishParams(tokens=tokens, row_bytes=row_bytes, spans=spans, fills=tuple(fills), **sums)
    blocks = max(tokens * spans // 4, sum(fill[1] for fill in fills) >> 20)
    launcher.spread("finish", blocks, params, threads=C.kFinishThreads)


class Steps:
    """One op on one rank. It keeps the op's scratch alive, and says where each region is."""

    def __init__(self, domain: Solo, launcher: Launcher, tokens: int, top_k: int, hidden: int) -> None:
        self.domain, self.launcher = domain, launcher
        self.tokens, self.top_k, self.row_bytes = tokens, top_k, hidden * 2
        self.layout = domain.layout if domain.ranks > 1 else None
        # The slots of one rank, and the most rows that all together can send here.
        self.rank_slots = (domain.max_tokens if self.layout else tokens) * top_k
        self.most_rows = domain.ranks * self.rank_slots
        self.allocated: list[Tensor] = []
        self._copies: list[Any] = []
        self._to_quantize: tuple[Tensor, int] | None = None

    def scratch(self, *sizes: int) -> list[int]:
        context = self.launcher.context
        # A call with no group keeps its status in its first scratch.
        memory, (status, *addresses) = carve(self.launcher.device, ctypes.sizeof(C.FaultRecord), *sizes)
        context.status = context.status or status
        self.allocated.append(memory)
        return addresses

    def new_sums(self) -> Tensor:
        """[T, H], for each token's sum."""
        return self.domain.new_sums(self.tokens, self.row_bytes // 2, self.launcher.dtype)

    def offer(self, rows: Tensor, region: str) -> tuple[int, int]:
        """The region and the stride at which any rank can read `rows`, once `publish` or `sort` has run."""
        if self.layout is None:
            return rows.data_ptr(), rows.stride(0) * 2
        offset = getattr(self.layout, region)
        if rows.data_ptr() != self.domain.base + offset:  # rows from other domains arrive in place
            self._copies.append((rows.data_ptr(), rows.stride(0) * 2, self.domain.base + offset))
        return offset, self.row_bytes

    def offer_fp8(self, rows: Tensor, hidden: int) -> tuple[int, int]:
        """Likewise for `rows` as FP8."""
        stride = fp8_row_bytes(hidden)
        if self.domain.parts > 1:  # They were quantised before the rail, and have arrived in place.
            return rows.data_ptr() - self.domain.base, stride
        region = self.layout.tokens if self.layout else self.scratch(self.tokens * stride)[0]
        self._to_quantize = rows, self.domain.base + region
        return region, stride

    def publish(self, blocks: int) -> None:
        """Launches the copies that were offered, on up to `blocks` SMs."""
        if self._copies:
            pieces = len(self._copies) * self.tokens * ceil_div(self.row_bytes, 2048)
            params = C.PublishParams(tuple(self._copies), self.tokens, self.row_bytes)
            self.launcher.spread("publish", min(blocks, ceil_div(pieces, 8)), params)
        if self._to_quantize:
            quantize(self.launcher, *self._to_quantize, in_group=bool(self.domain.status))

    def sort(self, ids: Tensor, weights: Tensor | None, experts: int, slots: int = 0, needs_dx: bool = False) -> int:
        """Sorts, publishes, and waits for the peers to do so. Returns the address of `slots`, which it may allocate."""
        launcher, count, alone = self.launcher, ids.numel(), self.layout is None
        parts, few = self.domain.parts, count <= _FEW_IDS
        keys = experts * parts
        # A block sorts its chunk and reads all chunks' counts, at a sixteenth of the cost each. This evens the two out.
        chunks = min(launcher.sms, ceil_div(count or 1, max(_LEAST_CHUNK, math.isqrt(count * keys // 16))))
        chunk = ceil_div(count, chunks)
        histograms, own_slots, self._starts, self._sorted = self.scratch(
            0 if few else chunks * keys * 4, count * 4, starts_bytes(keys), count * 8 * alone
        )
        if self.layout:
            self._starts, self._sorted = self.layout.starts, self.layout.sorted
        described = C.Ids(
            ids.data_ptr(), ids.dtype == torch.int64, count, chunk, chunks, experts, parts, count // parts or 1
        )
        warps = max(1, min(_WARPS, _SORT_COUNTERS // keys - 2, ceil_div(chunk, 32)))
        base, slots = self.domain.base, slots or own_slots
        params = C.SortParams(
            described, scalars(weights), histograms, base + self._starts, base + self._sorted, slots, warps, needs_dx
        )
        if not few:
            launcher.spread("histogram", chunks, params, keys * 4)
        threads = _threads_for(max(32 * warps, keys, count // 4))
        launcher.spread("sort", chunks, params, ((warps + 2) * keys + 1) * 4, threads)
        # A short copy ends soonest on the SMs that the sort leaves.
        self.publish(launcher.sms - chunks * (4 * chunks <= launcher.sms))
        self.domain.barrier(launcher)
        return slots

    def plan(self, local_experts: int, rows: int, *, align: int = 1, capacity: int = -1, **outputs: Any) -> None:
        """`rows` is how many to expect, which only sizes the grid."""
        parts = self.domain.parts
        params = C.PlanParams(
            self._starts, self._sorted, local_experts, parts, self.rank_slots, align, capacity, **outputs
        )
        runs = local_experts * parts * self.domain.ranks
        threads = _threads_for(max(runs, rows // self.launcher.sms))
        self.launcher.spread(
            "plan", ceil_div(rows, threads) + 1, params, (2 * runs + 3 * local_experts + 4) * 4, threads
        )

    def fetch(self, tokens: tuple[int, int], origins: int, row_of: int, summary: int) -> tuple[int, int]:
        """Copies the offered tokens that the plan needs into a matrix of all ranks'. Returns its address and stride."""
        (fetched,) = self.scratch(self.most_rows // self.top_k * self.row_bytes)
        sizes = {"row_bytes": self.row_bytes, "rank_slots": self.rank_slots, "top_k": self.top_k}
        rows = C.RowsParams(origins, row_of, fetched, peer_rows=tokens[0], stride=tokens[1], **sizes)
        self.copy("fetch", self.most_rows, C.FetchParams(rows, summary))
        return fetched, self.row_bytes

    def copy(self, name: str, items: int, params: Any) -> None:
        warps = C.kCopyThreads // 32
        self.launcher.spread(name, items, params, warps * C.kCopyStaging, C.kCopyThreads)

    def finish(self, spoiled: Sequence[Tensor | None] = (), zeroed: Sequence[Tensor] = (), **sums: Any) -> None:
        """Waits for the peers, and launches the last kernel."""
        self.domain.barrier(self.launcher, homeward=True)
        tokens = self.tokens if sums else 0
        finish(self.launcher, spoiled, zeroed, tokens=tokens, top_k=self.top_k, row_bytes=self.row_bytes, **sums)
