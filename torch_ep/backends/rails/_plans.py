"""The stages that a rail adds to a plan: tokens go out along it before the domain's op, and sums come home after.

T tokens on this rank, H hidden, K top-k, D domains, M max_tokens. `csrc/rails/params.cuh` explains boxes and places.
A handle's `slots` are the expert ids, so every op that takes a handle routes again.

Boxes of rows are large, so they borrow the domain's regions while its own op has no use for them:

| exchange | near box                    | far box                                                 |
|----------|-----------------------------|---------------------------------------------------------|
| outward  | `tokens`, and then `grads`  | `results`; or `grads`, if `results` holds only a chunk  |
| homeward | `tokens`, holding the sums  | right after it, in `grads`                              |
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_ep.backends.cuda.plans import steps
from torch_ep.backends.cuda.plans.builder import OPS_TAG, SIGNATURE, WORKSPACE, Builder
from torch_ep.backends.cuda.plans.plan import Fields, Number, named
from torch_ep.backends.cuda.plans.steps import Direct, Output, Rows, Sums, Tokens, scalars
from torch_ep.backends.cuda.runtime.structs import C

LOOK = -1  # the step that only notes the signal


class Load(NamedTuple):
    """What an exchange carries."""

    pieces: tuple[Fields, ...] = ()
    headers: int = 0  # the region of those that go out, if tokens do


class Rail(Direct):
    def __init__(self, builder: Builder, far: str = "", sums: str = "tokens") -> None:
        """`far` is the region where the far boxes begin on the way out, and `sums` that of the near box of sums."""
        super().__init__(builder)
        self._places, self._slot_bytes = builder.topology.places, builder.topology.top_k * 4
        self._far, self._sums = far or ("results" if builder.topology.chunks == 1 else "grads"), sums
        self._own: Tokens

    def go_out(self, tokens: Tokens, fp8: bool = False, handle: Number = 0) -> Tokens:
        """Judges the ids, and sends each token once to every domain where it has an expert."""
        self.route(tokens, [self.builder.topology.max_tokens], handle)
        came, load = self.pack(tokens, fp8)
        self.exchange(load)
        return came

    def come_home(self, tokens: Tokens, sums: Sums | None, outputs: Sequence[Output]) -> None:
        if sums is None:
            self.exchange(Load(), later=True, last=True)  # Nothing comes home, but a fault in another domain must.
            steps.finish(self.builder, self._own, None, outputs)
        else:
            self.sum_up(tokens, sums, range(self._places))
            self._return(sums, outputs)

    def push_and_come_home(
        self, tokens: Tokens, push: Callable[[range], None], sums: Sums, outputs: Sequence[Output]
    ) -> None:
        topology = self.builder.topology
        room = topology.of_chunk.places if topology.has_peers else self._places
        for first in range(0, self._places, room):
            if first:
                self.builder.barrier(C.kHomeward)  # Every rank has summed the batch before.
            batch = range(self._places)[first : first + room]
            push(batch)
            self.sum_up(tokens, sums, batch)
        self._return(sums, outputs)

    def _return(self, sums: Sums, outputs: Sequence[Output]) -> None:
        self.exchange(self.homeward(sums), later=True, last=True)
        self.unpack(sums, outputs)

    def meet(self) -> None:
        self.exchange(Load())
        self.builder.barrier()
        self.exchange(Load(), later=True, last=True)

    def route(self, tokens: Tokens, chunk_ends: list[int], handle: Number = 0) -> None:
        """Fills the boxes of ids and weights, of all chunks."""
        builder, topology = self.builder, self.builder.topology
        tables = {
            name: builder.region(name) for name in ("places", "slot_places", "id_boxes", "weight_boxes", "headers")
        }
        params = {
            "ids": steps.ids_of(tokens, topology.local_experts * topology.ranks * topology.domains),
            "weights": tokens.weights,
            **tables,
            "handle": handle,
            "chunk_ends": chunk_ends,
            "chunks": len(chunk_ends),
            "tokens": tokens.actual,
            "top_k": tokens.top_k,
            "max_tokens": topology.max_tokens,
            "domain": named("domain"),
            "domains": topology.domains,
        }
        builder.spread("route", C.RouteParams, params, len(chunk_ends) * topology.domains)

    def pack(self, tokens: Tokens, fp8: bool) -> tuple[Tokens, Load]:
        """Fills the boxes of rows. Returns what this rank will bring to its domain, once the load has crossed."""
        builder, self._own = self.builder, tokens
        pieces = [self._table_piece("id_boxes", homeward=False)]
        if tokens.weights:
            pieces.append(self._table_piece("weight_boxes", homeward=False))
        # A forward has no other use for `grads`.
        outgoing = (steps.quantize(builder, tokens, "grads"),) if fp8 else tokens.rows
        came, far = [], builder.offset(self._far)
        for rows, near in zip(outgoing, ("tokens", "grads"), strict=False):
            self._pack(tokens, rows, builder.offset(near), far)
            pieces.append(self._piece(builder.offset(near), far, rows.row_bytes, homeward=False))
            came.append(Rows(builder.region(near), rows.row_bytes, rows.row_bytes, near))
            far += self._places * rows.row_bytes
        visitors = Tokens(
            actual=self._places,
            most=self._places,
            top_k=tokens.top_k,
            ids=builder.region("id_boxes"),
            weights=scalars(builder.region("weight_boxes"), True) if tokens.weights else {},
            rows=tuple(came),
        )
        return visitors, Load(tuple(pieces), builder.offset("headers"))

    def sum_up(self, tokens: Tokens, sums: Sums, places: range) -> None:
        """The domain's sums for these places. They follow a barrier, after which no peer reads tokens any more."""
        builder, slots = self.builder, places.start * self._slot_bytes
        sums = sums._replace(
            source=sums.source | {"slots": sums.source["slots"] + slots},
            target=builder.region(self._sums) + places.start * sums.row_bytes,
            gathered=sums.gathered and scalars(builder.region("weight_boxes") + slots, True),
        )
        steps.finish(builder, tokens._replace(actual=len(places), most=len(places)), sums)

    def homeward(self, sums: Sums) -> Load:
        near = self.builder.offset(self._sums)
        rows = self._piece(near, near + self._places * sums.row_bytes, sums.row_bytes, homeward=True)
        return Load((rows, self._table_piece("weight_boxes", homeward=True)) if sums.gathered else (rows,))

    def unpack(self, sums: Sums, outputs: Sequence[Output] = ()) -> None:
        """Adds up each token's sums, once they have come home."""
        builder = self.builder
        if sums.gathered.get("data"):
            weights = {
                "slots": builder.region("slot_places"),
                "weights": scalars(builder.region("weight_boxes"), True),
                "row_count": 2 * self._places * self._own.top_k,
            }
            steps.finish(builder, self._own, Sums(weights, 0, 0, sums.gathered))
        rows = {
            "slots": builder.region("places"),
            "rows": builder.region(self._sums),
            "stride": sums.row_bytes,
            "row_count": 2 * self._places,
        }
        steps.finish(builder, self._own, Sums(rows, sums.row_bytes, sums.target), outputs)

    def exchange(self, load: Load, **fields: int) -> None:
        """Sends the tokens in use of each block. With no pieces it is a barrier. `fields` are more of its params."""
        builder = self.builder
        params = {
            "workspace": WORKSPACE,
            "peers": builder.region("rail_peers"),
            "state": builder.offset("rail_state"),
            "flags": builder.offset("rail_flags"),
            "alarms": builder.offset("rail_alarms"),
            "headers": load.headers,
            "domain_flags": builder.offset("flags"),
            "signature": SIGNATURE if load.headers else {},
            "timeout_ns": named("timeout_ns"),
            "pieces": list(load.pieces),
            "piece_count": len(load.pieces),
            "max_tokens": builder.topology.max_tokens,
            "domain": named("domain"),
            "domains": builder.topology.domains,
            "tag": OPS_TAG,
            "last_step": C.kAwaitDone if load.pieces else C.kPut,
        }
        geometry = {"blocks": 1, "threads": C.kBarrierThreads, "shared": 0}
        waits = fields.get("first_step") != LOOK
        builder.launch("exchange", None, C.ExchangeParams, params | fields, **geometry, waits=waits)

    def _table_piece(self, region: str, homeward: bool) -> Fields:
        near = self.builder.offset(region)
        return self._piece(near, near + self._places * self._slot_bytes, self._slot_bytes, homeward)

    def _piece(self, near: int, far: int, token_bytes: int, homeward: bool) -> Fields:
        headers = self.builder.offset("headers")
        if homeward:
            return {"source": near, "target": far, "headers": headers, "token_bytes": token_bytes}
        headers += self.builder.topology.domains * ctypes.sizeof(C.Header)
        return {"source": far, "target": near, "headers": headers, "token_bytes": token_bytes}

    def _pack(self, tokens: Tokens, rows: Rows, near: int, far: int) -> None:
        params = {
            "places": self.builder.region("places"),
            "rows": rows.address,
            "stride": rows.stride,
            "near": WORKSPACE + near,
            "far": WORKSPACE + far,
            "near_places": self._places,
            "tokens": tokens.actual,
            "top_k": tokens.top_k,
            "row_bytes": rows.row_bytes,
        }
        self.builder.copy("pack", C.PackParams, params, tokens.most)


def barrier(rail: Rail, tag: int) -> None:
    rail.exchange(Load(), tag=tag)


def look(rail: Rail) -> None:
    """Notes the network's signal in the rail's state, where the host can read it."""
    rail.exchange(Load(), first_step=LOOK)
