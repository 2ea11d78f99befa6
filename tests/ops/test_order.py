"""A compiled rank runs the same collectives as an eager one, in the same order."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._functorch import config as functorch_config
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torch_ep
from torch_ep._compat import TORCH, inductor


@pytest.fixture
def world(group):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def step(function, *inputs):
    """Forward and backward."""
    outputs = [output for output in function(*inputs) if output.requires_grad]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if not outputs:
        return []
    return outputs, torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs], allow_unused=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("grad", [False, True])
def test_unused_and_twin_ops_all_run(group, routing, experts, trace, backend, grad):
    def model(x, ids, weights, gate_up, down):
        torch_ep.dispatch(x, ids, weights, group, capacity=12)
        torch_ep.rail_barrier(group)
        torch_ep.rail_barrier(group)
        torch_ep.mega_moe(x, ids, weights, gate_up, down, group)
        return [torch_ep.mega_moe(x, ids, weights, gate_up, down, group) for _ in range(2)]

    inputs, compiled = (*routing(5), *experts), torch.compile(model, backend=backend, fullgraph=True)
    with torch.set_grad_enabled(grad):
        step(compiled, *inputs)
        calls = trace(step, compiled, *inputs)[1]
    assert calls == ["dispatch 5", *["rail_barrier 0"] * 2, *["mega_moe 5"] * 3, *["_mega_moe_backward 5"] * 2 * grad]


def independent(group, world, x0, ids0, weights0, x1, ids1, weights1, x2, ids2, weights2, other, capacity=None):
    """Three layers that share nothing, interleaved so that any other order would need less memory."""
    first = torch_ep.dispatch(x0, ids0, weights0, group, capacity=capacity or ids0.numel())
    second = torch_ep.dispatch(x1, ids1, weights1, group, capacity=capacity or ids1.numel())
    total = collectives.all_reduce(other @ other, "sum", world)
    torch_ep.rail_barrier(group)
    third = torch_ep.dispatch(x2, ids2, weights2, group, capacity=capacity or ids2.numel())
    outputs = [torch_ep.combine(routed.rows, routed.handle, group) for routed in (second, first, third)]
    last = collectives.all_reduce(other.T @ other, "sum", world)
    return *outputs, first.weights, second.weights, third.weights, total @ total, last @ other


def orders(group, world, routing, trace, sizes, grad):
    """Eager's calls and Inductor's, whose results must agree."""
    inputs = [tensor for tokens in sizes for tensor in routing(tokens)] + [torch.randn(64, 64)]
    model = functools.partial(independent, group, world)
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    with torch.set_grad_enabled(grad):
        step(compiled, *inputs)
        (wanted, eager_calls), (got, calls) = trace(step, model, *inputs), trace(step, compiled, *inputs)
    assert_close(got, wanted)
    assert len(eager_calls) == (15 if grad else 9)
    return eager_calls, calls


@pytest.mark.parametrize(("sizes", "grad"), [((400, 3, 60), True), ((3, 60, 400), True), ((60, 400, 3), False)])
def test_independent_ops_and_all_reduces_keep_their_order(group, world, routing, trace, sizes, grad):
    eager_calls, calls = orders(group, world, routing, trace, sizes, grad)
    assert calls == eager_calls


@pytest.mark.skipif(TORCH >= (2, 14), reason="Inductor keeps effects in order")
def test_control_effects_alone_do_not_keep_the_order(group, world, routing, trace, monkeypatch):
    monkeypatch.setattr(inductor, "_chain", lambda graph, ops: None)
    eager_calls, calls = orders(group, world, routing, trace, (400, 3, 60), True)
    assert sorted(calls) == sorted(eager_calls) and calls != eager_calls


def _rank_one_may_compile(rank, compiled):
    torch.manual_seed(rank)
    sizes = [(3, 60, 400), (400, 3, 60)][rank]
    inputs = [t for size in sizes for t in (torch.randn(size, 16), torch.randint(4, (size, 2)), torch.rand(size, 2))]
    leaves = [x.requires_grad_() for x in inputs[::3]] if rank == 0 else []
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=400, device="cpu", timeout=120) as group:
        model = functools.partial(independent, group, dist.group.WORLD, capacity=1000)
        if compiled and rank == 1:
            model = torch.compile(model, fullgraph=True, dynamic=False)
        outputs = model(*inputs, torch.randn(64, 64))
        sum(output.square().sum() for output in outputs[:6]).backward()
        group.check()
    return [output.detach() for output in outputs] + [leaf.grad for leaf in leaves]


def test_an_eager_rank_stays_in_step_with_a_compiled_one_that_needs_no_gradient(ranks):
    assert_close(ranks(_rank_one_may_compile, 2, True), ranks(_rank_one_may_compile, 2, False))


def block(group, x, ids, weights, gate_up, down):
    weights = weights * (x @ down[0, :, :2]).sigmoid()
    routed = torch_ep.dispatch(x.sin(), ids, weights, group, capacity=12)
    torch_ep.rail_barrier(group)
    x = torch_ep.combine(routed.rows.cos(), routed.handle, group, weights=routed.weights)
    return (torch_ep.mega_moe(x, ids, weights, gate_up, down, group).sin(),)


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    return {"context_fn": contexts}


@pytest.mark.parametrize("how", ["full", "selective", "budget"])
def test_compiled_recomputation_reruns_no_op(group, routing, experts, trace, how):
    inputs, plain = (*routing(5), *experts), functools.partial(block, group)
    options = selective(CheckpointPolicy.MUST_RECOMPUTE) if how == "selective" else {}

    def model(*inputs):
        return plain(*inputs) if how == "budget" else checkpoint(block, group, *inputs, use_reentrant=False, **options)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with functorch_config.patch(activation_memory_budget=0.1 if how == "budget" else 1.0):
        step(compiled, *inputs)
    (wanted, eager_calls), (got, calls) = trace(step, plain, *inputs), trace(step, compiled, *inputs)
    assert calls == eager_calls and len(calls) == 7
    assert_close(got, wanted)


def test_an_eager_checkpoint_reruns_the_ops(group, routing, experts, trace):
    inputs, plain = (*routing(5), *experts), functools.partial(block, group)
    wanted, plain_calls = trace(step, plain, *inputs)
    got, calls = trace(step, functools.partial(checkpoint, plain, use_reentrant=False), *inputs)
    assert calls == plain_calls[:4] + plain_calls
    assert_close(got, wanted, rtol=0, atol=0)
