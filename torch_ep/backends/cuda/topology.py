"""Who a rank works with (nobody, one domain, or several), and the regions of its workspace, which they can reach.

M max_tokens, H hidden, K top-k, R ranks in a domain, D domains. A rank brings D * M *places* to its domain: its own
tokens, and those of its rail.
"""

import ctypes
import functools
import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch_ep.backends._contract import Config
from torch_ep.backends.cuda.runtime.structs import C

ALIGNMENT = 256  # bytes, of every region and buffer
_MOST_BALANCED_RANKS = 128  # in a domain: the planner keeps their state in shared memory
# Per expert. Each chunk reads all matrices, and reads and writes their gradients' float32 sums. Chunks of fewer rows
# pay for that only where the alternative is no overlap at all.
_CHUNK_ROWS, _LEAST_CHUNK_ROWS = 1024, 512
_CHUNK_BYTES = 2**23  # that cross the network: 170 us at 50 GB/s, against some tens to launch a chunk's kernels
_LEAST_CHUNKS = 3  # Two would take more workspace than one.
CHUNK_BOXES = 6  # of rows, near and far for each of tokens, gradients and sums. Odd and even chunks have a set each


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


class Topology(NamedTuple):
    """The same on all ranks of a group. The default is a call with no group, which has no workspace."""

    ranks: int = 1  # in one domain
    domains: int = 1
    local_experts: int = 0
    top_k: int = 0
    hidden: int = 0
    max_tokens: int = 0
    intermediate: int = 0  # the largest I of an expert that can be lent
    spare_experts: int = 0  # 0 if ranks do not balance
    chunks: int = 1  # of consecutive tokens, in which `mega_moe` crosses domains

    @classmethod
    def of(cls, config: Config) -> "Topology":
        balances = config.intermediate > 0 and 1 < config.ranks_per_domain <= _MOST_BALANCED_RANKS
        return cls(
            ranks=config.ranks_per_domain,
            domains=config.world_size // config.ranks_per_domain,
            local_experts=config.local_experts,
            top_k=config.top_k,
            hidden=config.hidden,
            max_tokens=config.max_tokens,
            intermediate=config.intermediate,
            spare_experts=config.spare_experts if balances else 0,
            chunks=count_chunks(config),
        )

    @property
    def has_group(self) -> bool:
        return self.max_tokens > 0

    @property
    def has_peers(self) -> bool:
        """In its domain. A rank without any reads its inputs in place, and keeps its results in scratch."""
        return self.ranks > 1

    @property
    def has_rail(self) -> bool:
        return self.domains > 1

    @property
    def places(self) -> int:
        return self.domains * self.max_tokens

    @property
    def chunk_ranges(self) -> list[range]:
        """Each chunk's tokens. The first goes out and the last comes home with nothing to hide behind, so are small.

        They grow more slowly than they shrink, since a backward sends two rows out for each that comes home.
        """
        shares = [3 + 2 * min(index, 2 * (self.chunks - 1 - index), 3) for index in range(self.chunks)]
        ends = [self.max_tokens * share // sum(shares) for share in itertools.accumulate(shares)]
        return list(map(range, [0, *ends], ends))

    @property
    def of_chunk(self) -> "Topology":
        """The sizes that any one chunk is planned for."""
        return self._replace(max_tokens=max(map(len, self.chunk_ranges)), chunks=1)

    @property
    def most_loans(self) -> int:
        """That a rank can make in a call."""
        return self.spare_experts and self.spare_experts + 1

    @property
    def loan_bytes(self) -> int:
        """Room for one loan. It fits a shelf for any 16-bit expert with biases, and an inbox for all its gradients."""
        shelf = aligned(2 * (3 * self.hidden * self.intermediate + 2 * self.intermediate + self.hidden)) + 8 * ALIGNMENT
        hidden, intermediate = (aligned(size, C.kPatchFeatures) for size in (self.hidden, self.intermediate))
        return shelf + 4 * (3 * hidden * intermediate + C.kPatchLines * (2 * intermediate + hidden))

    @property
    def regions(self) -> Mapping[str, int]:
        """The offset of each region of the workspace, and of its "end"."""
        return _regions(self)


def count_chunks(config: Config) -> int:
    """From the group's sizes alone, since ranks must agree on it and no rank knows another's tokens."""
    visits = min(config.world_size // config.ranks_per_domain - 1, config.top_k)  # of a token, to other domains
    rows = config.max_tokens * config.top_k // config.local_experts
    count = min(
        max(rows // _CHUNK_ROWS, min(rows // _LEAST_CHUNK_ROWS, _LEAST_CHUNKS)),
        config.max_tokens * visits * config.hidden * 2 // _CHUNK_BYTES,
        C.kMostChunks,
    )
    return int(count) if count >= _LEAST_CHUNKS else 1


def owed_floats(lines: int, features: int) -> int:
    """What one gradient takes in an inbox."""
    return aligned(lines, C.kPatchLines) * aligned(features, C.kPatchFeatures)


def starts_bytes(keys: int) -> int:
    return (keys + 2) * 4


@functools.lru_cache(maxsize=64)
def _regions(topology: Topology) -> Mapping[str, int]:
    """What a rank publishes and what peers push never overlap, which makes reuse safe between any two ops."""
    ranks, domains, peers, rail = topology.ranks, topology.domains, topology.has_peers, topology.has_rail
    rows, slots = topology.places * topology.hidden * 2, topology.places * topology.top_k
    chunks, chunk_places = topology.chunks, topology.of_chunk.places
    chunk_rows, boxed_slots = chunk_places * topology.hidden * 2, 2 * chunks * chunk_places * topology.top_k
    own_slots = topology.max_tokens * topology.top_k
    sizes = {
        # Live between ops, and cleared by `reset()`
        "status": ctypes.sizeof(C.FaultRecord) + 4,  # then the pulse, which changes while the rank waits for its rail
        "rounds": C.kTags * 2 * 4,
        "flags": (1 + C.kTags * 2 * ranks) * 4,
        "signatures": 2 * ranks * ctypes.sizeof(C.Signature),
        # Written once: every workspace's address in the domain
        "peers": ranks * 8,
        # Written by this rank before an op's first barrier, and read by peers until its last. Chunks have their boxes
        # of rows in `tokens` and `grads`.
        "starts": starts_bytes(topology.local_experts * ranks * domains) * peers,
        "sorted": slots * ctypes.sizeof(C.Sorted) * peers,
        "tokens": rows * (peers or rail),
        "grads": max(rows, 2 * CHUNK_BOXES * chunk_rows - rows) if chunks > 1 else rows * (peers or rail),
        # Shelves, then inboxes, as each call divides it. This rank writes the shelves after the first barrier, and
        # peers read them until the last. Peers write the inboxes in between, and this rank reads them after the last.
        "loans": topology.most_loans * topology.loan_bytes,
        # Written by peers between the barriers, and read by this rank after the last. Before the first, a rail with
        # one chunk borrows `results` for the tokens and gradients that it is about to send.
        "results": chunk_rows * max(topology.top_k * peers, 2 * (rail and chunks == 1)),
        "scalars": slots * 4 * peers,
        # The rail's. Live between ops, and cleared by `reset()`
        "rail_state": ctypes.sizeof(C.RailState) * rail,
        "rail_flags": (1 + C.kTags * 2 * domains) * 4 * rail,
        "rail_alarms": domains * C.kAlarmWords * 4 * rail,
        # Written once, by ranks that can map their rail
        "rail_peers": domains * 8 * rail,
        # Live from an op's first exchange to its last: a near box and a far one for each chunk, and two tables [M, K]
        "headers": 2 * chunks * domains * ctypes.sizeof(C.Header) * rail,
        "id_boxes": boxed_slots * 4 * rail,
        "weight_boxes": boxed_slots * 4 * rail,
        "places": own_slots * 4 * rail,
        "slot_places": own_slots * 4 * rail,
        "end": 0,
    }
    offsets, offset = {}, 0
    for name, size in sizes.items():
        offsets[name] = offset
        offset += aligned(size)
    return MappingProxyType(offsets)
