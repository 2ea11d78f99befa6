"""What a rank keeps between ops: its workspace, its fault record, and the stream of its last op."""

import ctypes
import math
import time

import torch
from torch import Tensor

from torch_ep._compat import cuda as compat
from torch_ep.backends._contract import Members
from torch_ep.backends._faults import Fault
from torch_ep.backends._signature import Signature
from torch_ep.backends.cuda.plans.builder import DTYPES
from torch_ep.backends.cuda.runtime.driver import make_current
from torch_ep.backends.cuda.runtime.graphs import Graphs
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import Topology

_ROUND_MASK = 2**24 - 1
_EAGER_SECONDS = 1.0  # A wait for the GPU polls without a pause for this long,
_NAP_SECONDS = 1e-3  # and then with this one.


def op_name(op: int) -> str:
    """For a `Context::op`. The count is "count", and a backward ends in " backward"."""
    return str(C.Op.get(op % C.kDtypeStep, "an unknown op")).replace("_backward", " backward")


class Rank:
    """Making one is collective. `members` are the whole group's, whatever its domains; a rank alone needs none."""

    workspace: Tensor
    addresses: list[int]  # of every rank's workspace; 0 where this rank cannot map it

    def __init__(
        self, device: torch.device, topology: Topology, members: Members | None = None, timeout: float = 0.0
    ) -> None:
        self.device, self.topology, self.members, self.timeout = device, topology, members, timeout
        self.graphs = Graphs()
        self._pinned = torch.zeros(ctypes.sizeof(C.FaultRecord), dtype=torch.uint8, device="cpu", pin_memory=True)
        self._record = C.FaultRecord.from_address(self._pinned.data_ptr())
        self._current_stream = compat.raw_stream_getter()
        self._stream = torch.cuda.current_stream(device)
        self._stream_handle = self._stream.cuda_stream
        self.domain, self.in_domain = divmod(0 if members is None else members.rank, topology.ranks)
        self.facts = {
            "record": self._pinned.data_ptr(),
            "rank": self.in_domain,
            "first_rank": self.domain * topology.ranks,
            "domain": self.domain,
            "timeout_ns": int(min(timeout, 1e9) * 1e9),
        }
        own_rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.global_ranks = [own_rank] if members is None else members.global_ranks
        if not topology.has_group:
            return
        size = topology.regions["end"]
        with torch.inference_mode(False):
            if members is None:
                self.workspace = torch.empty(size, dtype=torch.uint8, device=device)
            else:
                self.workspace, self.addresses = members.share(size, device)
        self.facts["workspace"] = self.workspace.data_ptr()
        if topology.has_peers:
            peers = self.addresses[self.facts["first_rank"] :][: topology.ranks]
            self.view("peers", torch.int64, topology.ranks).copy_(torch.tensor(peers, device="cpu"))
        self.view("rail_state", torch.uint8, topology.regions["rail_peers"] - topology.regions["rail_state"]).zero_()
        self.reset()

    def view(self, region: str | int, dtype: torch.dtype, *shape: int) -> Tensor:
        """Of the workspace, from a region's name or from an offset."""
        offset = self.topology.regions[region] if isinstance(region, str) else region
        return self.workspace[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def enter(self) -> int:
        """Readies this thread and its current stream for an op. Returns the stream. The device must be current."""
        index = self.device.index
        make_current(index)
        stream = self._current_stream(index)
        capturing = stream != 0 and torch.cuda.is_current_stream_capturing()  # CUDA never captures its default one.
        if capturing:
            self.graphs.note(stream)
        if stream != self._stream_handle and self.topology.has_group:
            self._follow(torch.cuda.current_stream(self.device), capturing)
        return stream

    def _follow(self, stream: torch.cuda.Stream, capturing: bool) -> None:
        """A group runs one op at a time. A capture cannot wait for work outside it, nor the reverse."""
        with torch.cuda.stream(self._stream):
            was_capturing = torch.cuda.is_current_stream_capturing()
        if was_capturing == capturing:
            stream.wait_stream(self._stream)
        self._stream, self._stream_handle = stream, stream.cuda_stream

    def fault(self) -> Fault | None:
        return _read(self._record, self.global_ranks) if self._record.kind else None

    def synchronize(self) -> None:
        """A barrier can take the whole timeout, and the driver's own wait would not yield to Ctrl-C."""
        began = time.monotonic()
        for stream in self._stream, torch.cuda.current_stream(self.device):  # where a graph may have been replayed
            while not stream.query():
                time.sleep(0 if time.monotonic() - began < _EAGER_SECONDS else _NAP_SECONDS)

    def reset(self, first_round: int = 0) -> None:
        """Collective."""
        gather = (lambda _: None) if self.members is None else self.members.gather
        if self.topology.has_group:
            regions = self.topology.regions
            self.synchronize()
            gather(None)  # no flag or alarm is in flight any more
            self.workspace[: regions["peers"]].zero_()
            self.workspace[regions["rounds"] : regions["flags"]].view(torch.int32).fill_(first_round)
            self.synchronize()
        ctypes.memset(ctypes.addressof(self._record), 0, ctypes.sizeof(self._record))
        gather(None)  # and none is sent to a rank that has yet to zero its own


def _read(record: ctypes.Structure, ranks: list[int]) -> Fault:
    kind, own, theirs = C.FaultKind[record.kind], record.op, record.seen >> 24
    op, other_op, detail = _called(own), _called(theirs), ""
    if kind == "other_signature":
        mine = Signature.decode(record.limit, record.round)
        kind, other_op, detail = "out_of_step", op, Signature.decode(record.value, record.seen).contrast(mine)
    elif kind == "other_terms":
        kind, other_op = "out_of_step", op
        detail = (
            "their experts differ in layout, biases, activation or adapters, so they cannot borrow each other's; "
            "make them alike, or make the group with spare_experts=0"
        )
    elif kind == "out_of_step" and op == other_op and op_dtype(own) != op_dtype(theirs):
        detail = f"{op_dtype(theirs)} rows against {op_dtype(own)} rows"
    elif kind in ("timeout", "out_of_step"):
        detail = f"tag {record.value}, round {record.round}; its flag held round {record.seen & _ROUND_MASK}"
        if kind == "out_of_step" and op_name(theirs) == "count" != op_name(own):
            other_op = "dispatch with capacity=None"
    elif kind == "stalled" and record.limit:
        detail = "all of its rail arrived, but the network did not deliver their rows"
    return Fault(
        kind=kind,
        op=op,
        rank=ranks[record.rank],
        reporter=ranks[record.reporter],
        value=record.value,
        limit=record.limit,
        other_op=other_op,
        detail=detail,
    )


def _called(op: int) -> str:
    """The name that the user knows."""
    return "dispatch" if op_name(op) == "count" else op_name(op)


def op_dtype(op: int) -> torch.dtype:
    return DTYPES[op // C.kDtypeStep % len(DTYPES)]
