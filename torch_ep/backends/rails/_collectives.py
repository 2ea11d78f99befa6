"""A rail's exchanges on collectives. All ranks swap sizes on the host, and then rows travel along the rails alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ep.backends._contract import Config
from torch_ep.backends._signature import Signature
from torch_ep.backends.collective import Peers, Problem

Blocks = Tensor | Sequence[Tensor]  # one per domain
Pieces = Sequence[tuple[Blocks, Blocks]]  # sources, each with a target


class Move(NamedTuple):
    source: Blocks
    target: Blocks
    sent: Sequence[int]  # rows, to each domain
    came: Sequence[int]

    def with_domain(self, domain: int) -> tuple[Tensor, Tensor]:
        return self.source[domain][: self.sent[domain]], self.target[domain][: self.came[domain]]


class Collectives:
    """Its methods raise `Faulted`."""

    def __init__(self, config: Config, rank: int, peers: Peers) -> None:
        self.peers = peers
        self._domain = rank // config.ranks_per_domain

    def begin(self, op: str, homeward: bool, signature: Signature) -> None:
        # The stages tell an op's two exchanges from each other, and from the domain's own steps.
        self.peers.begin("dispatch" if op == "count" else op, op, signature, stage=1 + homeward, along_rail=True)

    def exchange(self, counts: list[int], pieces: Pieces, problem: Problem | None = None) -> list[int]:
        """Of each source, the first `counts[d]` rows of block d go to domain d's target. Returns how many came."""
        came: list[int] = self.peers.agree(torch.tensor(counts, device="cpu")[:, None], problem).flatten().tolist()
        self.trade([Move(source, target, counts, came) for source, target in pieces])
        return came

    def trade(self, moves: Sequence[Move]) -> None:
        """This rank's own block stays where it is."""
        if moves:
            others = (domain for domain in range(len(moves[0].sent)) if domain != self._domain)
            self.peers.trade({domain: [move.with_domain(domain) for move in moves] for domain in others})

    def barrier(self, tag: int) -> None:
        self.peers.begin("rail_barrier", "rail_barrier", Signature(), stage=tag)
        self.peers.agree()
