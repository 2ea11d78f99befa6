"""How ranks open an op: each tells the others which op it is in, what it will send, and whether it has a fault."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from torch_ep.backends._contract import Config
from torch_ep.backends._faults import Fault, FaultKind
from torch_ep.backends.collective._wire import Faulted, Wire

_STEPS = ("count", "dispatch", "dispatch backward", "combine", "combine backward", "rail_barrier")
_OPS = (*_STEPS[1:], "mega_moe", "mega_moe backward")
_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_KINDS: tuple[Any, ...] = (None, *get_args(FaultKind))

Problem = tuple[FaultKind, int, int]  # a fault of this rank's own: kind, value, limit


class Peers:
    """Every method raises `Faulted` on all ranks if it does on one."""

    def __init__(self, config: Config, global_ranks: Sequence[int], rank: int, wire: Wire | None) -> None:
        self._config = config
        self._me = global_ranks[rank]
        self._wire = wire
        self._ranks = global_ranks
        self._op = ""
        self._call = [0, 0, 0, 0]

    def begin(self, op: str, step: str, dtype: torch.dtype | None = None, tag: int = 0) -> None:
        """`op` is what the user called, and `step` the part of it that starts now."""
        self._op = op
        self._call = [_OPS.index(op), _STEPS.index(step), _DTYPES.index(dtype), tag]
        if self._wire is not None:
            self._ranks = self._wire.begin(op, on_rail=step == "rail_barrier")

    def agree(self, counts: Tensor | None = None, problem: Problem | None = None) -> Tensor:
        """Row r of `counts` goes to rank r. Returns the rows that came, on the CPU."""
        kind, value, limit = problem or (None, 0, 0)
        head = torch.tensor([*self._call, _KINDS.index(kind), value, limit], device="cpu")
        table = head.expand(len(self._ranks), -1)
        if counts is not None:
            table = torch.cat([table, counts.cpu()], dim=1)
        # Gloo aborts the process on a message of the wrong size, so all ops send rows of one width.
        table = torch.nn.functional.pad(table, (0, len(head) + self._config.local_experts - table.shape[1]))
        if self._wire is not None:
            table = self._wire.swap(table)
        heads = dict(zip(self._ranks, table[:, : len(head)].tolist(), strict=True))
        fault = self._find_fault(heads)
        if fault is not None:
            if self._wire is not None and len(self._ranks) < self._config.world_size:
                self._wire.tell(fault)  # The other rails saw nothing.
            raise Faulted(fault)
        return table[:, len(head) :][:, : 0 if counts is None else counts.shape[1]]

    def send(self, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> Sequence[Tensor]:
        """Of each tensor, the first `sent[0]` rows go to rank 0, the next to rank 1, and so on."""
        return tensors if self._wire is None else self._wire.send(tensors, sent, received)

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

    def _find_fault(self, heads: dict[int, list[int]]) -> Fault | None:
        for rank in (self._me, *heads):
            op, *_, kind, value, limit = heads[rank]
            if kind:
                return Fault(_KINDS[kind], _OPS[op], rank, rank, value, limit)
        for rank, (*call, _, _, _) in heads.items():
            if call != self._call:
                detail = f"{_describe(call)} against {_describe(self._call)}" if call[0] == self._call[0] else ""
                return Fault("out_of_step", self._op, rank, self._me, other_op=_OPS[call[0]], detail=detail)
        return None


def _describe(call: list[int]) -> str:
    _, step, dtype, tag = call
    return {"count": "capacity=None", "rail_barrier": f"tag {tag}"}.get(_STEPS[step], f"{_DTYPES[dtype]} rows")
