"""The plans of the ops that only move rows: dispatch, combine, their backward passes, and the count that sizes them.

T tokens, K top-k, L experts per rank, N rows. A call names N `row_count`, and a handle `origins` and `slots`.
"""

from typing import NamedTuple

from torch_ep.backends.cuda.plans import steps
from torch_ep.backends.cuda.plans.plan import Number, named
from torch_ep.backends.cuda.plans.steps import TOKENS, Direct, Output, Sums, Tokens, given_rows, scalars
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import ceil_div

_N, _ORIGINS, _SLOTS, _ROWS = map(named, ("row_count", "origins", "slots", "rows"))


class Shapes(NamedTuple):
    most_tokens: int
    most_rows: int = 0  # N. It only sizes grids, so a power of two is near enough
    row_bytes: int = 0
    wide_ids: bool = False
    weight_bytes: int = 0  # 4 for float32, 2 for the rows' dtype, and 0 without weights
    align: int = 1


def count(way: Direct, shapes: Shapes) -> None:
    builder, total = way.builder, named("total")
    experts = builder.topology.local_experts
    tokens = way.go_out(_given(way, shapes, named("ids")))
    order = steps.sort(builder, tokens, experts)
    builder.barrier(signed=True)
    steps.lay_out_rows(builder, tokens, order, experts, 0, align=shapes.align, total=total)
    builder.barrier(C.kHomeward)
    way.come_home(tokens, None, [Output(total, 8, 0)])


def dispatch(way: Direct, shapes: Shapes) -> None:
    builder, topology, wide = way.builder, way.builder.topology, shapes.weight_bytes == 4
    experts, row_weights, counts, offsets = topology.local_experts, *map(named, ("row_weights", "counts", "offsets"))
    given = _given(way, shapes, named("ids"))
    given = given._replace(weights=scalars(named("weights"), wide), rows=(given_rows("x", shapes.row_bytes),))
    tokens = way.go_out(given, handle=_SLOTS)
    order = steps.sort(builder, tokens, experts, 0 if topology.has_rail else _SLOTS)
    steps.publish_beside_sort(builder, tokens, experts)
    builder.barrier(signed=True)
    row_of = _row_of(way, tokens, order.slots)
    steps.lay_out_rows(
        builder,
        tokens,
        order,
        experts,
        shapes.most_rows,
        align=shapes.align,
        capacity=_N,
        origins=_ORIGINS,
        weights=scalars(row_weights, wide),
        row_of=row_of,
        counts=counts,
        offsets=offsets,
        load=named("load"),
        computed=named("computed"),
    )
    _fill_rows(way, tokens, shapes, row_of)
    outputs = [
        Output(_ROWS, _N * shapes.row_bytes),
        Output(row_weights, _N * shapes.weight_bytes),
        Output(_ORIGINS, _N * 4),
        Output(_SLOTS, TOKENS * topology.top_k * 4),
        Output(counts, experts * 8, 0),
        Output(offsets, experts * 4, 0),
    ]
    builder.barrier(C.kHomeward)
    way.come_home(tokens, None, outputs)


def combine_backward(way: Direct, shapes: Shapes) -> None:
    """A dispatch that follows a handle."""
    builder = way.builder
    tokens = way.go_out(_given(way, shapes, _SLOTS)._replace(rows=(given_rows("x", shapes.row_bytes),)))
    row_of = _row_of(way, tokens, tokens.ids)
    steps.publish(builder, tokens, builder.sms)
    if builder.topology.has_peers or builder.topology.has_rail:
        _invert(way, tokens, shapes, row_of)
    builder.barrier(signed=True)
    _fill_rows(way, tokens, shapes, row_of)
    builder.barrier(C.kHomeward)
    way.come_home(tokens, None, [Output(_ROWS, _N * shapes.row_bytes)])


def combine(way: Direct, shapes: Shapes) -> None:
    _send_back(way, shapes, gathers_weights=False)


def dispatch_backward(way: Direct, shapes: Shapes) -> None:
    """A combine that returns the weights to their slots, in place of multiplying by them."""
    _send_back(way, shapes, gathers_weights=True)


def _send_back(way: Direct, shapes: Shapes, gathers_weights: bool) -> None:
    builder, topology, wide = way.builder, way.builder.topology, shapes.weight_bytes == 4
    rows = given_rows("rows", shapes.row_bytes)
    weights = scalars(named("row_weights"), wide) if shapes.weight_bytes else {}
    tokens = way.go_out(_given(way, shapes, _SLOTS))
    if topology.has_peers:
        builder.barrier(signed=True)
        peers = {"peer_rows": builder.offset("results"), "peer_weights": builder.offset("scalars")}
        own = {"origins": _ORIGINS, "rows": rows.address, "stride": rows.stride, "weights": weights, "count": _N}
        params = steps.rows_params(builder, tokens, shapes.row_bytes, **own, **peers)
        pushed = scalars(builder.region("scalars"), True)
        source = {"rows": builder.region("results"), "stride": shapes.row_bytes, "weights": pushed, "row_count": -1}
    else:
        if topology.has_rail:
            _invert(way, tokens, shapes, tokens.ids)
        source = {"rows": rows.address, "stride": rows.stride, "weights": weights, "row_count": _N}
    sums = Sums(source | {"slots": tokens.ids}, shapes.row_bytes, named("y"))
    outputs = [Output(sums.target, TOKENS * shapes.row_bytes)]
    if gathers_weights:
        sums = sums._replace(gathered=scalars(named("weights"), wide))
        outputs.append(Output(named("weights"), TOKENS * topology.top_k * shapes.weight_bytes))

    def push(places: range) -> None:
        if topology.has_peers:
            slots = {"first_slot": places.start * tokens.top_k, "slot_count": len(places) * tokens.top_k}
            builder.copy("combine", C.RowsParams, params | slots, shapes.most_rows)
        builder.barrier(C.kHomeward)

    way.push_and_come_home(tokens, push, sums, outputs)


def _given(way: Direct, shapes: Shapes, ids: Number) -> Tokens:
    """A handle's slots serve as ids, since across domains that is what they are."""
    return Tokens(TOKENS, shapes.most_tokens, way.builder.topology.top_k, ids, shapes.wide_ids)


def _row_of(way: Direct, tokens: Tokens, slots: Number) -> Number:
    """Where each origin's row is looked up. Without peers that is the slots themselves, which combine sums from."""
    builder = way.builder
    return builder.buffer("row_of", steps.most_rows(builder, tokens) * 4) if builder.topology.has_peers else slots


def _invert(way: Direct, tokens: Tokens, shapes: Shapes, row_of: Number) -> None:
    params = steps.rows_params(way.builder, tokens, 0, origins=_ORIGINS, row_of=row_of, count=_N)
    way.builder.spread("invert", C.RowsParams, params, ceil_div(shapes.most_rows, C.kRoutingThreads))


def _fill_rows(way: Direct, tokens: Tokens, shapes: Shapes, row_of: Number) -> None:
    source = steps.reach(way.builder, tokens.rows[0], "tokens")
    fields = {"origins": _ORIGINS, "row_of": row_of, "rows": _ROWS, "count": _N}
    params = steps.rows_params(
        way.builder, tokens, shapes.row_bytes, **fields, peer_rows=source["region"], stride=source["stride"]
    )
    way.builder.copy("dispatch", C.RowsParams, params, shapes.most_rows)
