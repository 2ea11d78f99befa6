"""A model of csrc/scheduler, with the phases of moe/forward_order.cuh and backward.cu.

`Kernel` has every interleaving as a state, which suits a few short windows. `prove` reaches the same verdict from the
waits alone, so it also serves rings and lags of real lengths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tests.protocols.search import Violation


class Phase(NamedTuple):
    tasks: tuple  # in each window
    lag: int
    waits: Callable  # window -> the (phase, window) pairs that must be done
    reads: tuple = ()  # phases whose output for this window it needs
    ring: int | None = None  # slots for its own output


def _after(*phases, back=0):
    return lambda w: [(phase, w - back) for phase in phases]


def _both(first, second):
    return lambda w: first(w) + second(w)


def forward(tiles, ring, activation_ring, lag, narrow_lag=0, narrows=(False, False), gathers=False):
    """`tiles` are each window's. `narrows` says which GEMMs have an adapter, and so a phase of narrowing before."""
    first, second = (tuple(count * each for count in tiles) for each in narrows)
    inputs, activations = ("pull", "narrow_tokens"), ("gate_up", "narrow_activations")
    slot_is_free = _after("down", back=activation_ring)
    return {
        "pull": Phase(tuple(count * (not gathers) for count in tiles), 0, _after("gate_up", back=ring), (), ring),
        "narrow_tokens": Phase(first, 0, _after("pull"), ("pull",), ring),
        "gate_up": Phase(tiles, narrow_lag, _both(_after(*inputs), slot_is_free), inputs, activation_ring),
        "narrow_activations": Phase(second, narrow_lag + lag, _after("gate_up"), ("gate_up",), activation_ring),
        "down": Phase(tiles, 2 * narrow_lag + lag, _after(*activations), activations),
    }


def backward(
    tiles, ring, lag, recompute_lag=0, narrow_lag=0, narrows=(False, False), gathers=False, saved=0, products=True
):
    """The first `saved` windows have nothing to recompute. A window with no tiles is an expert with no rows."""
    first, second = (tuple(count * each for count in tiles) for each in narrows)
    hidden_lag = narrow_lag + recompute_lag
    last_lag = hidden_lag + lag + narrow_lag
    made = ("pull", "narrow_pulled", "recompute", "hidden", "narrow_hidden")
    # With nothing pulled, every task waits for its ring slot itself.
    slot_is_free = _after(*("dx", "products") * gathers, back=ring)

    def phase(tasks, lag, earlier, reads, ring=ring):
        return Phase(tasks, lag, _both(_after(*made[:earlier]), slot_is_free), reads, ring)

    # The hidden gradient overwrites what was recomputed, so whoever reads the one holds the slot of the other too.
    hidden = ("recompute", "hidden")
    return {
        "pull": Phase((int(not gathers),) * len(tiles), 0, _after(*made, "dx", "products", back=ring), (), ring),
        "narrow_pulled": phase(first, 0, 1, ("pull",)),
        "recompute": phase((0,) * len(tiles[:saved]) + tiles[saved:], narrow_lag, 2, made[:2]),
        "hidden": phase(tiles, hidden_lag, 3, made[:3]),
        "narrow_hidden": phase(second, hidden_lag + lag, 4, hidden),
        "dx": phase(tiles, last_lag, 5, (*hidden, "narrow_hidden"), None),
        "products": phase((int(products),) * len(tiles), last_lag, 5, made, None),
    }


def in_ticket_order(phases):
    """The pulls and the GEMM tasks, as (phase, window, index)."""
    windows = len(phases["pull"].tasks)
    order = [
        (name, w, index)
        for step in range(windows + max(phase.lag for phase in phases.values()))
        for name, phase in phases.items()
        if 0 <= (w := step - phase.lag) < windows
        for index in range(phase.tasks[w])
    ]
    return {"pulls": [t for t in order if t[0] == "pull"], "gemms": [t for t in order if t[0] != "pull"]}


def prove(phases):
    """Raises if any number of resident blocks, in any interleaving, could hang or read wrong data.

    One block with one pull warp is the likeliest to hang: if it finishes, more blocks can always run the task that it
    would run next. And two tasks keep their order in every interleaving just if a chain of waits joins them.
    """
    queues = [list(dict.fromkeys(task[:2] for task in tasks))[::-1] for tasks in in_ticket_order(phases).values()]
    bit = {group: 1 << index for index, group in enumerate(queues[0] + queues[1])}
    before = {}  # for a phase and window that has run, the bits of all that must have run earlier
    while any(queues):
        finished = len(before)
        for queue in queues:
            while queue:
                name, w = queue[-1]
                goals = [goal for goal in phases[name].waits(w) if goal in bit]
                if any(goal not in before for goal in goals):
                    break
                before[queue.pop()] = 0
                for goal in goals:
                    before[name, w] |= before[goal] | bit[goal]
        if len(before) == finished:
            raise Violation(f"deadlock at {[queue[-1] for queue in queues if queue]}")
    for (name, w), earlier in before.items():
        for source in phases[name].reads:
            if (source, w) in bit and not earlier & bit[source, w]:
                raise Violation(f"wrong data: {name} of window {w} can run before {source}")
            ring, windows = phases[source].ring, len(phases[source].tasks)
            for later in range(w + ring, windows, ring):
                if (source, later) in bit and not before[source, later] & bit[name, w]:
                    raise Violation(f"wrong data: {name} of window {w} can read a slot that {source} has reused")


class Workers(NamedTuple):
    """The blocks, or their pull warps. They are all alike, so only the queues that hold tickets are listed."""

    counter: int
    queues: frozenset
    reserved: tuple = ()  # tickets that belong to blocks which are not resident yet


class State(NamedTuple):
    pulls: Workers
    gemms: Workers
    done: frozenset  # (phase, window, index)


@dataclass
class Kernel:
    phases: dict
    resident: float
    queue: int = 2  # tickets that a block holds at once
    first_tickets_by_block_index: int = 0  # the size of the grid, to plant that fault

    def __post_init__(self):
        self.tasks = in_ticket_order(self.phases)

    def start(self):
        gemms = Workers(0, frozenset())
        if grid := self.first_tickets_by_block_index:
            gemms = Workers(grid, frozenset((b,) for b in range(self.resident)), tuple(range(self.resident, grid)))
        return State(Workers(0, frozenset()), gemms, frozenset())

    def finished(self, state):
        return len(state.done) == sum(map(len, self.tasks.values()))

    def steps(self, state):
        for kind, depth in (("pulls", 1), ("gemms", self.queue)):
            counter, queues, reserved = getattr(state, kind)
            idle = [()] if len(queues) < self.resident else []
            if counter < len(self.tasks[kind]):
                for queue in (queue for queue in (*idle, *queues) if len(queue) < depth):
                    yield state._replace(
                        **{kind: Workers(counter + 1, queues - {queue} | {(*queue, counter)}, reserved)}
                    )
            elif idle and reserved:  # A block exits, and the next one becomes resident.
                yield state._replace(**{kind: Workers(counter, queues | {reserved[:1]}, reserved[1:])})
            for queue in queues:
                name, w, _ = task = self.tasks[kind][queue[0]]
                if all(self.written(*goal) <= state.done for goal in self.phases[name].waits(w)):
                    self.check_inputs(name, w, state.done)
                    rest = (queues - {queue} | {queue[1:]}) - {()}
                    yield state._replace(**{kind: Workers(counter, rest, reserved)}, done=state.done | {task})

    def written(self, name, w):
        return {(name, w, index) for index in range(self.phases[name].tasks[w])} if w >= 0 else set()

    def check_inputs(self, name, w, done):
        for source in self.phases[name].reads:
            if not self.written(source, w) <= done:
                raise Violation(f"wrong data: {name} of window {w} ran before {source}")
            ring, windows = self.phases[source].ring, len(self.phases[source].tasks)
            if any(self.written(source, later) & done for later in range(w + ring, windows, ring)):
                raise Violation(f"wrong data: {name} of window {w} read a slot that {source} had reused")
