"""The plans of `mega_moe` and of its backward, on the fused kernels.

T tokens, H hidden, I intermediate, K top-k, L experts per rank.
"""

import ctypes
from typing import Any, Literal, NamedTuple

from torch_ep.backends._contract import Needs
from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans import balance, experts, on_chip, products, steps
from torch_ep.backends.cuda.plans.adapters import Adapters
from torch_ep.backends.cuda.plans.balance import Balance
from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.plans.experts import Layer
from torch_ep.backends.cuda.plans.plan import Fields, Map, Number, Value, named
from torch_ep.backends.cuda.plans.schedule import Schedule, Workload, backward_schedule, forward_schedule
from torch_ep.backends.cuda.plans.steps import TOKENS, Direct, Output, Sums, Tokens, given_rows, scalars
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.runtime.tensor_maps import MapShape
from torch_ep.backends.cuda.topology import ceil_div

_SAVED, _SAVED_ROWS = named("saved"), named("saved_rows")

MemoUse = Literal["fill", "recall"] | None  # of `Call.memo`


class Shapes(NamedTuple):
    layer: Layer
    most_tokens: int
    top_k: int
    wide_ids: bool
    wide_weights: bool


def forward(way: Direct, shapes: Shapes, saves: bool) -> None:
    builder, layer = way.builder, shapes.layer
    fp8, row_bytes = layer.variant.fp8_rows, 2 * layer.variant.hidden
    tokens = way.go_out(_given(shapes, "x"), fp8)
    variant = _variant(builder, shapes, backward=False)
    if saves:
        builder.compile_too.append(_variant(builder, shapes, backward=True).source())

    work = _workload(builder, variant, layer, tokens)
    work, schedule = on_chip.choose(builder, work, _cluster_blocks(builder)) or (work, forward_schedule(work))
    few = not saves and steps.has_few_slots(builder, tokens, layer.experts)
    for kernel in "plan_few", "histogram", "sort", "plan":  # A call with no tokens saves nothing, even in training.
        builder.may_launch(kernel)
    slots = builder.buffer("slot_keys", tokens.slots * 4)
    order = None if few else steps.sort(builder, tokens._replace(weights={}), layer.experts, slots)
    if fp8 and not builder.topology.has_rail:
        tokens = tokens._replace(rows=(steps.quantize(builder, tokens, "tokens"),))
    steps.publish_beside_sort(builder, tokens, layer.experts)
    layer, adapters = _pack_adapters(builder, layer, variant)
    loans = order and _first_barrier(builder, layer, variant, order)

    gemm = _Gemm(builder, layer, tokens, work, schedule, loans)
    common = gemm.lay_out(order, slots, load=named("load"), computed=named("computed"))
    activation_rows = schedule.activation_windows * schedule.window_rows
    token_rows = schedule.ring_windows * schedule.window_rows
    if adapters:
        common["terms"] = adapters.terms(token_rows, activation_rows)
    activations = builder.buffer("activation_ring", activation_rows * variant.intermediate * variant.row_element_bytes)
    params = {
        "pass": common,
        "saved_rows": _SAVED_ROWS,
        "activation_ring": activations,
        "token_scales": builder.buffer("token_scales", fp8 * token_rows * ceil_div(variant.hidden, 128) * 4),
        "activation_scales": builder.buffer(
            "activation_scales", fp8 * activation_rows * ceil_div(variant.intermediate, 128) * 4
        ),
        "activation_windows": schedule.activation_windows,
        "lag": schedule.lag_windows,
    }
    rings = {
        C.kTokenRing: gemm.ring(common["token_ring"], variant.hidden),
        C.kHiddenRing: gemm.ring(activations, variant.intermediate, windows=schedule.activation_windows),
    }
    gemm.launch(C.ForwardParams, params, rings)
    builder.barrier(C.kHomeward)

    source = gemm.results(slots) | {"weights": tokens.weights}
    outputs = [Output(named("y"), TOKENS * row_bytes)]
    if saves:
        stride = 2 * variant.pre_activations
        source |= {"summary": common["summary"], "saved": _SAVED, "saved_stride": stride, "saved_rows": _SAVED_ROWS}
        outputs.append(Output(_SAVED, _SAVED_ROWS * stride))
    way.come_home(tokens, Sums(source, row_bytes, named("y")), outputs)


def backward(
    way: Direct, shapes: Shapes, needs: Needs, summed: tuple[str, ...], saved_all: bool, memo: MemoUse = None
) -> None:
    """`summed` are the matrices whose gradients are added to float32 sums.

    `saved_all`: the forward kept the pre-activations of as many rows as can come.
    """
    builder, layer = way.builder, shapes.layer
    tokens = way.go_out(_given(shapes, "x", "grad"))
    variant = _variant(builder, shapes, backward=True)
    hidden, intermediate, pre = variant.hidden, variant.intermediate, variant.pre_activations
    # Across domains the tokens are other ranks' too, whose needs may differ.
    needs_dx = needs.x or builder.topology.has_rail

    pass_flags = C.kNeedsDx * needs_dx | C.kLacksMemo * (memo != "recall")
    order = steps.sort(builder, tokens, layer.experts, pass_flags=pass_flags)
    steps.publish_beside_sort(builder, tokens, layer.experts)
    layer, adapters = _pack_adapters(builder, layer, variant, needs)
    wanted = products.wanted(layer, needs, summed, _cluster_blocks(builder))
    loans = _first_barrier(builder, layer, variant, order, needs._replace(x=False, weights=False), wanted.owed_floats)

    work = _workload(builder, variant, layer, tokens)
    gemms = work.down_cost * (1 + needs.down) + needs_dx + needs.gate_up
    schedule = backward_schedule(work, gemms, may_recompute=not saved_all)
    gemm = _Gemm(builder, layer, tokens, work, schedule, loans)
    row_weights = builder.buffer("row_weights", work.most_rows * 4)
    carries_in, carries_out = builder.earlier_chunks > 0, builder.later_chunks > 0
    common = gemm.lay_out(
        order,
        order.slots,
        weights=scalars(row_weights, True),
        backward=True,
        least_windows=bool(wanted.listed) and not (carries_in and carries_out),
        carries_in=carries_in,
        carries_out=carries_out,
    )

    rows = schedule.ring_windows * schedule.window_rows
    own_carries = layer.experts * (carries_in or carries_out)
    shares_carry = work.most_rows > schedule.window_tiles * C.kTileRows and (not own_carries or loans is not None)
    carry_bytes = (own_carries + shares_carry) * wanted.tiles * C.kTileFeatures * C.kTileRows * 4
    carries = {"carries": builder.buffer("carries", carry_bytes), "carry_tiles": wanted.tiles}
    weighs = needs.down or needs.down_lora_a or needs.down_lora_b
    weight_gradients, own_weight_gradients = builder.shared("scalars", tokens.slots * 4)
    params: Fields = {
        "pass": common,
        "grads": gemm.reach(1, "grads"),
        "scalars": weight_gradients,
        "row_weights": row_weights,
        "grad_ring": gemm.pulled_ring("grad_ring"),
        "hidden_ring": builder.buffer("hidden_ring", rows * pre * 2),
        "weighted_ring": builder.buffer("weighted_ring", rows * intermediate * 2 * weighs),
        "factor_ring": builder.buffer("factor_ring", rows * 32 * (needs.gate_up_bias or needs.down_bias)),
        "dot_ring": builder.buffer("dot_ring", rows * ceil_div(intermediate, C.kTileFeatures) * 4),
        **({"memo": named("memo"), "fills_memo": memo == "fill"} if memo else {}),
        **carries,
        "own_carries": own_carries,
        "products": wanted.padded,
        "product_tasks": wanted.tasks,
        "needs_tokens": needs.gate_up or layer.adapters[0] is not None,
        "recompute_lag": schedule.recompute_lag_windows,
        "lag": schedule.lag_windows,
    }
    factors = params["factor_ring"]
    rings = {
        C.kTokenRing: gemm.ring(common["token_ring"], hidden),
        C.kHiddenRing: gemm.ring(params["hidden_ring"], pre),
        C.kGradRing: gemm.ring(params["grad_ring"], hidden),
        C.kTokenDeep: gemm.ring(common["token_ring"], hidden, C.kBox),
        C.kHiddenDeep: gemm.ring(params["hidden_ring"], pre, C.kBox),
        C.kGradDeep: gemm.ring(params["grad_ring"], hidden, C.kBox),
        C.kWeightedDeep: gemm.ring(params["weighted_ring"], intermediate, C.kBox),
        C.kOnesDeep: gemm.ring(factors, 8, C.kBox),
        C.kWeightsDeep: gemm.ring(factors and factors + rows * 16, 8, C.kBox),
    }
    if adapters:
        common["terms"] = adapters.terms(rows, rows)
        rings |= adapters.maps(common["terms"], gemm.ring, params["weighted_ring"])
    gemm.launch(C.BackwardParams, params | (loans.inboxes() if loans else {}), rings)
    builder.barrier(C.kHomeward)
    if loans and wanted.listed:
        loans.repay(wanted.listed, carries if carries_out else {})

    outputs = list(wanted.outputs)
    if memo == "fill":
        outputs.append(Output(named("memo"), _SAVED_ROWS * 2 * intermediate))
    sums = Sums(gemm.results(order.slots), 2 * hidden, named("d_x") if needs.x else 0)
    if needs.x:
        outputs.append(Output(sums.target, TOKENS * 2 * hidden))
    if needs.weights:
        outputs.append(Output(named("d_weights"), TOKENS * shapes.top_k * (4 if shapes.wide_weights else 2)))
    if needs.weights or builder.topology.has_rail:
        sums = sums._replace(
            source=sums.source | {"weights": scalars(own_weight_gradients, True)},
            gathered=scalars(named("d_weights") if needs.weights else 0, shapes.wide_weights),
        )
    way.come_home(tokens, sums, outputs)


def _given(shapes: Shapes, *rows: str) -> Tokens:
    return Tokens(
        actual=TOKENS,
        most=shapes.most_tokens,
        top_k=shapes.top_k,
        ids=named("ids"),
        wide_ids=shapes.wide_ids,
        weights=scalars(named("weights"), shapes.wide_weights),
        rows=tuple(given_rows(name, 2 * shapes.layer.variant.hidden) for name in rows),
    )


def _variant(builder: Builder, shapes: Shapes, backward: bool) -> Variant:
    layer, topology = shapes.layer, builder.topology
    variant = layer.variant._replace(
        backward=backward, linked=topology.has_peers, borrows=balance.applies(topology, layer)
    )
    # The router weights' gradient reads the ring for the bias of `down`.
    return variant._replace(gathers=variant.can_gather and not layer.has("down_bias"))


def _pack_adapters(
    builder: Builder, layer: Layer, variant: Variant, needs: Needs | None = None
) -> tuple[Layer, Adapters | None]:
    """Once packed, they are one more of the experts' tensors, and can be lent with the others."""
    if not variant.adapted:
        return layer, None
    adapters = Adapters(builder, layer, variant, needs)
    return layer._replace(stacks=(*layer.stacks, ("adapters", adapters.stack))), adapters


def _cluster_blocks(builder: Builder) -> int:
    return min(2, builder.sms)


def _first_barrier(
    builder: Builder,
    layer: Layer,
    variant: Variant,
    order: steps.Sorted,
    gradients: Needs | None = None,
    owed_floats: int = 0,
) -> Balance | None:
    if not variant.borrows:
        builder.barrier(signed=True)
        return None
    loans = Balance(builder, layer, owed_floats)
    loans.plan_loans(order, variant.backward, gradients)
    return loans


def _workload(builder: Builder, variant: Variant, layer: Layer, tokens: Tokens) -> Workload:
    expected = tokens.slots // builder.topology.domains  # A rank receives about as many rows as it sends.
    spares = builder.topology.spare_experts * variant.borrows
    return Workload(variant, layer.experts, spares, expected, steps.most_rows(builder, tokens), builder.sms)


class _Gemm:
    """What the kernels of the two directions have in common."""

    def __init__(
        self, builder: Builder, layer: Layer, tokens: Tokens, work: Workload, schedule: Schedule, loans: Balance | None
    ) -> None:
        self._builder, self._layer, self._tokens, self._work, self._schedule = builder, layer, tokens, work, schedule
        self._variant, self._loans = work.variant, loans
        self.cluster_blocks = _cluster_blocks(builder)
        # A token with a copy has two rows at least. So this is enough for a rank that gets the mean number of rows.
        topology = builder.topology
        self._most_copies = min((topology.ranks - 1) * topology.places, tokens.top_k // 2 * topology.max_tokens)
        self._results, self._own_results = builder.shared(
            "results" if builder.topology.has_peers else "result_slots",
            tokens.actual * tokens.top_k * 2 * work.variant.hidden,
        )

    def lay_out(self, order: steps.Sorted | None, slots: Number, **fields: Any) -> Fields:
        """Lays out the rows and their windows, from the ids if there is no `order`. Returns the `Pass` that follows."""
        builder, tokens, schedule, variant = self._builder, self._tokens, self._schedule, self._variant
        loans, most_rows, rank_slots = self._loans, self._work.most_rows, steps.rank_slots(builder, tokens)
        tables = {
            "summary": builder.buffer("summary", ctypes.sizeof(C.Summary)),
            "windows": builder.buffer("windows", (schedule.most_windows + 1) * ctypes.sizeof(C.Window)),
            "counters": builder.buffer("counters", schedule.most_windows * C.kCounters * 4),
            "origins": builder.buffer("origins", most_rows * 4),
        }
        domain_tokens = most_rows // tokens.top_k * builder.topology.has_peers
        repeats = {
            "row_of": builder.buffer("row_of", domain_tokens * tokens.top_k * 4),
            "copy_of": builder.buffer("copy_of", domain_tokens * 4),
        }
        row_step = C.kBox if variant.name in ("forward_fp8", "forward_on_chip") else 16
        fields |= tables | {"tile_rows": variant.tile_rows, "row_step": row_step, "window_tiles": schedule.window_tiles}
        if order is None:
            steps.lay_out_few(builder, tokens, slots, self._layer.experts, **fields)
        else:
            steps.lay_out_rows(
                builder,
                tokens,
                order,
                self._layer.experts,
                max(tokens.slots, rank_slots // 8),
                **repeats,
                top_k=tokens.top_k,
                owner_first=True,
                saved_rows=_SAVED_ROWS,
                loans=loans.loans if loans else 0,
                spare_experts=self._work.spare_experts,
                **fields,
            )
        if loans:
            loans.lend()
        stacks, activation = dict(self._layer.stacks), self._layer.activation
        packed = stacks.get("adapters")
        return {
            **tables,
            "results": self._results,
            "tokens": self.reach(0, "tokens"),
            "repeats": repeats | {"room": self._most_copies},
            "token_ring": self.pulled_ring("token_ring"),
            **experts.biases(stacks),
            "saved": _SAVED,
            "scales": experts.scales(variant, stacks) + (loans.scales() if loans else []),
            "spares": loans.spares() if loans else {},
            "activation": {"alpha": activation.alpha, "limit": activation.limit, "up_offset": activation.up_offset},
            "rank_slots": max(rank_slots, 1),  # The pull of an empty window divides by it too.
            "top_k": tokens.top_k,
            "cluster_blocks": self.cluster_blocks,
            "row_box": schedule.box_rows,
            "window_rows": schedule.window_rows,
            "ring_windows": schedule.ring_windows,
            "pull_shift": schedule.pull_shift,
            "read_once": self._work.read_once,
            "opening_tickets": schedule.opening_tickets,
            "narrow_lag": schedule.narrow_lag_windows,
            **({"adapters": packed.address, "adapter_stride": packed.expert_stride} if packed else {}),
        }

    def reach(self, which: int, region: str) -> Fields:
        """A `Tokens`, for one kind of the rows that were published."""
        rows = self._tokens.rows[which]
        copies = self._builder.buffer(f"copies_of_{region}", self._most_copies * rows.row_bytes)
        return steps.reach(self._builder, rows, region) | {"copies": copies}

    def pulled_ring(self, name: str) -> Number:
        variant, schedule = self._variant, self._schedule
        rows = 0 if variant.gathers else schedule.ring_windows * schedule.window_rows
        return self._builder.buffer(name, rows * variant.hidden * variant.row_element_bytes)

    def ring(self, address: Number, features: int, box_rows: int = 0, windows: int = 0) -> Map | None:
        if not isinstance(address, Value):
            return None
        schedule, width = self._schedule, features * self._variant.row_element_bytes
        shape = MapShape(
            width=width,
            lines=schedule.window_rows,
            matrices=windows or schedule.ring_windows,
            line_stride=width,
            matrix_stride=schedule.window_rows * width,
            box_width=2 * C.kBox,
            box_lines=box_rows or schedule.box_rows,
            read_once=self._work.read_once,
        )
        return Map(address, shape)

    def launch(self, struct: Any, params: Fields, rings: dict[int, Map | None]) -> None:
        builder, variant, layer = self._builder, self._variant, self._layer
        maps = experts.matrix_maps(variant, dict(layer.stacks), layer.experts, self._work.read_once)
        if self._loans:
            maps |= self._loans.maps(variant.backward, self._work.read_once)
        builder.launch(
            variant.name,
            variant.source(),
            struct,
            params,
            blocks=builder.sms - builder.sms % self.cluster_blocks,
            threads=C.kGemmThreads,
            shared=C.kGemmShared,
            maps=maps | {index: ring for index, ring in rings.items() if ring is not None},
            cluster=self.cluster_blocks,
        )

    def results(self, slots: Number) -> Fields:
        """Where `finish` finds the rows that came home."""
        return {"slots": slots, "rows": self._own_results, "stride": 2 * self._variant.hidden, "row_count": -1}
