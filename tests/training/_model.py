"""A small MoE model, its twin in plain PyTorch, and the comparison of the two."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_ep

RANKS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, MAX_TOKENS = 4, 128, 64, 8, 2, 32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
NAMES = ("replicate", "shard", "ep")
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, torch_ep.checkpoint_policy)
CHECKPOINTS = {
    "none": lambda function, *args: function(*args),
    "full": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
}


def exhaustive(*values):
    """A case that adds little to those beside it, and runs only with `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


class Block(nn.Module):
    """The ids come from `scores`, small integers that no rounding can reorder. The weights come from the router."""

    def __init__(self, checkpointing="none", experts=EXPERTS, **settings):
        super().__init__()
        self.checkpointing = checkpointing
        self.dense = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, experts, bias=False)
        self.experts = torch_ep.nn.Experts(experts, HIDDEN, INTERMEDIATE, **settings)

    def forward(self, x, scores):
        return CHECKPOINTS[self.checkpointing](self.compute, x, scores)

    def compute(self, x, scores):
        h = self.dense(x)
        ids = scores.topk(TOP_K).indices
        y = self.experts(h, ids, self.router(h).gather(1, ids))
        y += x  # in place, as models with shared experts do
        return y


class Model(nn.Module):
    def __init__(self, layers=2, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(**settings) for _ in range(layers))
        self.first = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.skipped = None

    def forward(self, x, scores):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            x = x if index == self.skipped else block(x, scores)
        return self.finish(x)

    def finish(self, x):
        return x.to(torch.promote_types(x.dtype, torch.float32)).square().sum() / MAX_TOKENS


class PlainExperts(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate_up_proj, self.down_proj = experts.gate_up_proj, experts.down_proj

    def forward(self, x, ids, weights):
        gate, up = torch.einsum("th,eih->tei", x, self.gate_up_proj).chunk(2, dim=-1)
        out = torch.einsum("tei,ehi->teh", F.silu(gate) * up, self.down_proj)
        return (out.take_along_dim(ids[..., None], dim=1) * weights[..., None]).sum(1)


class OneProcess(nn.Module):
    """`model` in plain PyTorch, computing in `dtype` from weights in float32 or wider. Its loss is the ranks' mean."""

    def __init__(self, model, dtype, device):
        super().__init__()
        self.dtype = dtype
        self.model = copy.deepcopy(model).to(device, torch.promote_types(dtype, torch.float32))
        for block in self.model.blocks:
            block.checkpointing, block.experts = "none", PlainExperts(block.experts)

    def forward(self, batches):
        x, scores = map(torch.cat, zip(*batches, strict=True))
        weights = {name: weight.to(self.dtype) for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, (x.to(self.dtype), scores)) / len(batches)


def batch(seed, tokens, device, experts=EXPERTS):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    return x.to(device), torch.rand(tokens, experts, generator=generator).argsort().float().to(device)


def uneven_batches(seed, device):
    """One batch per rank. Sizes stay above 1, where a compiled graph serves them all."""
    sizes = [3, 17, MAX_TOKENS, 9]
    return [batch(seed * RANKS + rank, sizes[(rank + seed) % RANKS], device) for rank in range(RANKS)]


@functools.cache
def mesh_of(device, shape, names=NAMES):
    """Cached, since every new mesh costs a round of communicators."""
    return init_device_mesh(device, shape, mesh_dim_names=names)


def spread(model, device, shape=None, names=NAMES, mesh=None, **options):
    """`parallelize`, on the GPU with the kernels and in bfloat16."""
    if device == "cuda":
        options = {"backend": "cuda", **options}
        if options.get("fsdp", True):
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"max_tokens": MAX_TOKENS, "top_k": TOP_K, "timeout": 120, **options}
    return torch_ep.parallelize(model, mesh or mesh_of(device, shape, names), **options)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def gradients(model):
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def weights(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def assert_as_close_as(ours, plain, exact, factor=4):
    """Each of `ours` is at most `factor` times as far from `exact`, in float64, as plain PyTorch is."""
    assert ours.keys() == exact.keys()
    for name in exact:
        error, allowed = ((tensors[name].double() - exact[name]).norm().item() for tensors in (ours, plain))
        assert error <= factor * allowed, f"{name}: off by {error:.3g}, and plain PyTorch by {allowed:.3g}"


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)


def three_steps(model, loss_of, optimizer=sgd, micro_batches=2):
    """The first step's gradients and the last step's weights. `loss_of` takes the number of a micro-batch."""
    optimizer = optimizer(model.parameters())
    for step in range(3):
        for micro in range(micro_batches):
            if hasattr(model, "set_requires_gradient_sync"):  # the second step reduces every micro-batch
                model.set_requires_gradient_sync(step == 1 or micro == micro_batches - 1)
            loss_of(step * micro_batches + micro).backward()
        if step == 0:
            first = {f"gradient of {name}": grad for name, grad in gradients(model).items()}
        optimizer.step()
        optimizer.zero_grad()
    return first | weights(model)


def assert_trains_like_one_process(
    model, original, device, batches_of=uneven_batches, dtype=None, call=None, **settings
):
    """`original` is `model` as it was before `parallelize`."""
    rank = dist.get_rank()
    ours = three_steps(model, lambda seed: (call or model)(*batches_of(seed, device)[rank]), **settings)
    if rank == 0:  # The model is idle, so these optimizers' steps are no collective.
        plain, exact = (
            three_steps(twin.model, lambda seed, twin=twin: twin(batches_of(seed, device)), **settings)
            for twin in (OneProcess(original, each, device) for each in (dtype or DTYPES[device], torch.float64))
        )
        assert_as_close_as(ours, plain, exact)
    return ours


def on_ranks(ranks, function, device, *args):
    """Runs `function(rank, device, *args)` on the one pool of four processes that these tests share."""
    if device == "cuda":
        return ranks(function, RANKS, device, *args, device=device, process_backend="nccl")
    results, asked = zip(*ranks(_sharing_process_groups, RANKS, function, device, *args), strict=True)
    assert all(each == asked[0] for each in asked), "every rank must take part in making every process group"
    return list(results)


def _sharing_process_groups(rank, function, *args):
    """Meshes get one process group for each set of ranks, since every gloo group's thread wakes 100 times a second."""
    asked = []

    def new_group(ranks, **_):
        asked.append(tuple(ranks))
        return _process_group(asked[-1])

    with mock.patch("torch.distributed.device_mesh.new_group", new_group):
        return function(rank, *args), asked


@functools.cache
def _process_group(ranks):
    return dist.new_group(list(ranks))
