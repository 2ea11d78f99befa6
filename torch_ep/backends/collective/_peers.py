"""How ranks open an op: each tells the others which op it is in, what it will send, and whether it has a fault."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from torch_ep.backends._contract import Config, Members
from torch_ep.backends._faults import Fault, FaultKind
from torch_ep.backends._signature import Signature
from torch_ep.backends.collective._wire import Faulted, Network, Trades, Wire

_OPS = ("dispatch", "dispatch backward", "combine", "combine backward", "rail_barrier", "mega_moe", "mega_moe backward")
_STEPS = ("count", *_OPS)
_KINDS: tuple[Any, ...] = (None, *get_args(FaultKind))
_LEAST_COUNTS = 8  # in a row of `agree`: a rail has one for each chunk

Problem = tuple[FaultKind, int, int]  # a fault of this rank's own: kind, value, limit


class _Step(NamedTuple):
    """What all ranks must say alike."""

    op: int = 0
    step: int = 0
    stage: int = 0  # a rail barrier's tag, or which of an op's exchanges along the rail this is
    tag: int = 0  # with `code`, the signature
    code: int = 0


class _Head(NamedTuple):
    """What a rank says before its counts."""

    step: _Step
    kind: int  # of its problem, or 0
    value: int
    limit: int

    @classmethod
    def read(cls, numbers: list[int]) -> "_Head":
        *step, kind, value, limit = numbers
        return cls(_Step(*step), kind, value, limit)


class Peers:
    """Every method raises `Faulted` on all ranks if it does on one.

    All ranks of the group agree on each step. Its counts and rows go to this rank's domain, or to its rail.
    """

    def __init__(self, config: Config, global_ranks: Sequence[int], rank: int, wire: Wire | None) -> None:
        self._config = config
        self._me = global_ranks[rank]
        self._wire = wire
        self._ranks = global_ranks
        self._op = ""
        self._step = _Step()
        index, size = rank % config.ranks_per_domain, config.ranks_per_domain
        self._rail = slice(index, None, size)
        self._domain = self._among = slice(rank - index, rank - index + size)

    def begin(self, op: str, step: str, signature: Signature, stage: int = 0, along_rail: bool = False) -> None:
        """`op` is what the user called, and `step` the part of it that starts now."""
        self._among = self._rail if along_rail else self._domain
        self._op = op
        self._step = _Step(_OPS.index(op), _STEPS.index(step), stage, signature.tag, signature.code)
        if self._wire is not None:
            self._ranks = self._wire.begin(op, on_rail=step == "rail_barrier")

    def agree(self, counts: Tensor | None = None, problem: Problem | None = None) -> Tensor:
        """Row r of `counts` goes to rank r of the domain or rail. Returns the rows that came, on the CPU."""
        kind, value, limit = problem or (None, 0, 0)
        return self._swap(_Head(self._step, _KINDS.index(kind), value, limit), counts)[1]

    def anyone(self, wish: bool) -> bool:
        """Whether any rank of the group has the wish."""
        return any(head.value for head in self._swap(_Head(self._step, 0, wish, 0), None)[0])

    def _swap(self, own: _Head, counts: Tensor | None) -> tuple[list[_Head], Tensor]:
        head = torch.tensor([*own.step, own.kind, own.value, own.limit], device="cpu")
        # Gloo aborts the process on a message of the wrong size, so all ops send rows of one width.
        table = head.new_zeros(len(self._ranks), len(head) + max(self._config.local_experts, _LEAST_COUNTS))
        table[:, : len(head)] = head
        cells = self._among, slice(len(head), len(head) + (0 if counts is None else counts.shape[1]))
        if counts is not None:
            table[cells] = counts
        if self._wire is not None:
            table = self._wire.swap(table)
        heads = dict(zip(self._ranks, map(_Head.read, table[:, : len(head)].tolist()), strict=True))
        fault = self._find_fault(heads)
        if fault is not None:
            if self._wire is not None and len(self._ranks) < self._config.world_size:
                self._wire.tell(fault)  # The other rails saw nothing.
            raise Faulted(fault)
        return list(heads.values()), table[cells]

    def send(self, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> Sequence[Tensor]:
        """Of each tensor, the first `sent[0]` rows go to the domain's rank 0, the next to its rank 1, and so on."""
        if self._wire is None or len(sent) == 1:
            return tensors
        to_all, from_all = [0] * len(self._ranks), [0] * len(self._ranks)
        to_all[self._domain], from_all[self._domain] = sent, received
        return self._wire.send(tensors, to_all, from_all)

    def trade(self, trades: Trades) -> None:
        """As `Wire.trade`, with the rail's rank in each domain."""
        assert self._wire is not None
        rail = range(len(self._ranks))[self._rail]
        self._wire.trade({rail[domain]: pairs for domain, pairs in trades.items()})

    def tell(self, fault: Fault) -> Fault:
        """For a fault that only this rank's domain has seen. Returns the group's first."""
        return fault if self._wire is None else self._wire.tell(fault)

    def abandon(self, error: BaseException) -> Fault | None:
        """An exception has ended this rank's op halfway, so its next message is not the one that its peers expect."""
        if self._wire is None:
            return None
        peer = next(rank for rank in self._ranks if rank != self._me)
        where = f"the handler of {type(error).__name__}"
        return self._wire.tell(Fault("out_of_step", self._op, self._me, peer, other_op=where))

    def reset(self) -> None:
        if self._wire is not None:
            self._wire.reset()

    def close(self) -> None:
        if self._wire is not None:
            self._wire.close()

    def _find_fault(self, heads: dict[int, _Head]) -> Fault | None:
        for rank in (self._me, *heads):
            if (head := heads[rank]).kind:
                return Fault(_KINDS[head.kind], _OPS[head.step.op], rank, rank, head.value, head.limit)
        for rank, head in heads.items():
            if head.step != self._step:
                detail = _contrast(head.step, self._step)
                return Fault("out_of_step", self._op, rank, self._me, other_op=_OPS[head.step.op], detail=detail)
        return None


def connect(config: Config, members: Members, network: Network | None, key: str) -> Peers:
    """`key` is the same on all ranks, and nobody else's. One rank needs no `network`."""
    wire = None if network is None else Wire(config, members, network, key)
    return Peers(config, members.global_ranks, members.rank, wire)


def _contrast(theirs: _Step, ours: _Step) -> str:
    if theirs.op != ours.op:
        return Signature(theirs.tag).contrast(Signature(ours.tag))
    if _OPS[ours.op] == "rail_barrier":
        return f"tag {theirs.stage} against tag {ours.stage}"
    if detail := Signature.decode(theirs.tag, theirs.code).contrast(Signature.decode(ours.tag, ours.code)):
        return detail
    return " against ".join(
        "capacity=None" if _STEPS[each.step] == "count" else "a capacity" for each in (theirs, ours)
    )
