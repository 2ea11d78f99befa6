"""What must never change a bit."""

from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.contract._kit import assert_same_bits, backward, check, forward, leaves_of, make, step, to_cpu, verify
from tests.contract._setups import ONE_EACH, across, gloo, nccl, over, phases, streams


def _vary(rank, setup, problem, path, variants):
    """Each variant maps an option to its value on each rank. All must equal the defaults' result."""
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        first = step(group, mine, path=path, **problem.options)
        for variant in variants:
            options = {key: values[rank % len(values)] for key, values in variant.items()}
            assert_same_bits(step(group, mine, path=path, **options, **problem.options), first, f"with {options}")
        group.check()
    return to_cpu(first)


@across(gloo(1, 2) + phases(1, 4))
@pytest.mark.parametrize("tokens", [100, 1500])
def test_saved_rows(on, tokens):
    problem = make(on, [tokens] * on.size, dtype=torch.bfloat16)
    variants = [{"saved_rows": rows} for rows in ([0], [1], [131], [4100], [4 * tokens * on.size], [0, 9000, 77])]
    check(on, problem, on(_vary, problem, "fused", variants))


@over(ONE_EACH)
def test_saved_rows_with_biases(on):
    activation = torch_ep.SwiGLU(alpha=1.702, limit=1.3, up_offset=1.0)
    problem = make(on, [300, 200], dtype=torch.bfloat16, biases=True, activation=activation)
    check(on, problem, on(_vary, problem, "fused", [{"saved_rows": [0]}, {"saved_rows": [131, 9000]}]))


@across(gloo(2) + phases(1, 4) + streams(4))
def test_headroom(on):
    sms = torch.cuda.get_device_properties().multi_processor_count if on.device == "cuda" else 132
    values = [0, 1, 2, 8, sms - 2, sms - 1]
    variants = [{"headroom": [value]} for value in values] + [{"headroom": values}, {"headroom": values[::-1]}]
    problem = make(on, [1200] * on.size)
    check(on, problem, on(_vary, problem, "both", variants), "both")


def _refuse_headroom(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        for path in ("fused", "routed"):
            for headroom in (-1, torch.cuda.get_device_properties().multi_processor_count):
                with pytest.raises(ValueError, match=f"headroom.*{headroom}"):
                    forward(group, mine, path, headroom=headroom)
        return to_cpu(step(group, mine))


@across(phases(2))
def test_a_headroom_that_leaves_no_sm_is_refused_and_the_group_goes_on(on):
    problem = make(on)
    check(on, problem, on(_refuse_headroom, problem))


@over(ONE_EACH + streams(4))
def test_100_runs(on):
    problem = make(on, top_k=8)
    check(on, problem, on(_vary, problem, "both", [{}] * 99), "both")


@over(nccl(2))
def test_repeated_runs_on_nccl(on):
    problem = make(on, top_k=8)
    check(on, problem, on(_vary, problem, "both", [{}] * 5 + [{"saved_rows": [0, 131]}]), "both")


@across(phases(1, 4))
def test_a_fused_tokens_output_does_not_depend_on_the_others(on):
    few, many = make(on, [7] * on.size), make(on, [900] * on.size, seed=1)
    tokens = {
        key: [torch.cat([a[:333], b, a[333:]]) for a, b in zip(getattr(many, key), getattr(few, key), strict=True)]
        for key in ("x", "ids", "weights", "grad")
    }
    for alone, among in zip(verify(on, few), verify(on, replace(few, **tokens)), strict=True):
        assert torch.equal(alone["y"], among["y"][333:340])


def _pipelined(rank, setup, problems):
    inputs = [each.local(rank, setup.device) for each in problems]
    with setup.group(problems[0], max_tokens=200) as group:
        one_by_one = [step(group, each, path="both") for each in inputs]
        leaves = [leaves_of(each) for each in inputs]
        outputs = [forward(group, each, "both") for each in leaves]
        for index in (0, 2, 1):
            assert_same_bits(backward(outputs[index], leaves[index]), one_by_one[index], f"in micro-batch {index}")
        group.check()
    return to_cpu(one_by_one[1])


@across(ONE_EACH + phases(1) + streams(2))
def test_three_micro_batches_in_flight(on):
    problems = [make(on, [count + rank for rank in range(on.size)], seed=count) for count in (30, 150, 70)]
    check(on, problems[1], on(_pipelined, problems), "both")


def _poison(device):
    """Leaves NaN in the memory that the allocator will hand out next."""
    return len([torch.full((2**power,), torch.nan, device=device) for power in range(6, 24) for _ in range(3)])


def _poisoned(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    _poison(setup.device)
    # This fills every new CPU tensor with NaN. It is global, so only a process can ask for it.
    torch.use_deterministic_algorithms(setup.device == "cpu")
    try:
        with setup.group(problem) as group:
            results = []
            for _ in range(3):
                spoiled = {key: value * torch.nan for key, value in mine.items() if key != "ids"}
                step(group, spoiled | {"ids": mine["ids"].abs()}, path="both")  # leaves NaN in the workspace
                _poison(setup.device)
                results.append(to_cpu(step(group, mine, path="both", capacity=16, saved_rows=16)))
            group.check()
            return results
    finally:
        torch.use_deterministic_algorithms(False)


@across(gloo(1, 2) + phases(1, 2))
def test_memory_full_of_nan_never_shows(on):
    problem = make(on, [4] * on.size, experts=3 * on.size)
    ids = torch.tensor([0, 2, -1, -1, 2, 2, 0, -1, -1, -1, -1, -1, 2, -1, 0, 2])  # counts [3, 0, 5]
    problem = problem.routed([torch.where(ids < 0, -1, ids + 3 * rank) for rank in reversed(range(on.size))])
    for results in zip(*on(_poisoned, problem), strict=True):
        check(on, problem, results, "both")
        assert not any(result[key][1].any() for result in results for key in ("gate_up", "down"))


def _refill(rank, setup, first, second):
    mine = first.local(rank, setup.device)
    with setup.group(first) as group:
        before = step(group, mine, path="both")
        kept = {key: value.clone() for key, value in before.items()}
        for key, value in second.local(rank, setup.device).items():
            mine[key].data.copy_(value)  # as FSDP does: the same address and version
        after = step(group, mine, path="both")
        assert_same_bits(before, kept, "after a later op")
        return to_cpu(after)


@across(ONE_EACH + phases(1))
def test_weights_are_read_anew_and_outputs_outlive_later_ops(on):
    second = make(on, seed=1)
    check(on, second, on(_refill, make(on), second), "both")
