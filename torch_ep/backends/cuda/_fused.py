"""`mega_moe` and its backward on the fused kernels."""

import ctypes
import functools
import math
import operator
from typing import Any

from torch import Tensor

from torch_ep.backends._contract import Activation, Experts, Gradients, Needs
from torch_ep.backends.cuda._compile import compile_together
from torch_ep.backends.cuda._launch import kernel
from torch_ep.backends.cuda._memory import as_rows
from torch_ep.backends.cuda._operands import Operand, Weights, tensor_maps
from torch_ep.backends.cuda._schedule import Load, Schedule, backward_schedule, forward_schedule
from torch_ep.backends.cuda._source import C
from torch_ep.backends.cuda._steps import Steps, ceil_div, scalars
from torch_ep.backends.cuda._traffic import Traffic, fetching_pays

# 0.5 * (1 + tanh(z)) is sigmoid(2 * z), so the tanh GELU is a SwiGLU with a cubic term.
_GELU_ALPHA = 2 * math.sqrt(2 / math.pi)
_GELU = C.Activation(_GELU_ALPHA, _GELU_ALPHA * 0.044715, math.inf, 0.0)
_MOST_STRIDE = 2**31  # elements between rows that are gathered
_NO_TASK = 2**31 - 1
_compile_once = functools.cache(compile_together)


def _fetching_pays(steps: Steps, weights: Weights) -> bool:
    """By the group's most tokens, so that the kernel's variant does not depend on a call's."""
    domain = steps.domain
    sizes = domain.max_tokens, weights.hidden, weights.intermediate, weights.count * domain.ranks, steps.top_k
    return fetching_pays(Traffic(*sizes, domain.ranks * domain.parts, domain.ranks))


class _Call:
    """What the two directions do alike."""

    def __init__(
        self, steps: Steps, x: Tensor, experts: Experts, grad: Tensor | None = None, saves: bool = False
    ) -> None:
        """A backward has a `grad`. A forward that `saves` rows will have a backward."""
        self.steps, self.x, self.weights = steps, x, Weights(experts, x.dtype, grad is None)
        launcher, weights = steps.launcher, self.weights
        stride = max(x.stride(0), 0 if grad is None else grad.stride(0))
        in_place = weights.can_gather and steps.layout is None and stride < _MOST_STRIDE
        # A backward has more GEMM time to hide its pulls behind, and gains nothing by fetching.
        self.fetches = (
            weights.can_gather and steps.layout is not None and grad is None and _fetching_pays(steps, weights)
        )
        gathers = in_place or self.fetches
        # Before the first barrier: compiling can take seconds, and loading waits for running kernels.
        source = weights.source(weights.file, gathers)
        if saves:
            _compile_once((source, weights.source("backward", in_place)))
        self._kernel = kernel(source, f"ep_{weights.file}", launcher.device.index)
        self._activation = experts.activation
        self.blocks = min(2, launcher.sms)
        self.slots = steps.tokens * steps.top_k
        fp8 = experts.fp8 and grad is None
        expected = self.slots // steps.domain.parts  # a rank receives about as many rows as it sends
        self.load = Load(
            weights.hidden,
            weights.intermediate,
            weights.count,
            expected,
            steps.most_rows,
            launcher.sms,
            weights.cooperative,
            gathers,
        )
        self.element_bytes = 1 if fp8 else 2
        self._tokens = steps.offer_fp8(x, weights.hidden) if fp8 else steps.offer(x, "tokens")

    def pulled_bytes(self, schedule: Schedule) -> int:
        """Of a ring of tokens."""
        rows = 0 if self.load.gathers else schedule.ring * schedule.window_rows
        return rows * self.weights.hidden * self.element_bytes

    def allocate(self, schedule: Schedule, *more: int) -> list[int]:
        """Allocates the plan's tables, the token ring and the result slots. Returns the addresses of `more`."""
        steps, windows = self.steps, schedule.most_windows
        self.schedule = schedule
        self.summary, self._windows, self._counters, self._origins, self.token_ring, results, *rest = steps.scratch(
            ctypes.sizeof(C.Summary),
            (windows + 1) * ctypes.sizeof(C.Window),
            windows * C.kCounters * 4,
            steps.most_rows * 4,
            self.pulled_bytes(schedule),
            0 if steps.layout else self.slots * steps.row_bytes,
            *more,
        )
        self.results = steps.layout.results if steps.layout else results
        return rest

    def plan(self, saved: Tensor, **more: Any) -> Any:
        """Launches the plan, and returns the `Stream` that follows it."""
        steps, schedule, saved_rows = self.steps, self.schedule, min(len(saved), self.steps.most_rows)
        row_of = steps.scratch(steps.most_rows * 4)[0] if self.fetches else 0
        steps.plan(
            self.weights.count,
            max(self.slots, steps.rank_slots // 8),
            origins=self._origins,
            row_of=row_of,
            summary=self.summary,
            windows=self._windows,
            counters=self._counters,
            tile_rows=self.load.tile_rows,
            row_step=C.kBox if self.element_bytes == 1 else 16,
            window_tiles=schedule.window_tiles,
            saved_rows=saved_rows,
            **more,
        )
        if self.fetches:
            self._tokens = steps.fetch(self._tokens, self._origins, row_of, self.summary)
        return C.Stream(
            self.summary,
            self._windows,
            self._counters,
            self._origins,
            self.results,
            self._tokens,
            self.token_ring,
            *self.weights.biases,
            saved.data_ptr(),
            self.weights.scales,
            _activation(self._activation),
            steps.rank_slots,
            steps.top_k,
            self.blocks,
            schedule.row_box,
            schedule.window_rows,
            schedule.ring,
            schedule.pull_shift,
            self.load.read_once,
            schedule.opening,
            saved_rows,
        )

    def ring(self, address: int, width: int, box_lines: int = 0, windows: int = 0) -> Operand:
        words = width * self.element_bytes // 2
        schedule = self.schedule
        return Operand.ring(
            address, words, schedule.window_rows, windows or schedule.ring, box_lines or schedule.row_box
        )

    def launch(self, params: Any, *rings: Operand) -> None:
        launcher, maps = self.steps.launcher, tensor_maps((*self.weights.operands, *rings), self.load.read_once)
        grid = launcher.sms - launcher.sms % self.blocks
        launcher.run(self._kernel, grid, C.kGemmThreads, C.kGemmShared, params, maps, cluster=self.blocks)

    def result_rows(self) -> dict[str, Any]:
        return {"rows": self.steps.domain.base + self.results, "stride": self.steps.row_bytes, "row_count": -1}


def _activation(activation: Activation) -> Any:
    return _GELU if activation.gelu else C.Activation(activation.alpha, 0.0, activation.limit, activation.up_offset)


def forward(
    steps: Steps, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, load: int
) -> tuple[Tensor, Tensor, bool]:
    """y, the saved pre-activations, and whether the kernels were all the work that there was."""
    given = x, ids, weights
    x, ids, weights = used = as_rows(x), ids.contiguous(), weights.contiguous()
    call = _Call(steps, x, experts, saves=saved_rows > 0)
    hidden, intermediate = call.weights.hidden, call.weights.intermediate
    y, saved = steps.new_sums(), x.new_empty((saved_rows, 2 * intermediate))
    steps.allocated += y, saved
    schedule = forward_schedule(call.load)
    scale_bytes = schedule.window_rows * 4 * (call.element_bytes == 1)
    rings = call.allocate(
        schedule,
        schedule.second * schedule.window_rows * intermediate * call.element_bytes,
        schedule.ring * ceil_div(hidden, 128) * scale_bytes,
        schedule.second * ceil_div(intermediate, 128) * scale_bytes,
    )

    slots = steps.sort(ids, None, call.weights.count * steps.domain.ranks)
    call.launch(
        C.ForwardParams(call.plan(saved, load=load), *rings, schedule.second, schedule.lag),
        call.ring(call.token_ring, hidden),
        call.ring(rings[0], intermediate, windows=schedule.second),
    )
    steps.finish(
        (y, saved),
        slots=slots,
        weights=scalars(weights),
        sums=y.data_ptr(),
        summary=call.summary,
        saved=saved.data_ptr(),
        saved_stride=intermediate * 4,
        saved_rows=saved_rows,
        **call.result_rows(),
    )
    return y, saved, not call.weights.copied and all(map(operator.is_, given, used))


class _Products:
    """The gradients of weights and biases that are wanted, numbered into tasks and tiles."""

    def __init__(self, call: _Call) -> None:
        self._call = call
        self.listed: list[Any] = []
        self.tasks = self.tiles = 0

    def add(self, n: tuple[int, int], m: tuple[int, int], transposed: bool = False) -> Tensor:
        """The [L, n, m] sums of products of two rings, each given as its tensor map and its width."""
        if transposed:
            return self.add(m, n).mT
        out = self._call.x.new_empty((self._call.weights.count, n[1], m[1]))
        self.listed.append(C.Product(out.data_ptr(), m[0], n[0], m[1], n[1], self.tasks, self.tiles))
        m_tiles, n_tiles = ceil_div(m[1], C.kTileFeatures), ceil_div(n[1], C.kTileRows)
        self.tasks += ceil_div(m_tiles, self._call.blocks) * n_tiles
        self.tiles += m_tiles * n_tiles
        return out


def backward(
    steps: Steps, grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved: Tensor, needs: Needs
) -> Gradients:
    grad, ids, weights, saved = as_rows(grad), ids.contiguous(), weights.contiguous(), saved.contiguous()
    call = _Call(steps, as_rows(x), experts, grad)
    grads = steps.offer(grad, "grads")
    hidden, intermediate, transposed = call.weights.hidden, call.weights.intermediate, call.weights.transposed

    products = _Products(call)
    d_hidden, d_out = (C.kHiddenDeep, 2 * intermediate), (C.kGradDeep, hidden)
    gradients = Gradients(
        steps.new_sums() if needs.x else None,
        weights.new_empty(weights.shape) if needs.weights else None,
        products.add(d_hidden, (C.kTokenDeep, hidden), transposed[0]) if needs.gate_up else None,
        products.add(d_out, (C.kWeightedDeep, intermediate), transposed[1]) if needs.down else None,
        products.add((C.kOnesDeep, 1), d_hidden).squeeze(1) if needs.gate_up_bias else None,
        products.add((C.kWeightsDeep, 1), d_out).squeeze(1) if needs.down_bias else None,
    )

    # In units of the forward's first GEMM.
    gemms = 0.5 + needs.x + needs.gate_up + 0.5 * needs.down
    schedule = backward_schedule(call.load, gemms, len(saved) < steps.most_rows)
    rows = schedule.ring * schedule.window_rows
    may_carry = steps.most_rows > schedule.window_tiles * C.kTileRows
    own_scalars, row_weights, grad_ring, hidden_ring, weighted_ring, factor_ring, dot_ring, carries = call.allocate(
        schedule,
        0 if steps.layout else call.slots * 4,
        steps.most_rows * 4,
        call.pulled_bytes(schedule),
        rows * intermediate * 4,
        rows * intermediate * 2 * needs.down,
        rows * 32 * (needs.gate_up_bias or needs.down_bias),
        rows * ceil_div(intermediate, C.kTileFeatures) * 4,
        products.tiles * C.kTileFeatures * C.kTileRows * 4 * may_carry,
    )
    weight_gradients = steps.layout.scalars if steps.layout else own_scalars

    slots = steps.sort(ids, weights, call.weights.count * steps.domain.ranks, needs_dx=needs.x)
    params = C.BackwardParams(
        call.plan(saved, weights=C.Scalars(row_weights, True), backward=True, least_windows=products.tasks > 0),
        grads,
        weight_gradients,
        row_weights,
        grad_ring,
        hidden_ring,
        weighted_ring,
        factor_ring,
        dot_ring,
        carries,
        (*products.listed, *[C.Product(first_task=_NO_TASK)] * (4 - len(products.listed))),
        products.tasks,
        needs.gate_up,
        schedule.second,
        schedule.lag,
    )
    shared = (call.token_ring, hidden), (hidden_ring, 2 * intermediate), (grad_ring, hidden)
    deep = *shared, (weighted_ring, intermediate), (factor_ring, 8), (factor_ring and factor_ring + rows * 16, 8)
    call.launch(params, *(call.ring(*ring) for ring in shared), *(call.ring(*ring, C.kBox) for ring in deep))
    steps.finish(
        gradients,
        slots=slots,
        weights=C.Scalars(steps.domain.base + weight_gradients if needs.weights else 0, True),
        gathered=scalars(gradients.weights),
        sums=0 if gradients.x is None else gradients.x.data_ptr(),
        **call.result_rows(),
    )
    return gradients
