"""FSDP2, checkpointing and `fullgraph=True` together, from the very first call."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torch_ep
from tests.training import _model as m

# aot_eager partitions a graph as Inductor does, in a fraction of the time. Inductor gets dynamic sizes.
CASES = [
    ("cpu", (1, 1, 4), "none", "aot_eager"),
    ("cpu", (2, 1, 2), "full", "aot_eager"),
    ("cpu", (1, 2, 2), "selective", "aot_eager"),
    m.exhaustive("cpu", (1, 2, 2), "selective", "inductor"),  # The demo runs Inductor too.
    pytest.param("cuda", (1, 1, 4), "none", "aot_eager", marks=pytest.mark.gpu),
    pytest.param("cuda", (2, 1, 2), "full", "aot_eager", marks=pytest.mark.gpu),
    pytest.param("cuda", (1, 2, 2), "selective", "inductor", marks=pytest.mark.gpu),
]


def compile_blocks(model, backend, dynamic=False):
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=dynamic, backend=backend)


def steady_batches(seed, device):
    """Sizes differ between ranks but not between steps, for static graphs."""
    return m.uneven_batches(seed * m.RANKS, device)


def train(rank, device, shape, checkpointing, backend):
    model = m.Model(checkpointing=checkpointing)
    original, batches = copy.deepcopy(model), m.uneven_batches if backend == "inductor" else steady_batches
    with m.spread(model, device, shape) as group:
        # Unless a plain checkpoint would rerun their ops, eager ranks stay in step with a compiled one.
        if rank == 1 or checkpointing == "full":
            compile_blocks(model, backend, dynamic=backend == "inductor")
        m.assert_trains_like_one_process(model, original, device, batches)
        return group._entry().calls, int(group.expert_load.sum())


def assert_no_reruns(results):
    """Six micro-batches go forward and backward through two layers."""
    calls, loads = zip(*results, strict=True)
    assert calls == (6 * 2 * 2,) * m.RANKS
    assert sum(loads) == 6 * 2 * m.TOP_K * sum(len(x) for x, _ in m.uneven_batches(0, "cpu"))


@pytest.mark.parametrize(("device", "shape", "checkpointing", "backend"), CASES, ids=str)
def test_gradients_and_three_steps_match_one_process(ranks, device, shape, checkpointing, backend):
    assert_no_reruns(m.on_ranks(ranks, train, device, shape, checkpointing, backend))


def whole_model(rank, device):
    model = m.Model(layers=1)
    twins, batches = (
        [m.OneProcess(model, dtype, device) for dtype in (torch.float32, torch.float64)],
        steady_batches(0, device),
    )
    with m.spread(model, device, (1, 1, 4)):
        compile_blocks(model, "eager")
        for unit in model, *model.blocks:
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1.0)
        model(*batches[rank]).backward()
        torch.compile(model, backend="eager")(*batches[rank]).backward()
    for twin in twins:
        (twin(batches) * m.RANKS * 2).backward()
    m.assert_as_close_as(m.gradients(model), *(m.gradients(twin.model) for twin in twins))


def test_a_compiled_root_and_a_compiled_blocks_divide_factor(ranks):
    m.on_ranks(ranks, whole_model, "cpu")


def one_rank_compiled(rank, device):
    model = m.Model(layers=1, checkpointing="full")
    with m.spread(model, device, (1, 1, 4)) as group:
        if rank == 1:
            compile_blocks(model, "aot_eager")
        model(*m.batch(rank, 8, device)).backward()
        with pytest.raises(torch_ep.OutOfStepError):
            group.check()


def test_without_the_policy_eager_and_compiled_ranks_go_out_of_step(ranks):
    m.on_ranks(ranks, one_rank_compiled, "cpu")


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
