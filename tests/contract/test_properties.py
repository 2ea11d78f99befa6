"""Random shapes, strides, routing and sequences of ops. The examples are the same on every run."""

from dataclasses import replace

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.contract._kit import backward, check, forward, leaves_of, make, to_cpu
from tests.contract._setups import across, gloo, phases, streams
from tests.contract.test_values import restride

seeded = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # Shrinking would rerun a failure, and its timeouts, hundreds of times.
)
STRIDES = st.sampled_from(["contiguous", "transposed", "padded", "misaligned", "stepped"])


@st.composite
def layers(draw, on):
    sizes = {"experts": on.size * draw(st.integers(1, 5)), "top_k": draw(st.integers(1, 9))}
    if on.device == "cuda":  # Each new shape costs a compile.
        hidden, inner = draw(st.sampled_from([(128, 64), (32, 16)]))
        return sizes | {"hidden": hidden, "inner": inner}
    return sizes | {
        "hidden": 8 * draw(st.integers(1, 6)),
        "inner": 8 * draw(st.integers(1, 6)),
        "dtype": draw(st.sampled_from([torch.float64, torch.bfloat16])),
        "biases": draw(st.booleans()),
        "interleaved": draw(st.booleans()),
    }


@st.composite
def calls(draw, on, layer):
    """A problem, and each rank's strides and options for it."""
    counts = st.sampled_from([0, 1, 2, 63, 64, 65, 128, 129]) | st.integers(0, 300)
    problem = make(on, [draw(counts) for _ in range(on.size)], seed=draw(st.integers(0, 999)), **layer)
    # Mapping the uniform ids through a random table gives skew, repeats, empty experts and empty slots.
    choices = st.lists(st.integers(-1, layer["experts"] - 1), min_size=1, max_size=2 * layer["experts"])
    table = torch.tensor(draw(choices), dtype=draw(st.sampled_from([torch.int64, torch.int32])))
    wide = torch.promote_types(problem.down.dtype, torch.float32)
    problem = replace(
        problem, ids=[table[ids % len(table)] for ids in problem.ids], weights=[w.to(wide) for w in problem.weights]
    )
    enough = sum(ids.numel() for ids in problem.ids) + 128 * layer["experts"]
    shared = {
        "path": draw(st.sampled_from(["fused", "routed", "both"])),
        "capacity": draw(st.sampled_from([None, enough])),
    }
    own = st.fixed_dictionaries(
        {
            "align": st.sampled_from([1, 3, 16, 128]),
            "headroom": st.sampled_from([0, 2, 64]),
            "saved_rows": st.none() | st.integers(0, 500),
        }
    )
    strides = st.fixed_dictionaries(dict.fromkeys(("x", "ids", "weights", "grad"), STRIDES))
    return problem, [(draw(strides), shared | draw(own)) for _ in range(on.size)]


def _play(rank, setup, script, order):
    """The first time that an index appears in `order` runs that call's forward, and the second its backward."""
    pending, results = {}, {}
    with setup.group(script[0][0], max_tokens=300) as group:
        for index in order:
            if index in pending:
                results[index] = backward(*pending.pop(index))
                continue
            problem, by_rank = script[index]
            strides, options = by_rank[rank]
            mine = problem.local(rank, setup.device)
            leaves = leaves_of(mine | {key: restride(mine[key], kind) for key, kind in strides.items()})
            pending[index] = forward(group, leaves, **options, **problem.options), leaves
        group.check()
    return [to_cpu(results[index]) for index in range(len(script))]


def _check_script(on, data, length):
    layer = data.draw(layers(on))
    script = [data.draw(calls(on, layer)) for _ in range(length)]
    order = data.draw(st.permutations(2 * list(range(length))))
    for (problem, by_rank), results in zip(script, zip(*on(_play, script, order), strict=True), strict=True):
        check(on, problem, results, by_rank[0][1]["path"])


@across(gloo(1, 4) + phases(1, 4), usual=["1", "2x2"])
@seeded
@given(data=st.data())
def test_one_call(on, data):
    _check_script(on, data, 1)


@across(gloo(2) + streams(3), usual=["2"])
@seeded
@given(data=st.data())
def test_interleaved_forward_and_backward_passes(on, data):
    _check_script(on, data, data.draw(st.integers(2, 4)))
