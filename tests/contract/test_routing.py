"""Any routing is legal, and no token is dropped."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch

import torch_ep
from tests.contract._kit import caught, check, forward, make, step, to_cpu, verify
from tests.contract._setups import (
    EVERY_SIZE,
    ONE_EACH,
    across,
    cpu_threads,
    gloo,
    nccl,
    over,
    phases,
    processes,
    streams,
)


@across(ONE_EACH + streams(2) + processes(2) + nccl(2))
def test_ranks_without_tokens(on):
    results = verify(on, *(make(on, pair * (on.size // 2)) for pair in ([0, 5], [0, 0], [5, 0])), path="both")
    assert results[0]["y"].shape == (0, 128)
    assert results[0]["down"].any()  # It served rank 1.


@over(gloo(1) + phases(1))
def test_a_lone_rank_without_tokens(on):
    verify(on, make(on, [0]), make(on, [1]), path="both")


@across(gloo(4) + phases(4) + streams(4))
def test_token_counts_rotate_on_one_workspace(on):
    counts = [1, 63, 64, 130]
    verify(on, *(make(on, counts[turn:] + counts[:turn], seed=turn) for turn in range(4)), path="both")


def _alternate(rank, setup, problems):
    with setup.group(problems[0]) as group:
        inputs = [each.local(rank, setup.device) for each in problems]
        results = [step(group, inputs[turn % len(inputs)], path="both", capacity=8) for turn in range(200)]
        group.check()
    for turn, result in enumerate(results):
        assert all(torch.equal(value, results[turn % len(inputs)][key]) for key, value in result.items()), turn
    return [to_cpu(result) for result in results[: len(inputs)]]


@over(ONE_EACH + streams(2), usual=[])
def test_200_steps_of_one_token_or_none(on):
    problems = [make(on, tokens, seed=seed) for seed, tokens in enumerate([[1, 0], [1, 1]])]
    for problem, results in zip(problems, zip(*on(_alternate, problems), strict=True), strict=True):
        check(on, problem, results, "both")


@across(ONE_EACH)
def test_an_id_may_repeat_within_a_token(on):
    problem = make(on, [1, 1], top_k=2)
    twice = replace(problem.routed([[2, 2]] * 2), weights=[torch.tensor([[0.25, 0.5]])] * 2)
    once = replace(problem.routed([[2, -1]] * 2), weights=[torch.tensor([[1.0, 0.0]])] * 2)
    for both, whole in zip(verify(on, twice), verify(on, once), strict=True):
        torch.testing.assert_close(both["y"], 0.75 * whole["y"])


@across(ONE_EACH + phases(1))
def test_the_weight_of_an_empty_slot_is_ignored_and_gets_a_zero_gradient(on):
    problem = make(on)
    problem.ids[0][3] = -1
    weights = [each.masked_fill(ids < 0, torch.nan) for each, ids in zip(problem.weights, problem.ids, strict=True)]
    results = verify(on, replace(problem, weights=weights), path="both")
    assert not results[0]["y"][3].any()
    for result, ids in zip(results, problem.ids, strict=True):
        assert not result["weights"][ids < 0].any()


@across(ONE_EACH + phases(1))
def test_no_slot_has_an_expert(on):
    problem = make(on)
    results = verify(on, problem.routed([torch.full_like(ids, -1) for ids in problem.ids]), path="both")
    assert not any(value.any() for result in results for value in result.values())


def _load(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        result = to_cpu(step(group, mine, path="both"))
        load = group.expert_load.tolist()
        group.expert_load.zero_()
        step(group, mine)
        return result, load, group.expert_load.tolist()


@across(EVERY_SIZE)
@pytest.mark.parametrize("crowded", [False, True], ids=["spread", "all on one expert"])
def test_expert_load_counts_every_row_of_forward_passes(on, crowded):
    problem = make(on)
    if crowded:
        problem = problem.routed([torch.full_like(ids, 13) for ids in problem.ids])
    results, two_ops, one_op = zip(*on(_load, problem), strict=True)
    check(on, problem, results, "both")
    counts = torch.bincount(torch.cat(problem.ids).flatten() + 1, minlength=17)[1:]
    assert torch.tensor(one_op).flatten().tolist() == counts.tolist()
    assert torch.tensor(two_ops).flatten().tolist() == (2 * counts).tolist()


@across(gloo(2) + phases(1, 4) + streams(4))
@pytest.mark.parametrize("saved_rows", [None, 5000])
def test_an_expert_with_over_10000_rows_beside_empty_ones(on, saved_rows):
    problem = make(on, [3200 // on.size] * on.size)
    problem = problem.routed([torch.where(ids % 8 == 0, 4 + 3 * (ids // 8), 6) for ids in problem.ids])
    assert (torch.cat(problem.ids) == 6).sum() > 10_000
    down = torch.cat([result["down"] for result in verify(on, problem, saved_rows=saved_rows)])
    assert down.flatten(1).any(1).nonzero().flatten().tolist() == [4, 6, 7]


@over(cpu_threads(16) + phases(64))
def test_many_ranks(on):
    verify(on, make(on, [rank % 5 for rank in range(on.size)], experts=2 * on.size), path="both", capacity=200)


@across(gloo(2) + phases(2))
def test_the_most_experts(on):
    verify(on, make(on, experts=8192, hidden=32, inner=16), path="routed")


def _granite(on, layer):
    with files("torch_ep.cli").joinpath("granite.npz").open("rb") as file, np.load(file) as sample:
        index = sample["layers"].tolist().index(layer)
        ids, weights = (torch.from_numpy(sample[key][index]) for key in ("topk_ids", "topk_weights"))
    hidden, inner = (1024, 512) if on.device == "cuda" else (16, 8)
    problem = make(on, [512] * 8, experts=32, top_k=8, hidden=hidden, inner=inner)
    return replace(problem, ids=list(ids.long().chunk(8)), weights=list(weights.float().chunk(8)))


@over(cpu_threads(8) + phases(8))
@pytest.mark.parametrize("path", ["fused", "routed"])
def test_real_routing(on, path):
    verify(on, *(_granite(on, layer) for layer in (0, 2, 12)), path=path)


def _overflow(rank, setup, problem):
    with setup.group(problem) as group:
        return caught(group, lambda: forward(group, problem.local(rank, setup.device), "routed", capacity=8192))


@over(cpu_threads(8) + phases(8))
def test_real_routing_overflows_twice_the_mean_capacity(on):
    errors = on(_overflow, _granite(on, 2))
    assert all(isinstance(error, torch_ep.Error) for error in errors)
    assert isinstance(errors[6], torch_ep.CapacityError)
    assert "rank 6 needed 10038 rows in dispatch, but capacity is 8192" in str(errors[6])


def _huge(rank, setup, tail, count):
    """Rank 0 sends `count` tokens that end in those of `tail`."""
    mine = tail.local(rank, setup.device)
    if rank == 0:
        for key in ("x", "ids", "weights", "grad"):
            # The tokens before have no gradient, so the experts' gradients are those of the tail alone.
            filler = mine[key][:1] * (key != "grad")
            mine[key] = torch.cat([filler.expand(count - len(mine[key]), -1), mine[key]])

    def layer(group, tensors):
        routed = torch_ep.dispatch(tensors["x"], tensors["ids"], tensors["weights"], group)
        assert rank < setup.size - 1 or routed.rows.numel() > 2**31
        # Every id is the last expert's. The router weights are applied to tokens, which takes far less memory.
        mean = torch_ep.combine(routed.rows, routed.handle, group) / 8
        return forward(group, tensors) + mean * (tensors["weights"].sum(1, keepdim=True) * 1.5).to(mean.dtype)

    with setup.group(tail, max_tokens=count) as group:
        result = step(group, mine, layer=layer)
        group.check()
    keep = len(tail.x[rank])
    return to_cpu(result | {key: result[key][len(result[key]) - keep :] for key in ("y", "x", "weights")})


@over(phases(1, 2))
def test_rows_past_two_billion_elements(on):
    tail = make(on, [64, 0][: on.size], experts=2, top_k=8, hidden=7168)
    tail = tail.routed([torch.ones_like(ids) for ids in tail.ids])
    try:
        check(on, tail, on(_huge, tail, 37_500), "both")
    finally:
        torch.cuda.empty_cache()
