"""Each option and setter of FSDP, against each place where experts can sit. All of them must match one process."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.tensor import Shard

import torch_ep
from tests.training import _model as m

H, E = 16, 4


def experts():
    return torch_ep.nn.Experts(E, H, 8)


class Subclass(torch_ep.nn.Experts):
    def __init__(self):
        super().__init__(E, H, 8)
        self.shared, self.scale = nn.Linear(H, H), nn.Parameter(torch.rand(H))

    def forward(self, x, ids, weights):
        return super().forward(x, ids, weights) * self.scale + self.shared(x)


class Block(nn.Module):
    def __init__(self, experts, **borrowed):
        super().__init__()
        self.router, self.experts, self.borrowed = nn.Linear(H, E, bias=False), experts, nn.ModuleDict(borrowed)

    def forward(self, x, ids):
        for module in self.borrowed.values():
            x = x + module(x)
        return x + self.experts(x, ids, self.router(x).float().softmax(1).gather(1, ids))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, H)

    def forward(self, x, ids):
        return x + self.linear(x)


class Everywhere(nn.Module):
    """Experts in a list's block, in a subclass, tied, in a block that is in no list, and directly under the root."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, between = nn.Linear(H, H), nn.Linear(H, H)
        self.blocks = nn.ModuleList([Block(experts(), head=self.head, between=between), Dense(), Block(Subclass())])
        self.blocks.append(Block(experts(), between=between))
        self.loose = Block(experts())
        self.loose.experts.down_proj = self.blocks[3].experts.down_proj
        self.experts = experts()

    def forward(self, x, ids):
        for block in *self.blocks, self.loose:
            x = block(x, ids).to(x.dtype)
        return (
            self.head(x + self.experts(x, ids, torch.full(ids.shape, 1 / 3, device=x.device))).float().square().mean()
        )


class OnlyUnderTheRoot(Block):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(experts())

    def forward(self, x, ids):
        return super().forward(x, ids).float().square().mean()


def batch(seed, device):
    x, scores = m.batch(seed, 6, device, E)
    return x[:, :H], scores.topk(m.TOP_K).indices


@functools.cache
def expected(kind):
    model = kind()
    for seed in range(2 * m.RANKS):
        (model(*batch(seed, "cpu")) / m.RANKS).backward()
    return m.gradients(model)


def units(model, experts_too=True):
    every = [module for module in model.modules() if isinstance(module, FSDPModule)]
    return [unit for unit in every if experts_too or not isinstance(unit, torch_ep.nn.Experts)]


def on_each(name, *args, experts_too=False, **kwargs):
    def apply(model):
        for unit in units(model, experts_too):
            getattr(unit, name)(*args, **kwargs)

    return apply


def if_torch_has(**setters):
    return [on_each(name, value) for name, value in setters.items() if hasattr(FSDPModule, name)]


def prefetch(model):
    chain = [unit for unit in units(model, False) if unit is not model]
    for first, second in itertools.pairwise(chain):
        first.set_modules_to_forward_prefetch([second])
        second.set_modules_to_backward_prefetch([first])


FORCE_SUMS = on_each("set_force_sum_reduction_for_comms", True)  # gloo cannot multiply as it sums

# name: options, setters, the same between the two micro-batches, and the factor that they put on every gradient
CASES = {
    "defaults": ({}, [], [], 1),
    "mixed precision": ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)}, [], [], 1),
    "offload": ({"offload_policy": CPUOffloadPolicy(pin_memory=False)}, [], [], 1),
    "reshard the root too": ({"reshard_after_forward": True}, [prefetch], [], 1),
    "reshard to two ranks": ({"reshard_after_forward": 2}, [], [], 1),
    "last dimension": ({"shard_placement_fn": lambda parameter: Shard(parameter.ndim - 1)}, [], [], 1),
    "sums": ({}, [FORCE_SUMS, on_each("set_gradient_divide_factor", 1.0, experts_too=True)], [], m.RANKS),
    "a factor on the blocks": ({}, [FORCE_SUMS, on_each("set_gradient_divide_factor", 8.0)], [], m.RANKS / 8),
    "its older name": ({}, [FORCE_SUMS, on_each("set_reduce_scatter_divide_factor", 8.0)], [], m.RANKS / 8),
    "buffers, groups and streams": (
        {},
        if_torch_has(
            set_reduce_scatter_unused_params=True,
            set_reduce_scatter_max_input_buffers=2,
            set_separate_reduce_scatter_group=True,
            set_keep_unsharded_storage=True,
            set_unshard_in_current_stream=True,
        ),
        [],
        1,
    ),
    "all-reduce hook": ({}, [on_each("set_all_reduce_hook", lambda grad: grad.mul_(3))], [], 3),
    "accumulate gathered": (
        {"reshard_after_forward": False},
        [
            on_each("set_requires_gradient_sync", False, recurse=False),
            on_each("set_reshard_after_backward", False, recurse=False),
            on_each("set_is_last_backward", False),
        ],
        [
            on_each("set_requires_gradient_sync", True, recurse=False),
            on_each("set_reshard_after_backward", True, recurse=False),
            on_each("set_is_last_backward", True),
        ],
        1,
    ),
    "accumulate shards": (
        {},
        [
            on_each("set_requires_all_reduce", False, recurse=False),
            on_each("set_reshard_after_forward", False, recurse=False),
            on_each("set_unshard_in_backward", False),
        ],
        [on_each("set_requires_all_reduce", True, recurse=False)],
        1,
    ),
}


def assert_gradients(model, kind, factor, tolerance, what):
    ours, exact = m.gradients(model), expected(kind)
    assert list(ours) == list(exact), what
    for name, grad in exact.items():
        error = ((ours[name] - factor * grad).norm() / (factor * grad).norm()).item()
        assert error < tolerance, f"{what}: {name} is off by {error:.2g}"


def matrix(rank, device, shape, names):
    for name in names:
        options, before, between, factor = CASES[name]
        for kind in Everywhere, OnlyUnderTheRoot:
            model = kind()
            with m.spread(model, device, shape, **options):
                for micro, setters in enumerate([before, between]):
                    for setter in setters:
                        setter(model)
                    model(*batch(micro * m.RANKS + rank, device)).backward()
                rounded = device == "cuda" or "mp_policy" in options  # to bfloat16, through six layers
                assert_gradients(model, kind, factor, 0.05 if rounded else 1e-5, f"{name}, {kind.__name__}")


@pytest.mark.parametrize("shape", [pytest.param((1, 1, 4), marks=pytest.mark.exhaustive), (1, 2, 2)], ids=str)
def test_each_option_and_setter_in_each_place(ranks, shape):
    m.on_ranks(ranks, matrix, "cpu", shape, list(CASES))


def test_those_that_concern_replicas(ranks):
    m.on_ranks(ranks, matrix, "cpu", (2, 1, 2), ["sums", "all-reduce hook", "accumulate shards"])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2)], ids=str)
def test_options_and_setters_on_the_kernels(ranks, shape):
    m.on_ranks(ranks, matrix, "cuda", shape, ["defaults", "sums", "accumulate gathered"])


def reach(rank, device):
    model = Everywhere()
    with m.spread(model, device, (1, 2, 2)):
        block, inner = model.blocks[0], model.blocks[0].experts
        assert [isinstance(each, FSDPModule) for each in (*model.blocks, model.loose)] == [True] * 4 + [False]

        comms = _fsdp_collectives.DefaultAllGather(), _fsdp_collectives.DefaultReduceScatter()
        gather, scatter = (mock.Mock(side_effect=comm, allocate=comm.allocate) for comm in comms)
        block.set_custom_all_gather(gather)
        block.set_custom_reduce_scatter(scatter)
        model(*batch(rank, device)).backward()
        for comm in gather, scatter:
            assert {call.kwargs["group"].size() for call in comm.call_args_list} == {2, 4}

        block.unshard(async_op=True).wait()
        assert inner.down_proj.to_local().shape == (E // 2, H, 8)
        block.reshard()
        assert inner.down_proj.to_local().numel() == E * H * 8 // m.RANKS
        with pytest.raises(RuntimeError, match="along with the block that holds them"):
            inner(*batch(rank, device), torch.ones(6, m.TOP_K))


def test_a_blocks_methods_reach_its_experts(ranks):
    m.on_ranks(ranks, reach, "cpu")


def unrounded(rank, device, shape):
    model, seen = Everywhere(), []

    def spy(x, ids, weights, gate_up, *args, **kwargs):
        seen.append((x.dtype, gate_up.dtype, weights.dtype, torch.equal(weights, weights.bfloat16().float())))
        return torch_ep.mega_moe(x, ids, weights, gate_up, *args, **kwargs)

    policy = MixedPrecisionPolicy(torch.bfloat16)
    with m.spread(model, device, shape, mp_policy=policy), mock.patch("torch_ep.nn.mega_moe", spy):
        model(*batch(rank, device))
    assert seen == [(torch.bfloat16, torch.bfloat16, torch.float32, False)] * 5


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2)], ids=str)
def test_mixed_precision_never_rounds_the_routers_weights(ranks, shape):
    m.on_ranks(ranks, unrounded, "cpu", shape)


def ignored(rank, device):
    model = OnlyUnderTheRoot()
    alone = copy.deepcopy(model)
    with m.spread(model, device, (1, 2, 2), ignored_params=set(model.parameters())) as group:
        model(*batch(rank, device)).backward()
    alone(*batch(rank, device)).backward()
    torch.testing.assert_close(model.router.weight.grad, alone.router.weight.grad)
    dist.all_reduce(alone.experts.down_proj.grad, group=m.mesh_of(device, (1, 2, 2)).get_group("ep"))
    own = slice(group.local_experts.start, group.local_experts.stop)
    torch.testing.assert_close(model.experts.down_proj.grad.to_local(), alone.experts.down_proj.grad[own] / 2)


def test_ignored_parameters_are_left_to_the_caller(ranks):
    m.on_ranks(ranks, ignored, "cpu")
