"""A small model of calls that balance, in every interleaving and every order of delivery.

It has the lending barrier, which a call with no loans skips, and the shelves, spares and inboxes. Those lie where real
plans put them, so one call's inboxes can be the bytes that the next uses for shelves.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.cuda._plans import backward_plan, forward_plan, launch_of, layer_of
from tests.protocols.search import Violation, search
from tests.protocols.test_barrier_model import Ranks
from torch_ep.backends.cuda.topology import Topology

TOPOLOGY = Topology(ranks=4, local_experts=4, top_k=4, hidden=1024, max_tokens=4096, intermediate=512, spare_experts=2)
WIDE, NARROW = layer_of(4, 1024, 512, biases=True), layer_of(4, 1024, 512, bits=4, ranks=(16, 16))


class Places(NamedTuple):
    """Where the first of each kind begins, and its bytes. The others follow it."""

    shelf: tuple
    spare: tuple  # in scratch, which may have the same address in every call
    inbox: tuple | None  # if there are gradients to repay

    @classmethod
    def of(cls, plan):
        params, repay = launch_of(plan, ("forward", "backward")).params, launch_of(plan, "repay")
        spares, lend = params["pass"]["spares"], launch_of(plan, "lend").params
        assert (lend["shelves"].constant, lend["shelf_bytes"]) == (spares["shelves"], spares["stride"])
        inbox = None
        if repay and not launch_of(plan, "balance").params["lacks_room"]:
            inbox = params["inboxes"], 4 * params["inbox_floats"]
            assert (repay.params["inboxes"].constant, 4 * repay.params["inbox_floats"]) == inbox
        return cls((spares["shelves"], spares["stride"]), (-plan.buffers["spares"], spares["stride"]), inbox)

    def bytes_of(self, kind, index):
        first, size = getattr(self, kind)
        return first + index * size, first + (index + 1) * size


class Call(NamedTuple):
    places: Places
    loans: tuple = ()  # (lender, borrower), each of another expert


def call(make_plan, layer, *loans):
    return Call(Places.of(make_plan(TOPOLOGY, layer, 4096, 4)), loans)


class Access(NamedTuple):
    writes: bool
    owner: int
    begin: int
    end: int
    value: tuple


# "first", "lending" and "last" are barriers.
STEPS = ("publish", "first", "plan", "shelve", "lending", "fetch", "compute", "last", "repay")


@dataclass(frozen=True)
class Lending(Ranks):
    """Ranks that make the calls in `op`."""

    repeats: int = 1
    steps_of_a_call: tuple = STEPS
    only_parties_meet: bool = False  # a rank that neither lends nor borrows skips the lending barrier
    one_spare: bool = False  # for all that a rank borrows
    repays_late: bool = False  # at the end of the next call

    def program(self, rank):
        round = 0
        for number, each in enumerate(self.op):
            lends = any(rank in loan or not self.only_parties_meet for loan in each.loans)
            for step in self.steps_of_a_call:
                if step in ("first", "last") or (step == "lending" and lends):
                    round += 1
                    yield "arrive", rank, (number, step), round % self.wrap
                    for peer in range(self.ranks):
                        if peer != rank:
                            yield "wait", peer, (number, step), round % self.wrap
                elif (of_call := number - (self.repays_late and step == "repay")) >= 0:
                    yield from ((access, rank, number, 0) for access in self.accesses(rank, of_call, step))

    def accesses(self, rank, number, step):
        places, loans = self.op[number]
        if step in ("publish", "plan"):  # Ranks agree on whether there are loans only if they read the same counts.
            for owner in [rank] if step == "publish" else set(range(self.ranks)) - {rank}:
                yield Access(step == "publish", owner, 0, 1, ("counts", number))
        for loan, (lender, borrower) in enumerate(loans):
            made, taken = (sum(each[side] == loans[loan][side] for each in loans[:loan]) for side in (0, 1))
            expert, gradient = ("expert", number, loan), ("gradient", number, loan)
            shelf = Access(False, lender, *places.bytes_of("shelf", made), expert)
            spare = Access(False, borrower, *places.bytes_of("spare", 0 if self.one_spare else taken), expert)
            inbox = [Access(False, lender, *places.bytes_of("inbox", made), gradient)] if places.inbox else []
            yield from {
                ("shelve", lender): [shelf._replace(writes=True)],
                ("fetch", borrower): [shelf, spare._replace(writes=True)],
                ("compute", borrower): [spare, *(each._replace(writes=True) for each in inbox)],
                ("repay", lender): inbox,
            }.get((step, rank), ())

    def run(self, state, rank, verb, *rest):
        if not isinstance(verb, Access):
            return super().run(state, rank, verb, *rest)
        address = ("data", verb.owner, verb.begin, verb.end)
        if not verb.writes:
            if (address, verb.value) not in state.memory:
                raise Violation(f"wrong data: rank {rank} did not find {verb.value} on rank {verb.owner}")
            return state
        spoilt = {
            (at, value)
            for at, value in state.memory
            if at[:2] == address[:2] and at[2] < verb.end and verb.begin < at[3]
        }
        return state._replace(memory=state.memory - spoilt | {(address, verb.value)})


# Rank 0 makes all the loans that it can, and borrows too.
THREE = (0, 1), (0, 1), (0, 2), (2, 0)
CALLS = {
    "no loans": call(backward_plan, WIDE),
    "forward": call(forward_plan, WIDE, (0, 1), (0, 1), (1, 0)),
    "backward": call(backward_plan, WIDE, (0, 1), (0, 1)),
    "narrow backward": call(backward_plan, NARROW, (0, 1), (1, 0)),
}


def test_the_calls_divide_the_region_differently():
    inbox, shelf = CALLS["narrow backward"].places.bytes_of("inbox", 0), CALLS["forward"].places.bytes_of("shelf", 0)
    assert shelf[0] < inbox[0] < shelf[1]


@pytest.mark.parametrize("first", CALLS)
def test_any_three_calls_in_a_row_between_two_ranks(first):
    for rest in itertools.product(CALLS.values(), repeat=2):
        assert search(Lending(2, (CALLS[first], *rest))) > 100


def test_three_ranks_of_which_one_may_have_no_part_in_the_loans():
    calls = call(backward_plan, NARROW, *THREE), CALLS["no loans"], CALLS["forward"], call(backward_plan, WIDE, *THREE)
    assert search(Lending(3, calls)) > 1000


def _moved(step, before):
    steps = [each for each in STEPS if each != step]
    steps.insert(steps.index(before), step)
    return {"steps_of_a_call": tuple(steps)}


def _without(step):
    return {"steps_of_a_call": tuple(each for each in STEPS if each != step)}


def _with_inboxes_on_the_last_shelf():
    places, loans = call(backward_plan, WIDE, *THREE)
    return (Call(places._replace(inbox=(places.inbox[0] - places.shelf[1], places.inbox[1])), loans),)


NARROW_THEN_WIDE = CALLS["narrow backward"], CALLS["forward"]
FAULTS = {
    "no lending barrier": (Lending(2, NARROW_THEN_WIDE, **_without("lending")), "wrong data"),
    "no last barrier in a call with no loans": (Lending(2, (CALLS["no loans"],) * 2, **_without("last")), "wrong data"),
    "only lenders and borrowers meet": (Lending(3, NARROW_THEN_WIDE, only_parties_meet=True), "early"),
    "a lender arrives before it has shelved": (
        Lending(2, NARROW_THEN_WIDE, **_moved("lending", "shelve")),
        "wrong data",
    ),
    "a lender repays before the last barrier": (Lending(2, NARROW_THEN_WIDE, **_moved("repay", "last")), "wrong data"),
    "a lender repays during the next call": (Lending(2, NARROW_THEN_WIDE, repays_late=True), "wrong data"),
    "two loans share a spare": (Lending(2, NARROW_THEN_WIDE, one_spare=True), "wrong data"),
    "the inboxes begin one shelf early": (Lending(3, _with_inboxes_on_the_last_shelf()), "wrong data"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    model, symptom = FAULTS[fault]
    with pytest.raises(Violation, match=symptom):
        search(model)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("hidden", "intermediate"), [(7168, 2048), (2880, 2880), (1056, 160)])
def test_a_calls_shelves_and_inboxes_lie_apart_within_their_region(hidden, intermediate, bits):
    for spares, ranks, trained in itertools.product((1, 2, 8), [(0, 0), (1, 0), (16, 16)], (True, False)):
        topology = TOPOLOGY._replace(hidden=hidden, intermediate=intermediate, spare_experts=spares)
        layer = layer_of(4, hidden, intermediate, bits, ranks, biases=True)
        places = Places.of(backward_plan(topology, layer, 4096, 4, trained=trained))
        regions, last = topology.regions, topology.most_loans - 1
        edges = [regions["loans"], places.shelf[0], places.bytes_of("shelf", last)[1]]
        if places.inbox:
            edges += [places.inbox[0], places.bytes_of("inbox", last)[1]]
        else:  # There is nothing to repay, or adapters have taken the room of trained matrices' gradients.
            assert any(ranks) == trained and (bits == 16 or not trained)
        assert edges == sorted(edges) and edges[-1] <= min(at for at in regions.values() if at > regions["loans"])
        assert places.bytes_of("spare", spares - 1)[1] <= 0
