"""A small model of the barrier and of buffer reuse, in every interleaving and every order of delivery."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.protocols.search import Violation, search


def changed(values, index, value):
    return (*values[:index], value, *values[index + 1 :])


def stored(memory, address, value):
    return frozenset((dict(memory) | {address: value}).items())


BARRIER = ("arrive", "wait")
DATA_OP = ("publish", *BARRIER, "pull", "push", *BARRIER, "reduce")


class Machines(NamedTuple):
    positions: tuple  # each rank's place in its program
    memory: frozenset  # (address, value); zero if absent
    in_flight: frozenset  # (address, value) of flags, which land in any order


@dataclass(frozen=True)
class Ranks:
    """Ranks that repeat one op. Each step touches one peer, and data carries the number of the op that wrote it."""

    ranks: int
    op: tuple
    repeats: int
    phases: int = 2
    wrap: int = 4  # rounds are counted modulo this
    results_overlap_published: bool = False
    skipped: int | None = None  # the repeat that rank 0 leaves out

    def __post_init__(self):
        object.__setattr__(self, "programs", [list(self.program(rank)) for rank in range(self.ranks)])

    def program(self, rank):
        peers = [peer for peer in range(self.ranks) if peer != rank]
        round = 0
        for repeat in range(1, self.repeats + 1):
            if rank == 0 and repeat == self.skipped:
                continue
            for verb in self.op:
                round += verb == "arrive"
                for peer in [rank] if verb in ("publish", "arrive") else peers:
                    yield verb, peer, repeat, round % self.wrap

    def start(self):
        return Machines((0,) * self.ranks, frozenset(), frozenset())

    def finished(self, state):
        return state.positions == tuple(map(len, self.programs))

    def steps(self, state):
        for write in state.in_flight:
            yield state._replace(memory=stored(state.memory, *write), in_flight=state.in_flight - {write})
        for rank, position in enumerate(state.positions):
            if position < len(self.programs[rank]) and (after := self.run(state, rank, *self.programs[rank][position])):
                yield after._replace(positions=changed(state.positions, rank, position + 1))

    def run(self, state, rank, verb, peer, repeat, round):
        memory, phase = dict(state.memory), round % self.phases
        if verb == "arrive":
            flags = {(("flag", to, phase, rank), round) for to in range(self.ranks) if to != rank}
            return state._replace(in_flight=state.in_flight | flags)
        if verb == "wait":
            if memory.get(("flag", rank, phase, peer), 0) != round:
                return None
            if ("arrive", peer, repeat, round) not in self.programs[peer][: state.positions[peer]]:
                raise Violation(f"early: rank {rank} passed rank {peer}, which has not arrived in op {repeat}")
            return state
        owner, sender = {"publish": (rank, rank), "pull": (peer, peer), "push": (peer, rank), "reduce": (rank, peer)}[
            verb
        ]
        address = ("data", owner) if self.results_overlap_published else ("data", owner, sender)
        if verb in ("publish", "push"):
            return state._replace(memory=stored(state.memory, address, (sender, repeat)))
        if memory.get(address) != (sender, repeat):
            raise Violation(f"wrong data: rank {rank}'s {verb} in op {repeat} read {memory.get(address)}")
        return state


@pytest.mark.parametrize(("ranks", "repeats"), [(2, 10), (3, 6)])
def test_the_barrier_holds_through_wrap_around(ranks, repeats):
    assert search(Ranks(ranks, BARRIER, repeats)) > 10 * repeats


@pytest.mark.parametrize("ranks", [2, 3])
def test_two_barriers_make_reuse_safe(ranks):
    assert search(Ranks(ranks, DATA_OP, repeats=3)) > 100


@pytest.mark.parametrize(
    ("model", "symptom"),
    [
        pytest.param(Ranks(2, BARRIER, 3, phases=1), "deadlock", id="one phase"),
        pytest.param(Ranks(2, BARRIER, 3, skipped=2), "early", id="a rank skips a round"),
        pytest.param(Ranks(2, BARRIER, 6, wrap=2), "early", id="rounds wrap as fast as phases"),
        pytest.param(Ranks(2, ("publish", *BARRIER, "pull"), 2), "wrong data", id="no barrier after reading"),
        pytest.param(Ranks(2, ("push", *BARRIER, "reduce"), 2), "wrong data", id="no barrier before writing"),
        pytest.param(Ranks(3, DATA_OP, 1, results_overlap_published=True), "wrong data", id="overlapping areas"),
    ],
)
def test_a_planted_fault_between_ranks_is_found(model, symptom):
    with pytest.raises(Violation, match=symptom):
        search(model)
