"""What a rank holds in common with its domain: the workspace, the barrier, and the fault record."""

import ctypes
import math
from typing import Any

import torch

from torch_ep.backends._contract import Config, Members
from torch_ep.backends._faults import Fault
from torch_ep.backends.cuda import _torch
from torch_ep.backends.cuda._launch import Launcher, load_small_kernels, make_current
from torch_ep.backends.cuda._memory import Workspace
from torch_ep.backends.cuda._source import C, _declarations, flatten

RAIL = _declarations(flatten("rails/params.cuh"))  # as `C`, for the rail kernels
OPS_TAG = C.kTags - 1
_ROUND_MASK = 2**24 - 1


def _op_name(op: int) -> str:
    names = C.Op | {C.kCount: "dispatch", RAIL.kRailBarrier: "rail_barrier"}
    return str(names.get(op % RAIL.kHomeward, "an unknown op")).replace("_backward", " backward")


class Solo:
    """A rank with no group. Each call keeps its own status, so one call's fault does not spoil the next."""

    rank, ranks, first_rank, parts, base, peers, status = 0, 1, 0, 1, 0, 0, 0
    layout: Workspace | None = None
    max_tokens = 0  # that the layout has room for
    only_launches = True  # so an op can be repeated by repeating them

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.global_ranks = [torch.distributed.get_rank() if torch.distributed.is_initialized() else 0]
        self._sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._pinned = torch.zeros(ctypes.sizeof(C.FaultRecord), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._record = C.FaultRecord.from_address(self._pinned.data_ptr())

    def enter(self) -> int:
        """Readies this thread and its current stream for an op. Returns the stream. The device must be current."""
        index = self.device.index
        make_current(index)
        return _torch.current_stream(index)

    def begin(self, op: int, tokens: int, dtype: torch.dtype, headroom: int) -> Launcher:
        """Starts an op on the current stream. The device must be the current one."""
        if not 0 <= headroom < self._sms:
            raise ValueError(f"headroom must be from 0 to {self._sms - 1} on a GPU of {self._sms} SMs, got {headroom}")
        record = ctypes.addressof(self._record)
        context = C.Context(
            self.peers, self.status, record, 0, self.rank, self.ranks, self.first_rank, op, not self.status
        )
        return Launcher(self.device, self.enter(), self._sms - headroom, dtype, context)

    def new_sums(self, tokens: int, hidden: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((tokens, hidden), dtype=dtype, device=self.device)

    def barrier(self, launcher: Launcher, homeward: bool = False) -> None:
        """A rank alone has nobody to wait for."""

    def fault(self) -> Fault | None:
        record = self._record
        if not record.kind:
            return None
        kind, ranks = C.FaultKind[record.kind], self.global_ranks
        other_op, detail = _op_name(record.seen >> 24), ""
        if kind in ("timeout", "out_of_step"):
            seen = record.seen & _ROUND_MASK
            detail = f"tag {record.value}, round {record.round}; its flag held round {seen}"
            if kind == "out_of_step" and record.seen >> 24 == C.kCount != record.op:
                other_op = "dispatch with capacity=None"
        if kind == "stalled" and record.limit:
            detail = "all of its rail arrived, but the network did not deliver their rows"
        rank, reporter = ranks[record.rank], ranks[record.reporter]
        return Fault(kind, _op_name(record.op), rank, reporter, record.value, record.limit, other_op, detail)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def reset(self) -> None:
        self._pinned.zero_()


class Domain(Solo):
    """A rank of a group.

    `config` is that of its domain, which is one of `parts`, while `members` are the whole group's.
    The workspace gets `spare` more bytes than its layout needs.
    """

    layout: Workspace

    def __init__(self, config: Config, members: Members, device: torch.device, parts: int = 1, spare: int = 0) -> None:
        super().__init__(device)
        self.config, self._members, self.parts, self.layout = config, members, parts, Workspace.of(config, parts)
        self.ranks, self.global_ranks, self.max_tokens = config.world_size, members.global_ranks, config.max_tokens
        # A rail has steps of its own, and threads meet on the host between launches.
        self.only_launches = parts == 1 and (self.ranks == 1 or not members.in_process)
        self.rank = members.rank % self.ranks
        self.first_rank = members.rank - self.rank
        self.timeout_ns = int(min(config.timeout, 1e9) * 1e9)
        with torch.inference_mode(False):
            self.workspace, self.addresses = members.share(self.layout.end + spare, device)
        own = self.workspace.data_ptr()
        self.status = own + self.layout.status
        if self.ranks > 1:
            self.base, self.peers = own, own + self.layout.peers
            addresses = torch.tensor(self.addresses[self.first_rank :][: self.ranks], device="cpu")
            self.view(self.layout.peers, torch.int64, self.ranks).copy_(addresses)
        if self.ranks > 1 or parts > 1:
            # Loading a module waits for running kernels. Later, one of those could be a barrier that is waiting.
            load_small_kernels(device.index)
        self._stream = torch.cuda.current_stream(device)
        self._arrive, self._wait, self._both = (self._barrier_params(*halves) for halves in ((1, 0), (0, 1), (1, 1)))
        self.reset()

    def view(self, offset: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return self.workspace[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def new_sums(self, tokens: int, hidden: int, dtype: torch.dtype) -> torch.Tensor:
        if self.parts == 1:
            return super().new_sums(tokens, hidden, dtype)
        # The rail sends them on from here. They are written after the second barrier, when no peer reads tokens.
        return self.view(self.layout.tokens, dtype, tokens, hidden)

    def _barrier_params(self, arrive: int, wait: int) -> Any:
        layout, own = self.layout, self.workspace.data_ptr()
        regions = layout.flags, layout.status, own + layout.flags, own + layout.rounds
        return C.BarrierParams(C.FaultRecord(), self.timeout_ns, *regions, OPS_TAG, arrive, wait)

    def heed_rail(self, alarms: int) -> None:
        """From now on, a barrier that has to wait looks at the rail's `alarms`, which must have been cleared."""
        for params in (self._wait, self._both):
            params.domains, params.rail_alarms = self.parts, self.workspace.data_ptr() + alarms

    def enter(self) -> int:
        stream = super().enter()
        if stream != self._stream.cuda_stream:
            self._follow(torch.cuda.current_stream(self.device))
        return stream

    def begin(self, op: int, tokens: int, dtype: torch.dtype, headroom: int) -> Launcher:
        launcher = super().begin(op, tokens, dtype, headroom)
        if tokens > self.max_tokens:
            self.refuse(launcher, C.kTokens, tokens, self.max_tokens)
        return launcher

    def refuse(self, launcher: Launcher, kind: int, value: int = 0, limit: int = 0) -> None:
        """Records a fault that the host found, in stream order: peers hear of it, and a graph replays it."""
        params, rank = self._barrier_params(1, 0), self.first_rank + self.rank
        params.refusal = C.FaultRecord(value, limit, rank, rank, launcher.context.op, 0, 0, kind)
        launcher.spread("barrier", 1, params, threads=C.kBarrierThreads)

    def _follow(self, stream: torch.cuda.Stream) -> None:
        """A group runs one op at a time. A capture cannot wait for work outside it, nor the reverse."""
        with torch.cuda.stream(self._stream):
            was_capturing = torch.cuda.is_current_stream_capturing()
        if was_capturing == torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self._stream)
        self._stream = stream

    def barrier(self, launcher: Launcher, homeward: bool = False) -> None:
        """An op's second is `homeward`. The two differ, so a rank that an exception took out between is out of step."""
        if self.ranks == 1:
            return
        form, timeout, context = self._members.in_process, self.config.timeout, launcher.context
        if homeward:
            launcher.context = C.Context.from_buffer_copy(context)  # Earlier launches may be repeated with theirs.
            launcher.context.op += RAIL.kHomeward
        if form == "phases":
            launcher.spread("barrier", 1, self._arrive, threads=C.kBarrierThreads)
        if form:
            self._members.meet(timeout)
        launcher.spread("barrier", 1, self._wait if form == "phases" else self._both, threads=C.kBarrierThreads)
        if form == "streams":
            self._members.meet(timeout)
        launcher.context = context

    def synchronize(self) -> None:
        self._stream.synchronize()
        super().synchronize()  # where a graph may have been replayed

    def reset(self, first_round: int = 0) -> None:
        self.synchronize()
        self._members.gather(None)  # no flag or alarm is in flight any more
        self.workspace[: self.layout.peers].zero_()
        self.workspace[self.layout.rounds : self.layout.flags].view(torch.int32).fill_(first_round)
        self.synchronize()
        super().reset()
        self._members.gather(None)  # and none is sent to a rank that has yet to zero its own
