"""A small model of csrc/scheduler/repeats.cuh: a token's first row leaves a copy, which rows of later windows read.

A pull ticket is one row, and a window has one GEMM task.
"""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.protocols.search import Violation, search

WINDOWS = ("aab", "bc", "ac", "cb")  # each row's token


class State(NamedTuple):
    announced: frozenset  # tokens whose `copy_of` is set
    tickets: int = 0
    held: frozenset = frozenset()  # (ticket, steps that its warp has made)
    copies: frozenset = frozenset()
    pulled: frozenset = frozenset()  # tickets
    multiplied: int = 0  # windows


@dataclass
class Pulls:
    warps: int
    turn: int = 0  # the row of each window with which this rank begins
    ring: int = 2
    fault: str = ""

    def __post_init__(self):
        self.rows = [(w, (i + self.turn) % len(tokens)) for w, tokens in enumerate(WINDOWS) for i in range(len(tokens))]

    def start(self):
        return State(frozenset("abc" if self.fault == "the last call's copies are still announced" else ""))

    def finished(self, state):
        return state.multiplied == len(WINDOWS)

    def program(self, row):
        token = WINDOWS[row[0]][row[1]]
        rows = [other for other in self.rows if WINDOWS[other[0]][other[1]] == token]
        if min(rows)[0] < row[0] or (min(rows) < row and self.fault == "a row repeats one of its own window"):
            return token, ("read",) if self.fault == "a repeat does not wait" else ("await", "read")
        if row == min(rows) and max(rows)[0] > row[0]:
            return token, ("announce", "copy") if self.fault == "a copy is announced too soon" else ("copy", "announce")
        return token, ()

    def steps(self, state):
        if len(state.held) < self.warps and state.tickets < len(self.rows):
            yield state._replace(tickets=state.tickets + 1, held=state.held | {(state.tickets, 0)})
        wanted = {ticket for ticket, (w, _) in enumerate(self.rows) if w == state.multiplied}
        if wanted and wanted <= state.pulled:
            yield state._replace(multiplied=state.multiplied + 1)
        for ticket, made in state.held:
            if self.rows[ticket][0] - self.ring >= state.multiplied:
                continue
            token, program = self.program(self.rows[ticket])
            others = state.held - {(ticket, made)}
            if made == len(program):
                yield state._replace(held=others, pulled=state.pulled | {ticket})
                continue
            verb, after = program[made], state._replace(held=others | {(ticket, made + 1)})
            if verb == "copy":
                yield after._replace(copies=state.copies | {token})
            elif verb == "announce":
                yield after._replace(announced=state.announced | {token})
            elif verb == "read" and token not in state.copies:
                raise Violation(f"wrong data: row {self.rows[ticket]} read a copy that is not there")
            elif verb == "read" or token in state.announced:
                yield after


@pytest.mark.parametrize("turn", [0, 1, 2])
@pytest.mark.parametrize(("warps", "ring"), [(1, 1), (1, 2), (2, 2), (4, 1), (4, 3)])
def test_any_number_of_warps_finishes_and_reads_only_whole_copies(warps, ring, turn):
    assert search(Pulls(warps, turn, ring)) > 20


@pytest.mark.parametrize(
    ("fault", "warps", "symptom"),
    [
        ("a repeat does not wait", 2, "wrong data"),
        ("a copy is announced too soon", 2, "wrong data"),
        ("the last call's copies are still announced", 2, "wrong data"),
        ("a row repeats one of its own window", 1, "deadlock"),
    ],
)
def test_a_planted_fault_is_found(fault, warps, symptom):
    with pytest.raises(Violation, match=symptom):
        search(Pulls(warps, turn=1, fault=fault))
