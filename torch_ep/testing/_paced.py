"""A model of the network between domains, for ranks that take turns on one GPU: `csrc/paced.cu`."""

import ctypes
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_ep
from torch_ep.backends.cuda import topology
from torch_ep.backends.cuda.run import Stage
from torch_ep.backends.cuda.runtime import Source, kernel
from torch_ep.backends.cuda.runtime.structs import declarations
from torch_ep.testing._stages import Phases

P = declarations("rails/paced.cuh")
_DELIVERY_BLOCKS = 4  # for each SM


def in_chunks(count: int) -> AbstractContextManager[object]:
    """Groups that any thread makes in the block cross domains in so many chunks, whatever their sizes."""
    return mock.patch.object(topology, "count_chunks", lambda config: count)


class _Abreast(Phases):
    """No rank goes on to its GEMMs before all have issued their puts, as on GPUs of their own."""

    def wait(self, stage: Stage) -> None:
        super().wait(stage)
        self.meet()


class PacedRail:
    """Every rank's puts leave at one rate, which is unlimited at first. A CUDA graph follows changes to it."""

    def __init__(self, world_size: int, sms: int, device: torch.device) -> None:
        self._ports = torch.zeros(world_size, ctypes.sizeof(P.Port), dtype=torch.uint8, device=device)
        self._blocks, self._params = _DELIVERY_BLOCKS * sms, P.Ports(self._ports.data_ptr())
        self._exchange, self._deliver = (
            kernel(Source.of("paced.cu"), name, device.index) for name in ("ep_paced_exchange", "ep_deliver")
        )

    def serve(self, group: torch_ep.ExpertGroup) -> None:
        """Becomes the network of this rank's group, whose ranks run phase by phase."""
        backend: Any = group._backend
        most_domains = P.kMostParcels // (len(P.ExchangeParams().pieces) + 1) + 1
        if (domains := backend.rank.topology.domains) > most_domains:
            raise ValueError(f"the paced rail serves at most {most_domains} domains, got {domains}")
        backend.link.network = self
        backend.rank.members.runner = _Abreast(backend.rank.members.runner.meet)

    def set_rate(self, bytes_per_second: float) -> None:
        self._field("ns_per_byte", torch.float32).fill_(1e9 / bytes_per_second)

    def take_sent_bytes(self) -> list[int]:
        """By each rank, since this was last asked."""
        sent = self._field("sent_bytes", torch.int64)
        counts: list[int] = sent.tolist()
        sent.zero_()
        return counts

    def _field(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._ports.view(dtype)[:, getattr(P.Port, name).offset // dtype.itemsize]

    def launch(self, stream: int, context: int, params: int) -> None:
        caller, p = P.Context.from_address(context), P.ExchangeParams.from_address(params)
        if p.first_step == P.kSaySent:
            self._deliver(stream, self._blocks, P.kDeliveryThreads, 0, caller, self._params)
        self._exchange(stream, 1, P.kBarrierThreads, 0, caller, p, self._params)

    def close(self) -> None:
        """There is no connection."""
