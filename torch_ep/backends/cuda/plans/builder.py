"""Collects one plan."""

import ctypes
from typing import Any, NamedTuple

import torch

from torch_ep.backends.cuda.config import SMALL_KERNELS
from torch_ep.backends.cuda.plans.plan import Fields, Launch, Number, Plan, Value, named
from torch_ep.backends.cuda.runtime import Source
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import Topology

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # as `Context::op` numbers them
OPS_TAG = C.kTags - 1
WORKSPACE = named("workspace")
SIGNATURE = {"tag": named("tag"), "code": named("code")}

# These wait for the kernel before, so their launch may overlap it. (`publish`, `quantize`, `pack_adapters` and
# `plan_few` wait last, so they must not follow one of them whose results they need.)
_CHAINED = {"histogram", "sort", "publish", "quantize", "barrier", "plan", "finish", "dispatch"}
_CHAINED |= {"forward", "forward_fp8", "forward_fp4", "backward", "balance", "lend", "await_lenders", "repay"}
_CHAINED |= {"pack_adapters", "plan_few", "forward_fp4_fp8", "forward_on_chip"}
_WITHOUT_STATUS = {"quantize", "pack_adapters"}  # In a call with no group, these never look at it.
_COPY_STAGING = 8192  # bytes for each warp of a kernel that only copies, if the GPU has that much
_STATIC_SHARED = 1024  # bytes: more than any kernel that only copies declares


class Setting(NamedTuple):
    """What every plan is made for."""

    topology: Topology
    op: int  # an `Op`
    dtype: torch.dtype
    sms: int  # that it may use
    shared_bytes: int  # the most that a block can have


class Builder:
    def __init__(self, setting: Setting) -> None:
        self.topology, self.dtype, self.sms = setting.topology, setting.dtype, setting.sms
        self.compile_too: list[Source] = []
        self._load_too: dict[tuple[Source, str], None] = {}
        self.earlier_chunks = self.later_chunks = 0  # of the call, beside the one that is being planned
        self._op = setting.op + DTYPES.index(setting.dtype) * C.kDtypeStep
        self._shared_bytes = setting.shared_bytes
        self._buffers: dict[str, Number] = {}
        self._launches: list[Launch] = []
        # With no group each call has a status of its own, so one call's fault does not spoil the next.
        has_group = self.topology.has_group
        self._status = self.region("status") if has_group else self.buffer("status", ctypes.sizeof(C.FaultRecord))

    def plan(self) -> Plan:
        return Plan(self._buffers, tuple(self._launches), tuple(self.compile_too), tuple(self._load_too))

    def may_launch(self, kernel: str, source: Source | None = None) -> None:
        """Only some sizes launch this kernel. Their first call must not stop to load it, as it may be in a capture."""
        self._load_too[source or self._small(kernel), kernel] = None

    def buffer(self, name: str, size: Number) -> Number:
        """The address of new scratch, or 0 if it is empty. At most one buffer's size may depend on the call."""
        if not size:
            return 0
        assert name not in self._buffers or (self.earlier_chunks and self._buffers[name] == size), name
        self._buffers[name] = size  # Each chunk uses the buffers of the one before.
        return named(name)

    def offset(self, region: str) -> int:
        return self.topology.regions[region]

    def region(self, region: str) -> Value:
        """Its address in this rank's workspace."""
        return WORKSPACE + self.offset(region)

    def shared(self, region: str, size: Number) -> tuple[Number, Number]:
        """A `Region` that peers reach, and its address on this rank. Without peers, both are new scratch."""
        if self.topology.has_peers:
            return self.offset(region), self.region(region)
        address = self.buffer(region, size)
        return address, address

    def launch(
        self, kernel: str, source: Source | None, struct: Any, params: Fields, later: int = 0, **geometry: Any
    ) -> None:
        """`later` is added to the op in its later barriers. `geometry` is the rest of the `Launch`."""
        context = {
            "peers": self.region("peers") if self.topology.has_peers else 0,
            "status": self._status,
            "record": named("record"),
            "rank": named("rank"),
            "ranks": self.topology.ranks,
            "first_rank": named("first_rank"),
            "op": self._op + later,
            "fresh": not self.topology.has_group and all(each.kernel in _WITHOUT_STATUS for each in self._launches),
        }
        # Nothing is launched early behind a barrier: it would hold SMs for as long as a peer is late.
        # `await_lenders` lets the next kernel launch only when it has nobody to wait for.
        before = self._launches[-1].kernel if self._launches else ""
        early = kernel in _CHAINED and before in _CHAINED - {"barrier", "balance"}
        self._launches.append(
            Launch(kernel, source, context=context, struct=struct, params=params, early=early, **geometry)
        )

    def spread(
        self, kernel: str, struct: Any, params: Fields, blocks: int, threads: int = C.kRoutingThreads, shared: int = 0
    ) -> None:
        """A small kernel, on up to `blocks` SMs."""
        source = self._small(kernel)
        self.launch(
            kernel, source, struct, params, blocks=max(1, min(blocks, self.sms)), threads=threads, shared=shared
        )

    def _small(self, kernel: str) -> Source:
        return Source.of(SMALL_KERNELS[kernel], self.dtype)

    def copy(self, kernel: str, struct: Any, params: Fields, items: int) -> None:
        """A kernel that moves rows through shared memory."""
        warps = C.kCopyThreads // 32
        staging = min(_COPY_STAGING, (self._shared_bytes - _STATIC_SHARED) // warps // 1024 * 1024)
        self.spread(kernel, struct, params, items, C.kCopyThreads, warps * staging)

    def barrier(self, later: int = 0, signed: bool = False) -> None:
        """Waits for the domain's other ranks, if there are any, and if `signed` compares signatures with them."""
        if self.topology.has_peers:
            self.wait("barrier", C.BarrierParams, self.barrier_params(signed), later)

    def wait(
        self, kernel: str, struct: Any, params: Fields, later: int = 0, shared: int = 0, waits: bool = True
    ) -> None:
        """A kernel that is, or begins with, the domain's barrier."""
        source = Source.of(SMALL_KERNELS[kernel])
        self.launch(
            kernel, source, struct, params, later, blocks=1, threads=C.kBarrierThreads, shared=shared, waits=waits
        )

    def barrier_params(self, signed: bool = False) -> Fields:
        params = {
            "timeout_ns": named("timeout_ns"),
            "flags": self.offset("flags"),
            "status": self.offset("status"),
            "own_flags": self.region("flags"),
            "rounds": self.region("rounds"),
            "tag": OPS_TAG,
            "last_step": 1,
        }
        if signed:
            places = {"signatures": self.offset("signatures"), "own_signatures": self.region("signatures")}
            params |= {"signature": SIGNATURE, **places}
        if self.topology.has_rail:
            params |= {"domains": self.topology.domains, "rail_alarms": self.region("rail_alarms")}
        return params

    def refuse(self, kind: int, value: Number = 0, limit: int = 0) -> None:
        """Records a fault that the host found, in stream order: peers hear of it, and a graph replays it."""
        rank = named("first_rank") + named("rank")
        refusal = {"value": value, "limit": limit, "rank": rank, "reporter": rank, "op": self._op, "kind": kind}
        self.wait("barrier", C.BarrierParams, self.barrier_params() | {"refusal": refusal}, waits=False)
