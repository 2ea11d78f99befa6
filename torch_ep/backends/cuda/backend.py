"""The ops on the kernels. Each finds its plan, allocates its outputs, and runs the plan on its tensors' addresses.

T tokens, H hidden, K top-k, L experts per rank, N rows.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_ep._compat import cuda as compat
from torch_ep.backends._contract import Call, Dispatched, Experts, Gradients, Handle, MatrixSums, Needs
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda import operands
from torch_ep.backends.cuda.operands import Operands, as_dense, as_rows, as_scalars
from torch_ep.backends.cuda.plans import control, copies, fused
from torch_ep.backends.cuda.plans.builder import Builder, Setting
from torch_ep.backends.cuda.plans.plan import Plan, size_class
from torch_ep.backends.cuda.plans.steps import Direct
from torch_ep.backends.cuda.rank import Rank, op_name
from torch_ep.backends.cuda.run import Exchange, Program
from torch_ep.backends.cuda.runtime.driver import most_shared_bytes
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.meta._checks import MAX_ROWS

_OPS = {op_name(op): op for op in C.Op}
_MOST_PROGRAMS = 512
# Up to each of these, plans lie further apart, since with few tokens the GPU's time hardly depends on a plan's size.
# A new one costs the host a millisecond, and slows the next few calls.
_FEWEST_TOKENS, _FEW_TOKENS = 128, 1024


def _rows_class(rows: int) -> int:
    return size_class(rows, 1)


class KernelBackend:
    """For one domain, or for `mega_moe` with no group. `rails.RailBackend` extends it to several domains."""

    name = "cuda"
    way: type[Direct] = Direct
    exchange: Exchange | None = None

    def __init__(self, rank: Rank) -> None:
        self.rank, self._topology, self._device = rank, rank.topology, rank.device.index
        self._sms = torch.cuda.get_device_properties(rank.device).multi_processor_count
        self._empty, self._current_device = compat.allocator(), compat.device_getter()
        self._programs: dict[Hashable, Any] = {}
        self._turn = threading.RLock()  # A program holds one call's arguments at a time.
        self._outer_op = 0
        self._kept: tuple[Tensor, ...] = ()

    @property
    def workspace(self) -> Tensor:
        return self.rank.workspace

    def count(self, ids: Tensor, align: int, call: Call) -> Tensor:
        ids, total = as_scalars("expert_ids", ids), ids.new_empty((), dtype=torch.int64)
        self._check_align(align)
        shapes = copies.Shapes(self._class_of(*ids.shape), wide_ids=ids.dtype == torch.int64, align=align)
        program = self._program(copies.count, C.kCount, call.signature.dtype or torch.bfloat16, call.headroom, shapes)
        self._run(program, call, {"tokens": len(ids), "ids": ids.data_ptr(), "total": total.data_ptr()})
        return total

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, align: int, call: Call) -> Dispatched:
        if self._current_device() != self._device:
            return self._on_device(self.dispatch, x, ids, weights, capacity, align, call)
        x, ids, weights = as_rows("x", x), as_scalars("expert_ids", ids), as_scalars("expert_weights", weights)
        self._check_align(align)
        (tokens, hidden), topology, empty = x.shape, self._topology, self._empty
        most_tokens, most_rows, row_bytes = self._class_of(*ids.shape), _rows_class(capacity), 2 * hidden
        wide_ids, weight_bytes = ids.dtype == torch.int64, weights.itemsize
        shapes = copies.Shapes(most_tokens, most_rows, row_bytes, wide_ids, weight_bytes, align)
        program = self._program(copies.dispatch, C.kDispatch, x.dtype, call.headroom, shapes)
        rows = empty((capacity, hidden), (hidden, 1), x.dtype)
        row_weights = empty((capacity,), (1,), weights.dtype)
        counts = empty((topology.local_experts,), (1,), torch.int64)
        offsets = empty((topology.local_experts,), (1,), torch.int32)
        origins = empty((capacity,), (1,), torch.int32)
        slots = empty((tokens, topology.top_k), (topology.top_k, 1), torch.int32)
        arguments = {
            "tokens": tokens,
            "row_count": capacity,
            "x": x.data_ptr(),
            "x_stride": 2 * x.stride()[0],
            "ids": ids.data_ptr(),
            "weights": weights.data_ptr(),
            "rows": rows.data_ptr(),
            "row_weights": row_weights.data_ptr(),
            "counts": counts.data_ptr(),
            "offsets": offsets.data_ptr(),
            "origins": origins.data_ptr(),
            "slots": slots.data_ptr(),
        }
        self._run(program, call, arguments)
        return Dispatched(rows, row_weights, counts, offsets, Handle(origins, slots))

    def combine_backward(self, tokens: Tensor, handle: Handle, call: Call) -> Tensor:
        x, count = as_rows("the gradient", tokens), handle.origins.shape[0]
        rows = x.new_empty((count, x.shape[1]))
        shapes = copies.Shapes(self._class_of(*handle.slots.shape), _rows_class(count), 2 * x.shape[1])
        program = self._program(copies.combine_backward, C.kCombineBackward, x.dtype, call.headroom, shapes)
        self._follow(handle, program, call, {"x": x.data_ptr(), "x_stride": 2 * x.stride(0), "rows": rows.data_ptr()})
        return rows

    def combine(self, rows: Tensor, weights: Tensor | None, handle: Handle, call: Call) -> Tensor:
        return self._send_back(copies.combine, C.kCombine, rows, weights, handle, call, {})

    def dispatch_backward(self, rows: Tensor, weights: Tensor, handle: Handle, call: Call) -> tuple[Tensor, Tensor]:
        gathered = weights.new_empty(handle.slots.shape)
        arguments = {"weights": gathered.data_ptr()}
        sums = self._send_back(copies.dispatch_backward, C.kDispatchBackward, rows, weights, handle, call, arguments)
        return sums, gathered

    def _send_back(
        self,
        planner: Callable[..., None],
        op: int,
        rows: Tensor,
        weights: Tensor | None,
        handle: Handle,
        call: Call,
        arguments: dict[str, int],
    ) -> Tensor:
        if self._current_device() != self._device:
            return self._on_device(self._send_back, planner, op, rows, weights, handle, call, arguments)
        rows, weight_bytes = as_rows("rows", rows), 0
        if weights is not None:
            weights = as_scalars("weights", weights)
            weight_bytes, arguments["row_weights"] = weights.itemsize, weights.data_ptr()
        count, hidden = rows.shape
        shapes = copies.Shapes(
            self._class_of(*handle.slots.shape), _rows_class(count), 2 * hidden, weight_bytes=weight_bytes
        )
        program = self._program(planner, op, rows.dtype, call.headroom, shapes)
        y = self._empty((handle.slots.shape[0], hidden), (hidden, 1), rows.dtype)
        arguments |= {"rows": rows.data_ptr(), "rows_stride": 2 * rows.stride()[0], "y": y.data_ptr()}
        self._follow(handle, program, call, arguments)
        return y

    def _follow(self, handle: Handle, program: Program, call: Call, arguments: dict[str, int]) -> None:
        origins, slots = as_scalars("handle", handle.origins), as_scalars("handle", handle.slots)
        arguments |= {
            "tokens": slots.shape[0],
            "row_count": origins.shape[0],
            "origins": origins.data_ptr(),
            "slots": slots.data_ptr(),
        }
        self._run(program, call, arguments)

    def mega_moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, saved_rows: int, call: Call
    ) -> tuple[Tensor, Tensor]:
        if self._current_device() != self._device:
            return self._on_device(self.mega_moe, x, ids, weights, experts, saved_rows, call)
        x, ids, weights = as_rows("x", x), as_scalars("expert_ids", ids), as_scalars("expert_weights", weights)
        program, described, arguments = self._fused(
            fused.forward, C.kMegaMoe, x, ids, weights, experts, call, saved_rows > 0
        )
        _copies = described.to_copy and described.copy(experts, arguments)
        hidden, width = described.row_widths
        y = self._empty((arguments["tokens"], hidden), (hidden, 1), x.dtype)
        saved = self._empty((saved_rows, width), (width, 1), x.dtype)
        arguments["y"], arguments["saved"] = y.data_ptr(), saved.data_ptr()
        arguments["saved_rows"], arguments["saved_stride"] = saved_rows, 2 * width
        self._run(program, call, arguments)
        return y, saved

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
        x, ids, weights = as_rows("x", x), as_scalars("expert_ids", ids), as_scalars("expert_weights", weights)
        grad, saved = as_rows("the gradient", grad), as_dense("the saved rows", saved)
        summed = {name: total for name, total in sums._asdict().items() if total is not None and getattr(needs, name)}
        saved_all = len(saved) >= self.most_rows(*ids.shape)
        memo = self._memo_use(call.memo, needs)
        program, described, arguments = self._fused(
            fused.backward, C.kMegaMoeBackward, x, ids, weights, experts, call, needs, tuple(summed), saved_all, memo
        )
        _copies = described.copy(experts, arguments)
        variant, count = described.layer.variant, described.layer.experts
        factors = operands.factors_of(experts)

        def matrices(name: str, lines: int, columns: int, transposed: bool) -> Tensor | None:
            if name in summed or not getattr(needs, name):
                return None
            return x.new_empty((count, columns, lines)).mT if transposed else x.new_empty((count, lines, columns))

        gradients = Gradients(
            x=x.new_empty(x.shape) if needs.x else None,
            weights=weights.new_empty(weights.shape) if needs.weights else None,
            gate_up=matrices("gate_up", variant.pre_activations, variant.hidden, variant.gate_up_transposed),
            down=matrices("down", variant.hidden, variant.intermediate, variant.down_transposed),
            gate_up_bias=x.new_empty((count, variant.pre_activations)) if needs.gate_up_bias else None,
            down_bias=x.new_empty((count, variant.hidden)) if needs.down_bias else None,
            **{name: each.new_empty(each.shape) for name, each in factors.items() if getattr(needs, name)},
        )
        for name, total in summed.items():
            operands.check_sum(name, total, getattr(variant, f"{name}_transposed"))
        # Kernels add 16 bytes at a time, so a sum that begins elsewhere takes a detour.
        detours = {name: torch.zeros_like(total) for name, total in summed.items() if total.data_ptr() % 16}
        outputs = gradients._asdict() | summed | detours
        arguments |= {f"d_{name}": output.data_ptr() for name, output in outputs.items() if output is not None}
        arguments |= {"grad": grad.data_ptr(), "grad_stride": 2 * grad.stride(0)}
        arguments |= {"saved": saved.data_ptr(), "saved_rows": len(saved), "saved_stride": 2 * saved.shape[1]}
        if call.memo is not None and memo:
            sized = call.memo.resize_(len(saved), variant.intermediate) if memo == "fill" else call.memo
            arguments["memo"] = sized.data_ptr()
        self._run(program, call, arguments)
        for name, detour in detours.items():
            summed[name].add_(detour)
        return gradients

    def _memo_use(self, memo: Tensor | None, needs: Needs) -> fused.MemoUse:
        # Other domains would have to agree, and a graph may be replayed on another gradient than its memo's.
        if memo is None or self._topology.has_rail or torch.cuda.is_current_stream_capturing():
            return None
        return "fill" if not needs.of_experts else "recall" if memo.numel() else None

    def _fused(
        self,
        planner: Callable[..., None],
        op: int,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        call: Call,
        *choices: Hashable,
    ) -> tuple[Program, Operands, dict[str, int]]:
        """The program, the experts as it takes them, and the arguments that both directions have."""
        tokens, top_k = ids.shape
        arguments = {
            "tokens": tokens,
            "x": x.data_ptr(),
            "x_stride": 2 * x.stride()[0],
            "ids": ids.data_ptr(),
            "weights": weights.data_ptr(),
        }
        form, most_tokens = operands.describe(experts, arguments), self._class_of(tokens, top_k)
        key = op, most_tokens, top_k, x.dtype, ids.dtype, weights.dtype, call.headroom, form, choices
        if (found := self._programs.get(key)) is None:
            described = operands.operands_of(experts, x.dtype)
            shapes = fused.Shapes(described.layer, most_tokens, top_k, ids.dtype == torch.int64, weights.itemsize == 4)
            found = self._remember(key, (self._build(planner, op, x.dtype, call.headroom, shapes, *choices), described))
        return found[0], found[1], arguments

    def announce(self, op: str, call: Call) -> None:
        program = self._program(control.meet, _OPS[op], call.signature.dtype or torch.float32, 0)
        self._run(program, call, {"tokens": 0})

    def rail_barrier(self, tag: int) -> None:
        """With one domain, a rail has one rank."""

    def barrier(self) -> None:
        """One bare barrier of the domain, to measure it by."""
        self._run(self._program(control.barrier, C.kBarrier, torch.bfloat16, 0), None, {"tokens": 0})

    def spoil(self, *outputs: Tensor | None) -> None:
        """In stream order, fills these with NaN if there has been a fault. They are dense, and 16-byte aligned."""
        for output in outputs:
            if output is not None:
                arguments = {"tokens": 0, "output": output.data_ptr(), "size": output.nbytes}
                self._run(self._program(control.spoil, C.kBarrier, torch.bfloat16, 0), None, arguments)

    def most_rows(self, tokens: int, top_k: int) -> int:
        """That this rank can receive in a call in which it has `tokens` itself."""
        topology = self._topology
        return top_k * (topology.ranks * topology.places if topology.has_peers or topology.has_rail else tokens)

    @contextlib.contextmanager
    def named(self, op: str) -> Iterator[None]:
        """The calls in the block are steps of `op`, which is what faults and peers see."""
        with self._turn:
            self._outer_op = _OPS[op]
            try:
                yield
            finally:
                self._outer_op = 0

    def _class_of(self, tokens: int, top_k: int) -> int:
        """The most tokens of the plan that serves a call of these sizes."""
        rounded = size_class(tokens, 1 + (tokens > _FEWEST_TOKENS) + (tokens > _FEW_TOKENS))
        most = self._topology.max_tokens or MAX_ROWS // top_k
        return rounded if rounded < most else most

    def _check_align(self, align: int) -> None:
        topology = self._topology
        most_rows = topology.ranks * topology.places * topology.top_k
        if most_rows + (align - 1) * topology.local_experts >= 2**31 - align:
            raise ValueError(f"align={align} could pad {topology.local_experts} experts past 2**31 rows")

    def _program(
        self, planner: Callable[..., None], op: int, dtype: torch.dtype, headroom: int, *given: Any
    ) -> Program:
        key: Any = planner, self._outer_op or op, dtype, headroom, *given
        return self._programs.get(key) or self._remember(key, self._build(*key))

    def _remember(self, key: Hashable, value: Any) -> Any:
        if len(self._programs) >= _MOST_PROGRAMS:
            self._programs = {}
        self._programs[key] = value
        return value

    def _build(self, planner: Callable[..., None], op: int, dtype: torch.dtype, headroom: int, *given: Any) -> Program:
        if not 0 <= headroom < self._sms:
            raise ValueError(f"headroom must be from 0 to {self._sms - 1} on a GPU of {self._sms} SMs, got {headroom}")
        setting = Setting(self._topology, op, dtype, self._sms - headroom, most_shared_bytes(self._device))
        with torch.cuda.device(self._device):
            return Program(self._plan(planner, setting, *given), self.rank.facts, self._device, self.exchange)

    def _plan(self, planner: Callable[..., None], setting: Setting, *given: Any) -> Plan:
        builder = Builder(setting)
        planner(self.way(builder), *given)
        return builder.plan()

    def _on_device(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with torch.cuda.device(self._device):
            return method(*arguments)

    def _run(self, program: Program, call: Call | None, arguments: dict[str, int]) -> None:
        if self._current_device() != self._device:
            return self._on_device(self._run, program, call, arguments)
        rank = self.rank
        if call is not None:
            counters, signature = call.counters, call.signature
            arguments["load"] = 0 if counters is None else counters.load.data_ptr()
            arguments["computed"] = 0 if counters is None else counters.computed.data_ptr()
            if self._topology.has_group:
                arguments["tag"], arguments["code"] = signature.tag, signature.code
        with self._turn:
            stream = rank.enter()
            if 0 < self._topology.max_tokens < arguments["tokens"]:  # From here on the kernels only spoil the outputs.
                op = program.plan.launches[0].context["op"] % C.kDtypeStep
                self._program(control.refuse_tokens, op, torch.bfloat16, 0)(stream, arguments)
            program(stream, arguments, None if rank.members is None else rank.members.runner)

    def fault(self) -> Fault | None:
        return self.rank.fault()

    def synchronize(self) -> None:
        self.rank.synchronize()

    def reset(self, first_round: int = 0) -> None:
        """Rounds start elsewhere than at 0 only to test their wrap-around."""
        with torch.cuda.device(self._device):
            self.rank.reset(first_round)

    def keep(self, *tensors: Tensor) -> None:
        self._kept = tensors

    def close(self) -> None:
        self.rank.graphs.when_gone(self._release)

    def _release(self) -> None:
        self.synchronize()
        self._programs, self._kept = {}, ()
        self.rank.members = None  # Between threads, they hold every rank's workspace.
        vars(self.rank).pop("workspace", None)
