"""Backward in two passes, and float32 gradients over micro-batches."""

from dataclasses import replace
from functools import partial

import torch

from tests.balance.test_loans import cheap_prices, skewed
from tests.contract._kit import PER_EXPERT, PER_TOKEN, assert_same_bits, check, forward, leaves_of, make, step, to_cpu
from tests.contract._setups import ONE_EACH, across, over, phases

MATRICES = ("gate_up", "down")


def _split(rank, setup, problem, orders=2, **settings):
    mine, results = problem.local(rank, setup.device), []
    with setup.group(problem, **settings) as group:
        # First as a zero-bubble schedule does it, and then with rank 0 going the other way round.
        for passes in [(PER_TOKEN, PER_EXPERT), (PER_TOKEN, PER_EXPERT) if rank else (PER_EXPERT, PER_TOKEN)][:orders]:
            leaves = leaves_of(mine)
            y = forward(group, leaves)
            result = {"y": y.detach()}
            for keys in passes:
                gradients = torch.autograd.grad(y, [leaves[key] for key in keys], mine["grad"], retain_graph=True)
                result.update(zip(keys, gradients, strict=True))
            results.append(to_cpu(result))
        whole = to_cpu(step(group, mine))
    for result in results:
        assert_same_bits(result, whole)
    return whole


@across(ONE_EACH + phases(1))
def test_a_split_backward_gives_the_bits_of_a_whole_one(on):
    problem = make(on, biases=True)
    check(on, problem, on(_split, problem))


@over(phases(4))
def test_so_it_does_with_loans(on):
    problem = skewed(make(on, biases=True))
    with cheap_prices():
        check(on, problem, on(partial(_split, orders=1, intermediate=problem.down.shape[2]), problem))


def _second_pass(rank, setup, problem, change):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        leaves, grad = leaves_of(mine), mine["grad"].clone()
        y = forward(group, leaves, saved_rows=200)
        torch.autograd.grad(y, [leaves[key] for key in PER_TOKEN], grad, retain_graph=True)
        if rank == 1 and change == "another gradient":
            grad = -grad
        elif rank == 1 and change == "written to":
            grad.neg_()
        elif change == "matrices":  # behind autograd's back, to see whether the second pass multiplies by them
            leaves["down"].data.zero_()
        (second,) = torch.autograd.grad(y, leaves["gate_up"], grad)
        whole = step(group, problem.local(rank, setup.device) | {"grad": grad})["gate_up"]
    return [torch.equal(*pair) for pair in zip(second, whole, strict=True)]


@over(phases(2))
def test_the_second_pass_recalls_what_the_first_found_while_no_rank_has_a_new_gradient(on):
    problem = make(on, [150, 170], experts=8, top_k=3)
    for change in "nothing", "another gradient", "written to":
        assert all(map(all, on(_second_pass, problem, change))), change
    for same in on(_second_pass, problem, "matrices"):
        assert same[0] and not same[-1]  # Only the first experts' rows were saved.


def _accumulate(rank, setup, problems):
    first = problems[0].local(rank, setup.device)
    with setup.group(problems[0]) as group:
        leaves, addresses, separate = leaves_of({key: first[key] for key in MATRICES}), set(), []
        for leaf in leaves.values():
            leaf.grad_dtype = torch.float32
        for problem in problems:
            mine = problem.local(rank, setup.device)
            separate.append(torch.autograd.grad(forward(group, mine | leaves), list(leaves.values()), mine["grad"]))
            forward(group, mine | leaves).backward(mine["grad"])
            addresses.add(tuple(leaf.grad.data_ptr() for leaf in leaves.values()))
        rounded = step(group, first)
    assert len(addresses) == 1
    for index, (key, leaf) in enumerate(leaves.items()):
        parts = [each[index] for each in separate]
        torch.testing.assert_close(leaf.grad, sum(parts), rtol=1e-4, atol=1e-3)  # far below bfloat16's rounding
        assert parts[0].dtype == torch.float32 and not torch.equal(parts[0], parts[0].bfloat16().float())
        torch.testing.assert_close(parts[0].bfloat16(), rounded[key], rtol=2**-7, atol=1e-3)


@across(ONE_EACH + phases(1))
def test_float32_gradients_add_up_in_place_and_are_never_rounded(on):
    problems = [make(on, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    on(_accumulate, [replace(each, gate_up=problems[0].gate_up, down=problems[0].down) for each in problems])
