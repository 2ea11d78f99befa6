"""Activation checkpointing: what is rerun, and what is kept."""

import copy
import functools
import gc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import _CachingTorchDispatchMode, checkpoint, create_selective_checkpoint_contexts

import torch_ep
from tests.training import _model as m

TOKENS = 256


def allocated_by(function, device):
    """The result of `function`, and the bytes that it allocated and did not free."""
    if device == "cuda":
        gc.collect()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = function()
        return result, torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        result = function()
    events = recorded.profiler.kineto_results.events()
    return result, sum(event.nbytes() for event in events if event.name() == "[memory]")


def bytes_kept(device, checkpointing, compiled, saved_rows):
    """For backward, by a layer whose input is the caller's."""
    dtype = m.DTYPES[device]
    experts = torch_ep.nn.Experts(
        m.EXPERTS, m.HIDDEN, m.INTERMEDIATE, saved_rows=saved_rows, device=device, dtype=dtype
    )

    def compute(x, scores):
        weights, ids = scores.topk(m.TOP_K)
        return experts(x, ids, weights) + x

    def layer(x, scores):
        return m.CHECKPOINTS[checkpointing](compute, x, scores)

    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, scores = m.batch(0, TOKENS, device)
    inputs = x.to(dtype).requires_grad_(), scores.requires_grad_()
    layer(*inputs).sum().backward()
    y, allocated = allocated_by(lambda: layer(*inputs), device)
    y.sum().backward()  # frees the graph now, rather than in the next measurement
    return allocated - y.nbytes


@pytest.mark.parametrize("saved_rows", [None, 100, 0])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("checkpointing", m.CHECKPOINTS)
@pytest.mark.parametrize("device", m.DEVICES)
def test_bytes_kept(device, checkpointing, compiled, saved_rows):
    size = m.DTYPES[device].itemsize
    routing = TOKENS * m.TOP_K * (8 + 4)
    pre_activations = (TOKENS * m.TOP_K if saved_rows is None else saved_rows) * 2 * m.INTERMEDIATE * size
    output = TOKENS * m.HIDDEN * size
    least = {
        ("none", False): pre_activations + routing,
        ("full", False): 0,
        ("selective", False): pre_activations + routing + output,
    }.get((checkpointing, compiled), pre_activations)
    # A compiler may recompute the routing or keep it. An eager checkpoint keeps the state of the CPU's generator.
    slack = routing if compiled else 0 if checkpointing == "none" else torch.get_rng_state().nbytes
    assert least <= bytes_kept(device, checkpointing, compiled, saved_rows) <= least + slack


class Flipping(m.Block):
    """Changes one token's routing when it runs a second time."""

    runs = 0

    def compute(self, x, scores):
        self.runs += 1
        flipped = torch.arange(len(scores), device=scores.device)[:, None] < self.runs - 1
        return super().compute(x, torch.where(flipped, -scores, scores))


def flipped(rank, device, checkpointing):
    model = m.Model(layers=1)
    flipping = copy.deepcopy(model)
    flipping.blocks[0].checkpointing = checkpointing
    if rank == 1:
        flipping.blocks[0].__class__ = Flipping
    seen, loads = [], []
    for each in model, flipping:
        with m.spread(each, device, (1, 2, 2)) as group:
            each(*m.uneven_batches(0, device)[rank]).backward()
            group.check()
            seen.append(m.gradients(each))
            loads.append(int(group.expert_load.sum()))
    assert rank != 1 or flipping.blocks[0].runs == 2
    assert all(grad.isfinite().all() for grad in seen[1].values())
    return all(map(torch.equal, seen[0].values(), seen[1].values())), *loads


@pytest.mark.parametrize("device", m.DEVICES)
def test_the_policy_keeps_the_routing_of_the_forward_pass(ranks, device):
    for same_gradients, load, checkpointed_load in m.on_ranks(ranks, flipped, device, "selective"):
        assert same_gradients
        assert checkpointed_load == load


@pytest.mark.parametrize("device", m.DEVICES)
def test_a_full_checkpoint_survives_an_id_that_flips_in_the_rerun(ranks, device):
    same_gradients, loads, checkpointed_loads = zip(*m.on_ranks(ranks, flipped, device, "full"), strict=True)
    assert not any(same_gradients)
    assert checkpointed_loads == loads


def test_the_policy_lets_a_router_normalise_in_place():
    def router(logits):
        values = logits.topk(4).values  # the first op that the policy sees
        values /= 3
        values = values.softmax(1).topk(2).values
        values /= values.sum(1, keepdim=True)
        return values.square().sum()

    logits = torch.randn(5, 8, requires_grad=True)
    grads = [torch.autograd.grad(m.CHECKPOINTS[kind](router, logits), logits)[0] for kind in ("none", "selective")]
    assert torch.equal(*grads)


def test_other_policies_keep_torchs_check_of_a_changed_topk():
    def router(logits):
        return logits.topk(2).values.div_(3).square().sum()

    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.topk.default])
    loss = checkpoint(router, torch.randn(5, 8, requires_grad=True), use_reentrant=False, context_fn=contexts)
    with pytest.raises(RuntimeError, match="has been mutated"):
        loss.backward()


def test_another_library_may_register_a_rule_for_topk():
    seen = []

    def rule(mode, op, types, args, kwargs):
        seen.append(op)
        return mode.__torch_dispatch__(op, types, args, kwargs)

    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_torch_dispatch("aten::topk", _CachingTorchDispatchMode, rule, lib=library)
        m.CHECKPOINTS["selective"](lambda logits: logits.topk(2).values, torch.randn(5, 8, requires_grad=True))
    assert seen == [torch.ops.aten.topk.default]
