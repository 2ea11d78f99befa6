"""The order of a GEMM kernel's tickets: small cases in every interleaving, and the rings and lags of real plans."""

import functools
import itertools
import math

import pytest

from tests.cuda._plans import backward_plan, forward_plan, launch_of, layer_of
from tests.protocols.search import Violation, search
from tests.protocols.tickets import Kernel, backward, forward, prove
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import Topology

BOTH = (True, True)


def waiting(phases, name, waits):
    """`waits(window, goals)` changes what one phase waits for."""
    return phases | {name: phases[name]._replace(waits=lambda w: waits(w, phases[name].waits(w)))}


def without_wait(phases, name, *others):
    return waiting(phases, name, lambda _, goals: [goal for goal in goals if goal[0] not in others])


def one_slot_short(phases, name):
    """The waits are those of the whole ring."""
    return phases | {name: phases[name]._replace(ring=phases[name].ring - 1)}


def carrying(phases):
    """Each window's products go on from the sums of the one before."""
    return waiting(phases, "products", lambda w, goals: [*goals, ("products", w - 1)])


def among_peers(phases):
    """The two extremes of spreading the pushes over their step: they all come first, or they all come last.

    In both, each pull waits as if it repeated a row of the window before.
    """
    pushing = "down" if "down" in phases else "dx"
    phases = waiting(phases, "pull", lambda w, goals: [*goals, ("pull", w - 1)])
    pushes, others = {pushing: phases[pushing]}, {name: each for name, each in phases.items() if name != pushing}
    return pushes | others, others | pushes


# Every ring is as short as its lags allow, and wraps.
FORWARD = forward((2, 1, 1, 1), ring=2, activation_ring=2, lag=1)
BACKWARD = backward((1, 1, 1), ring=2, lag=1, saved=1)
GATHERING = backward((2, 0, 1, 1, 1), ring=2, lag=1, gathers=True, saved=5)
ADAPTED_FORWARD = forward((1,) * 4, ring=2, activation_ring=3, lag=1, narrow_lag=1, narrows=BOTH)
ADAPTED_BACKWARD = backward((1, 0, 1, 1), ring=3, lag=0, narrow_lag=1, narrows=BOTH, saved=1)
SMALL = {
    "forward": FORWARD,
    "backward": carrying(BACKWARD),
    "gathering backward": GATHERING,
    "adapted forward": ADAPTED_FORWARD,
    "adapted backward": ADAPTED_BACKWARD,
    "forward that pushes first": among_peers(ADAPTED_FORWARD)[0],
    "backward that pushes last": among_peers(BACKWARD)[1],
}


# Blocks without number reach every order of tasks with one ticket each: a longer queue only forbids some.
@pytest.mark.parametrize(
    ("resident", "queue"), [(1, 3), (2, 3), (3, 2), pytest.param(4, 2, marks=pytest.mark.exhaustive), (math.inf, 1)]
)
@pytest.mark.parametrize("program", SMALL)
def test_any_number_of_resident_blocks_finishes_with_the_right_data(program, resident, queue):
    assert search(Kernel(SMALL[program], resident, queue)) > 50
    prove(SMALL[program])


def test_first_tickets_by_block_index_need_the_whole_grid():
    assert search(Kernel(FORWARD, resident=3, first_tickets_by_block_index=3))
    with pytest.raises(Violation, match="deadlock"):
        search(Kernel(FORWARD, resident=2, first_tickets_by_block_index=3))


ONLY_DOWN = forward((1,) * 4, ring=2, activation_ring=3, lag=1, narrow_lag=1, narrows=(False, True))
DEADLOCKS = {
    "the forward's ring is no longer than the lag": forward((1,) * 4, ring=2, activation_ring=2, lag=2),
    "the backward's ring is no longer than the lag": backward((1,) * 3, ring=1, lag=1),
    "the token ring leaves out the narrow lag": forward((1,) * 4, 1, 3, lag=1, narrow_lag=1, narrows=BOTH),
    "the activation ring leaves out the narrow lag": forward((1,) * 4, 2, 2, lag=1, narrow_lag=1, narrows=BOTH),
    "the backward's ring has one narrow lag of two": backward((1,) * 4, ring=2, lag=0, narrow_lag=1, narrows=BOTH),
    "pushes are spread with no lag": among_peers(forward((1,) * 4, ring=2, activation_ring=2, lag=0))[0],
    "pushes are spread with no narrow lag": among_peers(backward((1,) * 4, ring=2, lag=1, narrows=BOTH))[0],
}
WRONG_DATA = {
    "GEMM 1 does not wait for readers": without_wait(FORWARD, "gate_up", "down"),
    "a pull waits for only some readers": without_wait(BACKWARD, "pull", "products"),
    "a window with no task lets two others share a slot": backward(
        (1, 1, 0, 1, 1), ring=2, lag=1, gathers=True, saved=5, products=False
    ),
    "a narrowing does not wait for its rows": without_wait(ADAPTED_FORWARD, "narrow_activations", "gate_up"),
    "GEMM 1 does not wait for its narrowing": without_wait(ADAPTED_FORWARD, "gate_up", "narrow_tokens"),
    "GEMM 2 does not wait for its narrowing": without_wait(ADAPTED_FORWARD, "down", "narrow_activations"),
    "GEMM 1 waits for its rows through a narrowing that it lacks": without_wait(ONLY_DOWN, "gate_up", "pull"),
    "the products do not wait for the narrowing": without_wait(ADAPTED_BACKWARD, "products", "narrow_hidden"),
    "the ring of narrowed tokens is one slot short": one_slot_short(ADAPTED_FORWARD, "narrow_tokens"),
    "the ring of narrowed activations is one slot short": one_slot_short(ADAPTED_FORWARD, "narrow_activations"),
    "the ring of narrowed gradients is one slot short": one_slot_short(ADAPTED_BACKWARD, "narrow_hidden"),
}


@pytest.mark.parametrize("fault", DEADLOCKS | WRONG_DATA)
def test_the_search_and_the_proof_both_find_a_planted_fault(fault):
    phases, resident, symptom = (
        (DEADLOCKS[fault], 1, "deadlock") if fault in DEADLOCKS else (WRONG_DATA[fault], math.inf, "wrong data")
    )
    with pytest.raises(Violation, match=symptom):
        search(Kernel(phases, resident, queue=1))
    with pytest.raises(Violation, match=symptom):
        prove(phases)


# L, H, I and K: DeepSeek-V3, Qwen3-30B, gpt-oss and Mixtral among 8 ranks, then narrow and tiny experts.
SHAPES = [(32, 7168, 2048, 8), (16, 2048, 768, 8), (4, 2880, 2880, 4), (1, 4096, 14336, 2), (64, 1024, 256, 8)]
SHAPES += [(3, 128, 64, 2)]
MOST_TOKENS = 8192


def real_plans(bits, ranks):
    for experts, hidden, intermediate, top_k in SHAPES:
        layer = layer_of(experts, hidden, intermediate, bits, ranks)
        sizes = {"local_experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": MOST_TOKENS}
        balanced = Topology(ranks=8, intermediate=intermediate, spare_experts=2, **sizes)
        topologies = Topology(), balanced, Topology(ranks=2, domains=4, **sizes)
        for topology, tokens, sms in itertools.product(topologies, (1, 512, MOST_TOKENS), (132, 66, 3, 1)):
            yield forward_plan(topology, layer, tokens, top_k, sms)
            yield backward_plan(topology, layer, tokens, top_k, sms)
            if bits == 16:
                yield backward_plan(topology, layer, tokens, top_k, sms, trained=False, saved_all=True)


def order_of(plan):
    """The model of the plan's GEMM kernel, its arguments, and the most windows that the kernel can meet."""
    launch = launch_of(plan, ("forward", "backward"))
    params, common = launch.params, launch.params["pass"]
    terms = common.get("terms", [{}] * C.kTerms)
    order = {"ring": common["ring_windows"], "lag": params["lag"], "narrow_lag": common["narrow_lag"]}
    order["gathers"] = not common["token_ring"]
    if launch.kernel == "backward":
        narrowed = (C.kIntoGateUp, C.kFromDown), (C.kIntoDown, C.kFromGateUp)
        order |= {"recompute_lag": params["recompute_lag"], "products": params["product_tasks"] > 0}
    else:
        narrowed = (C.kIntoGateUp,), (C.kIntoDown,)
        order["activation_ring"] = params["activation_windows"]
    order["narrows"] = tuple(any(terms[name] for name in names) for names in narrowed)
    for name, term in enumerate(terms):  # The model gives narrowed rows the slots of the rows that they come from.
        slots = order.get("activation_ring", order["ring"]) if name == C.kIntoDown else order["ring"]
        row_bytes = term.get("slices", 0) * C.kSliceRanks * 2
        assert plan.buffers.get(str(term.get("low_ring")), 0) == slots * common["window_rows"] * row_bytes
    longest = max(order["ring"], order.get("activation_ring", 0))
    windows = min(plan.buffers["counters"] // (C.kCounters * 4), 2 * longest + 2)  # More laps would only repeat these.
    return backward if launch.kernel == "backward" else forward, tuple(order.items()), windows


@functools.cache
def prove_for_any_routing(model, order, windows):
    order, full = dict(order), (1,) * windows
    phases = forward(full, **order) if model is forward else backward(full, saved=windows // 2, **order)
    for each in (phases,) if order["gathers"] else (phases, *among_peers(phases)):
        prove(each)
    if order.get("products"):  # Then an expert with no rows has a window too, as most of the second lap's are here.
        tiles = tuple(int(w // order["ring"] != 1 or w % 3 == 0) for w in range(windows))
        prove(backward(tiles, saved=windows, **order))


@pytest.mark.parametrize("ranks", [(0, 0), (16, 100), (8, 0), (0, 8)], ids=["plain", "adapted", "gate_up", "down"])
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_rings_and_lags_of_real_plans(bits, ranks):
    # On chip, no task waits for another.
    orders = {order_of(plan) for plan in real_plans(bits, ranks) if not launch_of(plan, "forward_on_chip")}
    for order in orders:
        prove_for_any_routing(*order)
    wrapping = {model for model, order, windows in orders if windows > 2 * dict(order)["ring"]}
    assert wrapping == {forward, backward}


def _real(make_plan, **changes):
    """Of Qwen3-30B with adapters."""
    model, order, _ = order_of(make_plan(Topology(), layer_of(128, 2048, 768, ranks=(16, 16)), 4096, 8))
    order = dict(order)
    return model((1,) * (4 * order["ring"]), **order | changes), order


@pytest.mark.parametrize(
    ("make_plan", "ring", "lags"),
    [
        (forward_plan, "ring", ["narrow_lag"]),
        (forward_plan, "activation_ring", ["lag", "narrow_lag"]),
        (backward_plan, "ring", ["narrow_lag", "recompute_lag", "lag", "narrow_lag"]),
    ],
)
def test_a_real_ring_must_be_longer_than_its_lags(make_plan, ring, lags):
    _, order = _real(make_plan)
    least = sum(order[name] for name in lags) + 1
    prove(_real(make_plan, **{ring: least})[0])
    with pytest.raises(Violation, match="deadlock"):
        prove(_real(make_plan, **{ring: least - 1})[0])


@pytest.mark.parametrize("make_plan", [forward_plan, backward_plan])
def test_a_real_plan_needs_every_slot_and_every_wait_for_a_narrowing(make_plan):
    phases, _ = _real(make_plan)
    first, second = (name for name in phases if name.startswith("narrow"))
    faults = [one_slot_short(phases, name) for name, phase in phases.items() if phase.ring]
    for narrowing in first, second:
        following = list(phases)[list(phases).index(narrowing) + 1]
        faults += [without_wait(phases, narrowing, *phases), without_wait(phases, following, narrowing)]
    for fault in faults:
        with pytest.raises(Violation, match="wrong data"):
            prove(fault)
