"""FSDP2, checkpointing and `fullgraph=True` together, from the very first call."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torch_ep
from tests.training import _model as m

# Inductor, with dynamic sizes, takes each mesh once and each kind of checkpointing once. aot_eager, which partitions
# the graph the same way in a fraction of the time, takes the other pairs.
INDUCTOR = {(1, 1, 4): "none", (1, 2, 2): "selective", (2, 1, 2): "full"}


def compile_blocks(model, backend):
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=backend == "inductor", backend=backend)


def steady_batches(seed, device):
    """Sizes differ between ranks but not between steps, for static graphs."""
    return m.uneven_batches(seed * m.RANKS, device)


def train(rank, device, shape, checkpointing):
    model = m.Model(checkpointing=checkpointing)
    original = copy.deepcopy(model)
    with m.spread(model, device, shape) as group:
        inductor = INDUCTOR[shape] == checkpointing
        compile_blocks(model, "inductor" if inductor else "aot_eager")
        m.assert_trains_like_one_process(model, original, device, m.uneven_batches if inductor else steady_batches)
        return int(group.expert_load.sum())


def rows_without_reruns(micro_batches):
    return micro_batches * 2 * m.TOP_K * sum(len(x) for x, _ in m.uneven_batches(0, "cpu"))


@pytest.mark.parametrize("checkpointing", m.CHECKPOINTS)
@pytest.mark.parametrize("shape", INDUCTOR, ids=str)
@pytest.mark.parametrize("device", m.DEVICES)
def test_gradients_and_three_steps_match_one_process(ranks, device, shape, checkpointing):
    loads = m.on_ranks(ranks, train, device, shape, checkpointing)
    assert sum(loads) == rows_without_reruns(6)  # an eager full checkpoint would double it


def one_rank_eager(rank, device, checkpointing):
    model = m.Model(checkpointing=checkpointing)
    original = copy.deepcopy(model)
    with m.spread(model, device, (1, 1, 4)) as group:
        if rank > 0:
            compile_blocks(model, "aot_eager")
        if checkpointing == "full":
            with pytest.raises(torch_ep.OutOfStepError):
                m.assert_trains_like_one_process(model, original, device, steady_batches)
        else:
            m.assert_trains_like_one_process(model, original, device, steady_batches)
        return int(group.expert_load.sum())


@pytest.mark.parametrize("device", m.DEVICES)
def test_the_policy_keeps_an_eager_rank_in_step_with_compiled_ones(ranks, device):
    assert sum(m.on_ranks(ranks, one_rank_eager, device, "selective")) == rows_without_reruns(6)


def test_without_the_policy_they_go_out_of_step(ranks):
    m.on_ranks(ranks, one_rank_eager, "cpu", "full")


def wrapped_first(rank, device):
    model = m.Model(layers=1)
    twins = [m.OneProcess(model, dtype, device) for dtype in (torch.float32, torch.float64)]
    torch.compiler.reset()
    model.blocks[0] = torch.compile(checkpoint_wrapper(model.blocks[0]), fullgraph=True, backend="aot_eager")
    batches = m.uneven_batches(0, device)
    with m.spread(model, device, (1, 2, 2)):
        model(*batches[rank]).backward()
    for twin in twins:
        twin(batches).backward()
    plain, exact = (m.gradients(twin.model) for twin in twins)
    m.assert_as_close_as(dict(zip(exact, m.gradients(model).values(), strict=True)), plain, exact)


def test_blocks_that_were_wrapped_before_parallelize(ranks):
    m.on_ranks(ranks, wrapped_first, "cpu")
