"""A small model of how pull warps fetch borrowed experts (`fetch_spares` in csrc/scheduler/roles.cuh).

Each window has one pull ticket and one GEMM task. A rank's own windows come first, and those of borrowed experts last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.protocols.search import Violation, search


class Warp(NamedTuple):
    next: str = "take"
    window: int = -1
    piece: int = -1
    fetching: bool = True  # It has not yet seen the pieces' tickets run out.


class State(NamedTuple):
    warps: tuple  # sorted, since they are all alike
    pull_tickets: int
    pulled: frozenset
    piece_tickets: int = 0
    written: frozenset = frozenset()  # pieces
    fetched: int = 0  # the counter
    multiplied: int = 0  # windows


@dataclass(frozen=True)
class Borrower:
    warps: int
    own: int = 3
    borrowed: int = 3
    ring: int = 2
    pieces: int = 3
    fault: str = ""

    @property
    def windows(self):
        return self.own + self.borrowed

    def start(self):
        opening = min(self.ring, self.windows if self.fault == "the opening pulls borrowed rows" else self.own)
        return State((Warp(),) * self.warps, opening, frozenset(range(opening)))

    def finished(self, state):
        return state.multiplied == self.windows and not state.warps

    def steps(self, state):
        if state.multiplied in state.pulled:
            if state.multiplied >= self.own and len(state.written) < self.pieces:
                raise Violation(
                    f"wrong data: window {state.multiplied} read a spare that has only {set(state.written)}"
                )
            yield state._replace(multiplied=state.multiplied + 1)
        for index, warp in enumerate(state.warps):
            if step := self.run(state, warp):
                after, changes = step
                others = state.warps[:index] + state.warps[index + 1 :]
                yield state._replace(warps=tuple(sorted(others + (after,) * bool(after))), **changes)

    def run(self, state, warp):
        """The warp after its next step (None once it has left) and what that changes, or None if it must wait."""
        needed, slot_is_free = warp.window >= self.own, warp.window - self.ring < state.multiplied
        copy, count = ("count", "copy") if self.fault == "a piece is counted too soon" else ("copy", "count")
        if warp.next == "take":
            if state.pull_tickets == self.windows:
                return None, {}
            after = warp._replace(next="look" if warp.fetching else "await", window=state.pull_tickets)
            return after, {"pull_tickets": state.pull_tickets + 1}
        if warp.next == "look":
            fetches = not slot_is_free or (needed and self.fault != "pieces are fetched only in idle time")
            return warp._replace(next="take a piece" if fetches else "await"), {}
        if warp.next == "take a piece":
            if state.piece_tickets == self.pieces:
                return warp._replace(next="await", fetching=False), {}
            return warp._replace(next=copy, piece=state.piece_tickets), {"piece_tickets": state.piece_tickets + 1}
        if warp.next in (copy, count):
            if self.fault == "a warp waits for the ring while it holds a piece" and not slot_is_free:
                return None
            after = warp._replace(next=count) if warp.next == copy else warp._replace(next="look", piece=-1)
            copies = warp.next == "copy"
            return after, {"written": state.written | {warp.piece}} if copies else {"fetched": state.fetched + 1}
        all_fetched = state.fetched == self.pieces or self.fault == "the last ticket is taken for the last piece"
        if slot_is_free and (all_fetched or not needed):
            return Warp(fetching=warp.fetching), {"pulled": state.pulled | {warp.window}}
        return None


@pytest.mark.parametrize(("own", "ring"), [(0, 2), (1, 2), (3, 2), (2, 1)])
@pytest.mark.parametrize("warps", [1, 2, 3])
def test_any_number_of_warps_fetches_every_piece_before_it_is_read(warps, own, ring):
    assert search(Borrower(warps, own, ring=ring)) > 20


@pytest.mark.parametrize(
    ("fault", "warps", "symptom"),
    [
        ("the opening pulls borrowed rows", 1, "wrong data"),
        ("a piece is counted too soon", 2, "wrong data"),
        ("the last ticket is taken for the last piece", 2, "wrong data"),
        ("pieces are fetched only in idle time", 1, "deadlock"),
        ("a warp waits for the ring while it holds a piece", 3, "deadlock"),
    ],
)
def test_a_planted_fault_is_found(fault, warps, symptom):
    with pytest.raises(Violation, match=symptom):
        search(Borrower(warps, own=1, fault=fault))
