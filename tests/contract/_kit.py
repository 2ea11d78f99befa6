"""A layer's inputs on all ranks, one rank's step over them, and the comparison with float64.

A step takes one of three paths. "fused" is `mega_moe`. "routed" is dispatch and combine around experts that multiply
a row by 1 + expert / E. "both" is their sum, with a rail barrier between.
"""

import math
from dataclasses import dataclass, field, replace

import torch

import torch_ep
from torch_ep.testing._reference import plain_moe

PER_TOKEN = ("x", "weights")
PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")


@dataclass(frozen=True)
class Problem:
    """On the CPU. Lists go by rank, and the experts' tensors hold all experts."""

    x: list
    ids: list
    weights: list
    grad: list
    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    options: dict = field(default_factory=dict)  # activation and interleaved

    def routed(self, ids):
        """The same, with these ids on each rank."""
        return replace(self, ids=[torch.as_tensor(new).view_as(old) for new, old in zip(ids, self.ids, strict=True)])

    def local(self, rank, device):
        share = len(self.down) // len(self.x)
        tensors = {key: getattr(self, key)[rank] for key in (*PER_TOKEN, "ids", "grad")}
        for key in PER_EXPERT:
            if getattr(self, key) is not None:
                tensors[key] = getattr(self, key)[rank * share : (rank + 1) * share]
        return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}


def make(on, tokens=None, *, experts=16, top_k=4, hidden=128, inner=64, dtype=None, biases=False, seed=0, **options):
    """Values of order 1. Ids are random, so they repeat within a token, and some are -1."""
    generator = torch.Generator().manual_seed(seed)
    tokens = [37 + 29 * (rank % 4) for rank in range(on.size)] if tokens is None else tokens

    width = 2 * inner if options.get("activation", torch_ep.SwiGLU()).gated else inner

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(dtype or on.dtype)

    return Problem(
        x=[normal(count, hidden) for count in tokens],
        ids=[torch.randint(-1, experts, (count, top_k), generator=generator) for count in tokens],
        weights=[torch.rand(count, top_k, generator=generator) for count in tokens],
        grad=[normal(count, hidden) for count in tokens],
        gate_up=normal(experts, width, hidden, scale=hidden**-0.5),
        down=normal(experts, hidden, inner, scale=inner**-0.5),
        gate_up_bias=normal(experts, width) if biases else None,
        down_bias=normal(experts, hidden) if biases else None,
        options=options,
    )


def forward(group, tensors, path="fused", capacity=None, align=1, headroom=2, tag=0, **options):
    x, ids, weights = tensors["x"], tensors["ids"], tensors["weights"]
    if path != "routed":
        gate_up = (tensors["gate_up"], tensors["up"]) if "up" in tensors else tensors["gate_up"]
        biases = {key: tensors.get(key) for key in ("gate_up_bias", "down_bias")}
        options = {**options, **biases}
        y = torch_ep.mega_moe(x, ids, weights, gate_up, tensors["down"], group, headroom=headroom, tag=tag, **options)
        if path == "fused":
            return y
        torch_ep.rail_barrier(group, tag=3)
    routed = torch_ep.dispatch(x, ids, weights, group, capacity=capacity, align=align, headroom=headroom, tag=tag)
    share = routed.offsets.shape[0]
    rows = torch.arange(routed.rows.shape[0], device=x.device)
    experts = group.rank * share + (rows[:, None] >= routed.offsets).sum(1, keepdim=True)
    scaled = (routed.rows * (1 + experts.double() / (share * group.world_size))).to(x.dtype)
    z = torch_ep.combine(scaled, routed.handle, group, weights=routed.weights, headroom=headroom, tag=tag)
    return z if path == "routed" else y + z


def leaves_of(tensors, frozen=()):
    return {key: value.detach().requires_grad_(key not in {"ids", "grad", *frozen}) for key, value in tensors.items()}


def backward(y, leaves):
    """y, and each gradient that came."""
    if y.requires_grad:
        y.backward(leaves["grad"])
    result = {"y": y.detach()} | {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
    if "up" in result:
        result["gate_up"] = torch.cat([result["gate_up"], result.pop("up")], dim=1)
    return result


def step(group, tensors, frozen=(), layer=forward, **options):
    leaves = leaves_of(tensors, frozen)
    return backward(layer(group, leaves, **options), leaves)


def float32_gradients(group, tensors):
    """The matrices', summed over two backward passes."""
    leaves = leaves_of(tensors)
    leaves["gate_up"].grad_dtype = leaves["down"].grad_dtype = torch.float32
    for _ in range(2):
        forward(group, leaves).backward(tensors["grad"])
    return {key: leaves[key].grad for key in ("gate_up", "down")}


def to_cpu(result):
    return {key: value.cpu() for key, value in result.items()}


def warm_up(rank, setup, problem, path="both"):
    """Compiles the kernels and connects NCCL, which a short timeout has no room for."""
    with setup.group(problem) as group:
        step(group, problem.local(rank, setup.device), path=path)
        group.check()


def run_steps(rank, setup, problems, options):
    """One step of each problem, on one group and one workspace."""
    with setup.group(problems[0], max_tokens=max(1, *(len(x) for each in problems for x in each.x))) as group:
        assert group._backend.name == setup.backend
        # Holding the workspace keeps a new one from taking its address.
        workspace = group._backend.workspace if setup.backend == "cuda" else None
        results = [step(group, each.local(rank, setup.device), **each.options, **options) for each in problems]
        group.check()
        assert workspace is None or group._backend.workspace.data_ptr() == workspace.data_ptr()
    return [to_cpu(result) for result in results]


def verify(on, *problems, path="fused", **options):
    """Runs and checks each problem. Returns the first one's results."""
    by_problem = list(zip(*on(run_steps, problems, {"path": path, **options}), strict=True))
    for problem, results in zip(problems, by_problem, strict=True):
        check(on, problem, results, path)
    return by_problem[0]


def _plain(problem, path, dtype, device):
    """All ranks' tokens through plain PyTorch in one process."""
    whole = {key: torch.cat(getattr(problem, key)) for key in (*PER_TOKEN, "ids", "grad")}
    whole |= {key: getattr(problem, key) for key in PER_EXPERT if getattr(problem, key) is not None}
    leaves = leaves_of({key: value.to(device, None if key == "ids" else dtype) for key, value in whole.items()})
    x, ids, weights = leaves["x"], leaves["ids"], leaves["weights"]
    y = 0
    if path != "routed":
        options = problem.options.get("activation", torch_ep.SwiGLU()), problem.options.get("interleaved", False)
        biases = leaves.get("gate_up_bias"), leaves.get("down_bias")
        y = plain_moe(x, ids, weights, leaves["gate_up"], leaves["down"], *options, *biases, dtype)
    if path != "fused":
        factors = (1 + ids.double() / len(problem.down)).to(dtype)
        for slot in torch.where(ids >= 0, weights * factors, 0).unbind(1):
            y = y + slot[:, None] * x
    return backward(y, leaves)


def check(on, problem, results, path="fused", frozen=None):
    """Errors must stay within a multiple of plain PyTorch's in the same dtype. `frozen` is per rank."""
    dtype = problem.down.dtype
    exact, plain = (_plain(problem, path, each, on.device) for each in (torch.float64, dtype))
    frozen = frozen or [()] * len(results)
    for rank, result in enumerate(results):
        assert set(result) == set(exact) - set(frozen[rank]), f"rank {rank}"
    for key, want in exact.items():
        sizes = [len(want) // len(results)] * len(results) if key in PER_EXPERT else list(map(len, problem.x))
        parts = want.split(sizes)
        got = []
        for rank, (result, part) in enumerate(zip(results, parts, strict=True)):
            if key in result:
                assert result[key].shape == part.shape, f"{key} on rank {rank}"
                assert result[key].dtype == (problem.weights[rank].dtype if key == "weights" else dtype), key
            got.append(result[key].to(part) if key in result else part)
        if want.numel():
            # A router weight's gradient is a sum of H terms of order 1, however small it comes out.
            _assert_near(key, torch.cat(got), want, plain[key], math.sqrt(problem.down.shape[1]) * (key == "weights"))


def _assert_near(key, got, want, plain, least_scale):
    # One rounding is the floor, since plain PyTorch can be exact by luck on a handful of numbers.
    # In float64 it is the reference itself, so there the floor has to cover another order of summation.
    eps = torch.finfo(plain.dtype).eps * (64 if plain.dtype == torch.float64 else 1)
    for name, size, multiple in (("rms", lambda t: t.square().mean().sqrt(), 2), ("max", lambda t: t.abs().max(), 4)):
        error, allowed = size(got - want), multiple * size(plain - want) + eps * max(size(want), least_scale)
        assert error <= allowed, f"{key}: {name} error {error:.3g}, allowed {allowed:.3g}"


def assert_same_bits(got, want, what=""):
    assert got.keys() == want.keys(), what
    for key in want:
        assert torch.equal(got[key], want[key]), f"{key} differs {what}"


def caught(group, action):
    """The fault that `action` or the `check()` after it raises, if any."""
    try:
        action()
        group.check()
    except torch_ep.Error as error:
        return error.with_traceback(None)
    return None
