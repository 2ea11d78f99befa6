"""`mega_moe` across domains in chunks, so that the network and the GEMMs work at the same time.

Each chunk is planned like a whole call of a smaller group. All run in one stream, since puts need no kernel once they
have been issued. Step c of a plan is:

1. issue the puts of chunk c + 1 on its way out, and of chunk c - 1 on its way home;
2. unpack chunk c - 2, compute chunk c, and pack chunk c + 2;
3. wait until those puts have landed.

So neighbours are in flight together, and odd and even chunks each have a set of boxes of rows.
"""

import copy
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_ep.backends.cuda.plans import steps
from torch_ep.backends.cuda.plans.builder import Builder, Setting
from torch_ep.backends.cuda.plans.plan import Fields, Number, Plan, Value, named, substitute
from torch_ep.backends.cuda.plans.steps import Direct, Output, Sums, Tokens
from torch_ep.backends.cuda.runtime import Source
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import CHUNK_BOXES, ceil_div
from torch_ep.backends.rails._plans import Load, Rail


def plan(planner: Callable[..., None], setting: Setting, *given: Any) -> Plan:
    """`planner` is that of one direction, and the rest are its arguments."""
    whole = _ChunkBuilder(setting)
    way = _Pipeline(whole)
    for _ in range(setting.topology.chunks):
        planner(way, *given)
    return whole.plan()


def share_out(chunks: Sequence[range], call: Mapping[str, int], rows_per_token: int) -> dict[str, int]:
    """Each chunk's arguments, from the call's. One token on every rank can bring this rank `rows_per_token` rows.

    No host knows how many rows a chunk will get, so saved rows go by this rank's own tokens. Where there is room for
    the worst case of more tokens than those, they go by that many.
    """
    tokens, saved_rows = call["tokens"], call["saved_rows"]
    span = max(1, min(max(tokens, ceil_div(saved_rows, rows_per_token)), chunks[-1].stop))
    arguments: dict[str, int] = {}
    for index, chunk in enumerate(chunks):
        first, end = (saved_rows * min(each, span) // span for each in (chunk.start, chunk.stop))
        values = (
            len(range(chunk.start, min(chunk.stop, tokens))),
            call["saved"] + first * call["saved_stride"],
            end - first,
        )
        arguments.update(zip(_names(index), values, strict=True))
    return arguments


@functools.cache
def _names(index: int) -> tuple[str, ...]:
    return tuple(f"{name}[{index}]" for name in ("tokens", "saved", "saved_rows"))


class _ChunkBuilder(Builder):
    """Its views add to its plan, each with the sizes, the boxes and the saved rows of one chunk."""

    def __init__(self, setting: Setting) -> None:
        self._offsets = setting.topology.regions
        self._meanings: Mapping[str, Value] = {}
        super().__init__(setting)

    def view(self, index: int) -> "_ChunkBuilder":
        view, whole = copy.copy(self), self.topology
        view.topology = sizes = whole.of_chunk
        view.earlier_chunks, view.later_chunks = index, whole.chunks - 1 - index
        box = sizes.places * sizes.hidden * 2
        first = self.offset("tokens") + index % 2 * CHUNK_BOXES * box
        offsets = {"tokens": first, "grads": first + box, "far": first + 2 * box, "sums": first + 4 * box}
        skipped = {
            "headers": index * 2 * sizes.domains * ctypes.sizeof(C.Header),
            **dict.fromkeys(("id_boxes", "weight_boxes"), index * 2 * sizes.places * sizes.top_k * 4),
            **dict.fromkeys(("places", "slot_places"), whole.chunk_ranges[index].start * sizes.top_k * 4),
        }
        view._offsets = {**self._offsets, **offsets, **{name: self.offset(name) + by for name, by in skipped.items()}}
        _, saved, rows = map(named, _names(index))
        view._meanings = {"saved": saved, "saved_rows": rows}
        return view

    def offset(self, region: str) -> int:
        return self._offsets[region]

    def launch(
        self, kernel: str, source: Source | None, struct: Any, params: Fields, later: int = 0, **geometry: Any
    ) -> None:
        super().launch(kernel, source, struct, substitute(params, self._meanings), later, **geometry)


class _Pipeline(Direct):
    """The way of each chunk in turn. It goes on to the next when one has come home."""

    def __init__(self, whole: _ChunkBuilder) -> None:
        self._whole, self._ranges = whole, whole.topology.chunk_ranges
        self._rails = [Rail(whole.view(index), "far", "sums") for index in range(len(self._ranges))]
        super().__init__(self._rails[0].builder)
        self._step = 0
        self._outward: dict[int, tuple[Tokens, Load]] = {}
        self._sums: dict[int, Sums] = {}
        self._own: Tokens
        self._fp8: bool

    def go_out(self, tokens: Tokens, fp8: bool = False, handle: Number = 0) -> Tokens:
        if self._step == 0:
            self._own, self._fp8 = tokens, fp8
            self._rails[0].route(tokens, [each.stop for each in self._ranges])
            self._pack(0)
            self._begin(-1)
            self._end(-1)
        self._begin(self._step)
        return self._outward[self._step][0]

    def come_home(self, tokens: Tokens, sums: Sums | None, outputs: Sequence[Output]) -> None:
        assert sums is not None
        step, rail = self._step, self._rails[self._step]
        # Only the places in use go home, and each of those has a row.
        rail.sum_up(tokens, sums._replace(source=sums.source | {"skips_empty": True}), range(tokens.most))
        self._sums[step] = _from_token(sums, self._ranges[step].start, tokens.top_k)
        self._end(step)
        self._step += 1
        if self._step < len(self._rails):
            self.builder = self._rails[self._step].builder
            return
        self._begin(step + 1)
        self._end(step + 1)
        rail.unpack(self._sums[step])
        steps.finish(self._whole, self._own, None, outputs)

    def _begin(self, step: int) -> None:
        self._exchange(step, later=step >= 0, last_step=C.kPut)
        if step >= 2:
            self._rails[step - 2].unpack(self._sums[step - 2])

    def _end(self, step: int) -> None:
        if step + 2 < len(self._rails):
            self._pack(step + 2)
        self._exchange(step, later=True, first_step=C.kSaySent)

    def _exchange(self, step: int, **fields: int) -> None:
        load = self._outward[step + 1][1] if step + 1 in self._outward else Load()
        if step >= 1:
            load = load._replace(pieces=load.pieces + self._rails[step - 1].homeward(self._sums[step - 1]).pieces)
        self._rails[0].exchange(load, overlapped=True, last=step == len(self._rails), **fields)

    def _pack(self, index: int) -> None:
        own, chunk = self._own, self._ranges[index]
        rows = tuple(each._replace(address=each.address + each.stride * chunk.start) for each in own.rows)
        part = own._replace(actual=named(_names(index)[0]), most=len(chunk), rows=rows)
        self._outward[index] = self._rails[index].pack(part, self._fp8)


def _from_token(sums: Sums, first: int, top_k: int) -> Sums:
    """The same, with outputs that begin at token `first`."""
    gathered = sums.gathered
    if gathered.get("data"):
        gathered = gathered | {"data": gathered["data"] + first * top_k * (4 if gathered["wide"] else 2)}
    return sums._replace(target=sums.target and sums.target + first * sums.row_bytes, gathered=gathered)
