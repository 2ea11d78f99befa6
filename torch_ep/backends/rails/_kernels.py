"""The kernels' back end across domains."""

from collections.abc import Callable
from typing import Any

import torch

from torch_ep.backends._contract import Call
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda.backend import KernelBackend
from torch_ep.backends.cuda.plans import control, fused
from torch_ep.backends.cuda.plans.builder import Setting
from torch_ep.backends.cuda.plans.plan import Plan
from torch_ep.backends.cuda.rank import Rank
from torch_ep.backends.cuda.run import Program
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.rails import _chunks, _plans
from torch_ep.backends.rails._links import Link


class RailBackend(KernelBackend):
    way = _plans.Rail

    def __init__(self, rank: Rank, link: Link) -> None:
        super().__init__(rank)
        self.link = link
        self._chunks = rank.topology.chunk_ranges

    def exchange(self, stream: int, context: int, params: int) -> None:  # type: ignore[override]
        self.link.launch(stream, context, params)
        self._stop_after_fault(stream)

    def _stop_after_fault(self, stream: int) -> None:
        if self.link.fault() is not None:
            self._program(control.stop, C.kBarrier, torch.bfloat16, 0)(stream, {"tokens": 0})

    def _plan(self, planner: Callable[..., None], setting: Setting, *given: Any) -> Plan:
        if len(self._chunks) > 1 and planner in (fused.forward, fused.backward):
            return _chunks.plan(planner, setting, *given)
        return super()._plan(planner, setting, *given)

    def _run(self, program: Program, call: Call | None, arguments: dict[str, int]) -> None:
        if len(self._chunks) > 1 and "saved_rows" in arguments:
            rows_per_token = self.most_rows(0, self._topology.top_k) // self._topology.max_tokens
            arguments |= _chunks.share_out(self._chunks, arguments, rows_per_token)
        try:
            super()._run(program, call, arguments)
        except BaseException as error:
            self.link.abandon(error)
            self._stop_after_fault(torch.cuda.current_stream(self.rank.device).cuda_stream)
            raise

    def rail_barrier(self, tag: int) -> None:
        self._run(self._program(_plans.barrier, C.kRailBarrier, torch.bfloat16, 0, tag), None, {"tokens": 0})

    def fault(self) -> Fault | None:
        return self.link.fault() or super().fault()

    def reset(self, first_round: int = 0) -> None:
        def look() -> None:
            self._run(self._program(_plans.look, C.kRailBarrier, torch.bfloat16, 0), None, {"tokens": 0})

        with torch.cuda.device(self.rank.device):
            self.link.reset(look, first_round)
        super().reset(first_round)

    def _release(self) -> None:
        self.synchronize()
        with torch.cuda.device(self.rank.device):
            self.link.close()
        super()._release()
