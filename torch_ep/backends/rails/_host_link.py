"""Moves the kernels' boxes along a rail on collectives, where GIN cannot serve. D domains."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from torch_ep.backends._faults import Fault
from torch_ep.backends._signature import Signature
from torch_ep.backends.collective import Faulted
from torch_ep.backends.cuda.rank import Rank, op_dtype, op_name
from torch_ep.backends.cuda.runtime import Source, kernel
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.rails._collectives import Collectives, Move

_HEADER_BYTES, _STATUS_BYTES = ctypes.sizeof(C.Header), ctypes.sizeof(C.FaultRecord)


class HostLink:
    """An op's first exchange waits for the device, to learn the sizes of them all. Later ones are only queued.

    So the host does not see a fault that comes in between, and the last exchange carries every rank's status.
    """

    def __init__(self, rank: Rank, collectives: Collectives) -> None:
        self._rank, self._collectives, domains = rank, collectives, rank.topology.domains
        self._fault: Fault | None = None
        self._in_op = False  # Peers expect this rank's next exchange.
        self._sizes: dict[int, tuple[list[int], list[int]]] = {}  # by a piece's headers: rows to send, and to come
        # It waits for an overlapped exchange, so that the GEMMs need not.
        self._beside = torch.cuda.Stream(rank.device)
        with torch.inference_mode(False):
            self._statuses = torch.zeros(domains, 1, _STATUS_BYTES, dtype=torch.uint8, device=rank.device)
        self._heed = kernel(Source.of("route.cu"), "ep_heed", rank.device.index)

    def launch(self, stream: int, context: int, params: int) -> None:
        caller, p = C.Context.from_address(context), C.ExchangeParams.from_address(params)
        if p.first_step == C.kSayReady and self._fault is None:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a CUDA graph cannot hold this op: without GIN, crossing domains syncs with the host"
                )
            try:
                self._start(caller.op, p)
            except Faulted as stop:
                self._fault = stop.fault
        if p.first_step != (C.kSaySent if p.overlapped else C.kSayReady):
            return
        if p.overlapped:
            torch.cuda.current_stream().wait_stream(self._beside)
        if p.last and self._fault is None:
            self._heed(stream, 1, 1, 0, caller, C.HeedParams(self._statuses.data_ptr(), p.domains))

    def _start(self, op: int, p: Any) -> None:
        self._in_op = True
        if op_name(op) == "rail_barrier":
            self._heed_device()
            self._collectives.barrier(p.tag)
            self._in_op = False
            return
        if not p.later:
            self._agree(op, p)
        moves = [self._move(piece, p.max_tokens) for piece in p.pieces[: p.piece_count]]
        if p.last:
            status, ones = self._rank.view("status", torch.uint8, 1, _STATUS_BYTES), [1] * p.domains
            moves.append(Move([status] * p.domains, self._statuses, ones, ones))
        if p.overlapped:
            self._beside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._beside if p.overlapped else None):
            self._collectives.trade(moves)
        self._in_op = not p.last

    def _agree(self, op: int, p: Any) -> None:
        topology = self._rank.topology
        signature = Signature.decode(p.signature.tag, p.signature.code)
        self._collectives.begin(op_name(op), False, signature._replace(dtype=op_dtype(op)))
        self._heed_device()
        headers = self._rank.view("headers", torch.int32, topology.chunks, 2, p.domains, _HEADER_BYTES // 4).cpu()
        sent = headers[:, 1, :, C.Header.tokens.offset // 4]
        came = self._collectives.peers.agree(sent.T).T
        for chunk, sizes in enumerate(zip(sent.tolist(), came.tolist(), strict=True)):
            near = topology.regions["headers"] + 2 * chunk * p.domains * _HEADER_BYTES
            self._sizes[near], self._sizes[near + p.domains * _HEADER_BYTES] = sizes[::-1], sizes

    def _move(self, piece: Any, max_tokens: int) -> Move:
        shape = self._rank.topology.domains, max_tokens, piece.token_bytes
        source, target = (self._rank.view(box, torch.uint8, *shape) for box in (piece.source, piece.target))
        return Move(source, target, *self._sizes[piece.headers])

    def _heed_device(self) -> None:
        self._rank.synchronize()
        if (fault := self.fault()) is not None:
            raise Faulted(fault)

    def abandon(self, error: BaseException) -> None:
        if self._in_op and self._fault is None:
            self._fault = self._collectives.peers.abandon(error)

    def fault(self) -> Fault | None:
        # This rank will start no further exchange, so its peers must hear why.
        if self._fault is None and (fault := self._rank.fault()) is not None:
            self._fault = self._collectives.peers.tell(fault)
        return self._fault

    def reset(self, look: Callable[[], None], first_round: int) -> None:
        self._beside.synchronize()
        self._collectives.peers.reset()
        self._fault, self._in_op = None, False

    def close(self) -> None:
        self._beside.synchronize()
        self._collectives.peers.close()
