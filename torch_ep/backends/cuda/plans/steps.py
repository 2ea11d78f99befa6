"""The steps that ops share: publish and sort before the first barrier, lay out rows after it, finish after the last.

T tokens, H hidden, K top-k, L experts per rank, R ranks in a domain, D domains.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_ep.backends._formats import fp8_row_bytes
from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.plans.plan import Fields, Number, named
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import ceil_div, starts_bytes

TOKENS = named("tokens")  # T
_WARPS = C.kRoutingThreads // 32
_LEAST_THREADS = 128
_LEAST_CHUNK = 256  # ids
_FEW_IDS = 8192  # which every block of the sort counts sooner than one more kernel would
_SORT_COUNTERS = 24576  # words of shared memory, for as many warps as it gives a counter per expert


class Rows(NamedTuple):
    """A row for each token."""

    address: Number
    stride: Number  # bytes
    row_bytes: int
    region: str = ""  # of the workspace, if they are there already


def given_rows(name: str, row_bytes: int) -> Rows:
    return Rows(named(name), named(f"{name}_stride"), row_bytes)


def scalars(address: Number, wide: bool) -> Fields:
    """`wide` ones are float32, and others have the rows' dtype."""
    return {"data": address, "wide": wide}


class Tokens(NamedTuple):
    """What a rank brings to its domain."""

    actual: Number  # how many
    most: int  # the most that the plan serves
    top_k: int
    ids: Number = 0  # [T, K]
    wide_ids: bool = False  # int64, and not int32
    weights: Fields = {}  # [T, K] scalars  # noqa: RUF012 (never changed)
    rows: tuple[Rows, ...] = ()  # the tokens or their gradients; in a fused backward, both

    @property
    def slots(self) -> int:
        return self.most * self.top_k


class Output(NamedTuple):
    """After a fault, every word of it becomes `spoilt`. All bits set is NaN, or -1."""

    address: Number
    size: Number  # bytes
    spoilt: int = -1


class Sums(NamedTuple):
    """How each token's rows are summed, and where to."""

    source: Fields  # the fields of `FinishParams` that say where the rows and their weights are
    row_bytes: int
    target: Number  # [T, H]; 0 if they are not wanted
    gathered: Fields = {}  # [T, K] scalars, to receive the weights in place of multiplying by them  # noqa: RUF012


class Sorted(NamedTuple):
    """The results of the sort."""

    starts: Number  # a `Region`, like the next
    sorted: Number
    slots: Number


def rank_slots(builder: Builder, tokens: Tokens) -> int:
    """An origin is `rank * rank_slots + slot`."""
    return builder.topology.places * tokens.top_k if builder.topology.has_peers else tokens.slots


def most_rows(builder: Builder, tokens: Tokens) -> int:
    """That all ranks of the domain together can send to one."""
    return builder.topology.ranks * rank_slots(builder, tokens)


def reach(builder: Builder, rows: Rows, region: str) -> Fields:
    """Where any rank of the domain reads `rows`, once they have been published in `region`."""
    if not builder.topology.has_peers:
        return {"region": rows.address, "stride": rows.stride}
    return {"region": builder.offset(region), "stride": rows.row_bytes}


def publish(builder: Builder, tokens: Tokens, blocks: int) -> None:
    """Copies the rows that are not there yet to the regions `tokens` and `grads`, on up to `blocks` SMs."""
    copies = [
        {"source": rows.address, "stride": rows.stride, "target": builder.region(region)}
        for rows, region in zip(tokens.rows, ("tokens", "grads"), strict=False)
        if builder.topology.has_peers and rows.region != region
    ]
    if copies:
        row_bytes = tokens.rows[0].row_bytes
        pieces = len(copies) * tokens.most * ceil_div(row_bytes, 2048)
        params = {"copies": copies, "tokens": tokens.actual, "row_bytes": row_bytes}
        builder.spread("publish", C.PublishParams, params, min(blocks, ceil_div(pieces, 8)))


def quantize(builder: Builder, tokens: Tokens, region: str) -> Rows:
    """The tokens as FP8 rows, end to end, in `region` or, if nobody else needs them, in scratch."""
    (rows,), topology = tokens.rows, builder.topology
    hidden = rows.row_bytes // 2
    row_bytes = fp8_row_bytes(hidden)
    in_workspace = topology.has_peers or topology.has_rail
    target = builder.region(region) if in_workspace else builder.buffer("fp8_tokens", tokens.most * row_bytes)
    params = {
        "copy": {"source": rows.address, "stride": rows.stride, "target": target},
        "tokens": tokens.actual,
        "hidden": hidden,
        "row_bytes": row_bytes,
        "in_group": topology.has_group,
    }
    builder.spread("quantize", C.QuantizeParams, params, tokens.most * ceil_div(hidden, 1024) // 4)
    return Rows(target, row_bytes, row_bytes, region if in_workspace else "")


def sort(builder: Builder, tokens: Tokens, local_experts: int, slots: Number = 0, pass_flags: int = 0) -> Sorted:
    """Sorts this rank's slots by expert. `slots` [T, K] gets their keys, and is new scratch by default."""
    topology, count = builder.topology, tokens.slots
    experts = local_experts * topology.ranks
    keys, chunks = experts * topology.domains, _chunks(builder, tokens, local_experts)
    chunk = ceil_div(count, chunks)
    starts, own_starts = builder.shared("starts", starts_bytes(keys))
    order, own_order = builder.shared("sorted", count * 8)
    slots = slots or builder.buffer("slot_keys", count * 4)
    warps = max(1, min(_WARPS, _SORT_COUNTERS // keys - 2, ceil_div(chunk, 32)))
    params = {
        "ids": {
            **ids_of(tokens, experts),
            "chunk": chunk,
            "chunks": chunks,
            "domains": topology.domains,
            "domain_slots": topology.max_tokens * tokens.top_k if topology.has_rail else 2**31 - 1,
        },
        "weights": tokens.weights,
        "histograms": builder.buffer("histograms", chunks * keys * 4 * (count > _FEW_IDS)),
        "starts": own_starts,
        "sorted": own_order,
        "slots": slots,
        "warps": warps,
        "pass_flags": pass_flags,
    }
    builder.may_launch("histogram")
    if params["histograms"]:
        builder.spread("histogram", C.SortParams, params, chunks, shared=keys * 4)
    threads = _threads_for(max(32 * warps, keys, count // 4))
    builder.spread("sort", C.SortParams, params, chunks, threads, ((warps + 2) * keys + 1) * 4)
    return Sorted(starts, order, slots)


def publish_beside_sort(builder: Builder, tokens: Tokens, local_experts: int) -> None:
    """A short copy ends soonest on the SMs that the sort leaves."""
    chunks = _chunks(builder, tokens, local_experts)
    publish(builder, tokens, builder.sms - chunks * (4 * chunks <= builder.sms))


def _chunks(builder: Builder, tokens: Tokens, local_experts: int) -> int:
    """A block sorts its chunk and reads all chunks' counts, at a sixteenth of the cost each. This evens the two out."""
    keys = local_experts * builder.topology.ranks * builder.topology.domains
    return min(builder.sms, ceil_div(tokens.slots or 1, max(_LEAST_CHUNK, math.isqrt(tokens.slots * keys // 16))))


def _threads_for(items: int) -> int:
    """Of a block that scans. Every warp runs every step, so spare ones only slow it down."""
    return int(min(C.kRoutingThreads, 1 << (max(items, _LEAST_THREADS) - 1).bit_length()))


def lay_out_rows(
    builder: Builder, tokens: Tokens, order: Sorted, local_experts: int, expected_rows: int, **fields: Any
) -> None:
    """The `plan` kernel. `expected_rows` only sizes its grid, and `fields` are the rest of its params."""
    topology = builder.topology
    params = {
        "starts": order.starts,
        "sorted": order.sorted,
        "local_experts": local_experts,
        "domains": topology.domains,
        "rank_slots": rank_slots(builder, tokens),
        "align": 1,
        "capacity": -1,
    }
    experts = local_experts + fields.get("spare_experts", 0)
    runs = experts * topology.domains * topology.ranks
    threads = _threads_for(max(runs, expected_rows // builder.sms))
    words = 2 * runs + 1 + (4 if "windows" in fields else 1) * (experts + 1)
    builder.spread("plan", C.PlanParams, params | fields, ceil_div(expected_rows, threads) + 1, threads, words * 4)


def has_few_slots(builder: Builder, tokens: Tokens, local_experts: int) -> bool:
    """Whether `lay_out_few` can serve a forward that saves no rows, in place of `sort` and `lay_out_rows`."""
    alone = not builder.topology.has_peers and not builder.topology.has_rail
    return alone and tokens.slots <= C.kFewSlots and local_experts <= C.kRoutingThreads


def lay_out_few(builder: Builder, tokens: Tokens, slots: Number, local_experts: int, **fields: Any) -> None:
    """The `plan_few` kernel. `slots` [T, K] gets their keys, and `fields` are those of `lay_out_rows`."""
    params = {"ids": ids_of(tokens, local_experts), "slots": slots, "plan": fields}
    builder.spread("plan_few", C.PlanFewParams, params, 1, _threads_for(max(tokens.slots, local_experts)))


def ids_of(tokens: Tokens, experts: int) -> Fields:
    return {"data": tokens.ids, "wide": tokens.wide_ids, "count": tokens.actual * tokens.top_k, "experts": experts}


def rows_params(builder: Builder, tokens: Tokens, row_bytes: int, **fields: Any) -> Fields:
    """A `RowsParams`. A rank without peers walks its tokens, so there `rank_slots` is exact."""
    slots = rank_slots(builder, tokens) if builder.topology.has_peers else tokens.actual * tokens.top_k
    return {"row_bytes": row_bytes, "rank_slots": slots, "top_k": tokens.top_k, **fields}


def finish(builder: Builder, tokens: Tokens, sums: Sums | None, outputs: Sequence[Output] = ()) -> None:
    """The last kernel: it sums each token's rows or, after a fault, spoils the `outputs`."""
    params: Fields = {"fills": [{"data": o.address, "bytes": o.size, "value": o.spoilt} for o in outputs]}
    blocks = 1  # Without sums it has work only after a fault, whose speed matters less than an op's own.
    if sums is not None:
        # With few tokens, several warps share each.
        warps = 4 * builder.sms * C.kFinishThreads // 32
        spans = max(1, min(ceil_div(sums.row_bytes, 512), ceil_div(warps, tokens.most or 1)))
        sizes = {"tokens": tokens.actual, "top_k": tokens.top_k, "row_bytes": sums.row_bytes, "spans": spans}
        params |= sums.source | sizes | {"sums": sums.target, "gathered": sums.gathered}
        blocks = builder.sms if "saved" in sums.source else max(1, tokens.most * spans // 4)
    builder.spread("finish", C.FinishParams, params, blocks, C.kFinishThreads)


class Direct:
    """The way from a rank's tensors to its domain's kernels and back, in a group of one domain or none.

    `rails.Rail` is the other way, which adds its stages here.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def go_out(self, tokens: Tokens, fp8: bool = False, handle: Number = 0) -> Tokens:
        """What this rank brings to its domain. With `fp8`, a way may quantise the rows. It may fill `handle` [T, K]."""
        return tokens

    def come_home(self, tokens: Tokens, sums: Sums | None, outputs: Sequence[Output]) -> None:
        """Ends the op, after the domain's last barrier. `tokens` are the ones that `go_out` returned."""
        finish(self.builder, tokens, sums, outputs)

    def push_and_come_home(
        self, tokens: Tokens, push: Callable[[range], None], sums: Sums, outputs: Sequence[Output]
    ) -> None:
        """`push` brings the rows of some places to the start of `results`. A way may take them in several batches."""
        push(range(self.builder.topology.places))
        self.come_home(tokens, sums, outputs)

    def meet(self) -> None:
        """Meets the whole group, and moves nothing."""
        self.builder.barrier()
