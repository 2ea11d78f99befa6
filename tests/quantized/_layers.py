"""Quantised layers over the contract suite's problems, and what they are compared with.

Each new shape, format, layout and direction is a kernel to compile, so the tests share these few.
"""

from dataclasses import replace

import torch

import torch_ep
from tests.contract import _kit
from tests.contract._setups import cpu_threads, gloo, phases
from torch_ep.testing._reference import _activate

EVERY_SIZE = cpu_threads(1) + gloo(2) + phases(1, 4)
FORMATS = ("fp8", "mxfp4")
MATRICES = ("gate_up", "up", "down")
SIZES = {"fp8": {"hidden": 400, "inner": 208}, "mxfp4": {"hidden": 416, "inner": 160}}  # all end in short blocks


def make(on, kind, tokens=None, **options):
    return _kit.make(on, tokens, **{"experts": 4, "top_k": 2} | SIZES[kind] | options)


def gpt_oss(on, **options):
    """Biases large enough to reach the clamps. 320 ends in half a block like 2880, and is quick on a CPU."""
    size, activation = 2880 if on.device == "cuda" else 320, torch_ep.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
    options |= {"activation": activation, "interleaved": True}
    problem = _kit.make(on, experts=4, top_k=2, hidden=size, inner=size, biases=True, **options)
    return replace(problem, gate_up_bias=4 * problem.gate_up_bias)


def quantized(tensors, kind):
    return tensors | {key: torch_ep.quantize(tensors[key], kind) for key in MATRICES if key in tensors}


def step(group, tensors, **options):
    """y and the gradients, for tensors whose matrices are quantised."""
    matrices = {key: tensors[key] for key in MATRICES if key in tensors}
    leaves = _kit.leaves_of({key: value for key, value in tensors.items() if key not in matrices})
    return _kit.to_cpu(_kit.backward(_kit.forward(group, leaves | matrices, **options), leaves))


def run(rank, setup, problem, kind, pair=False, gradients=True):
    tensors = problem.local(rank, setup.device)
    if pair:
        tensors["gate_up"], tensors["up"] = tensors["gate_up"].chunk(2, dim=1)
    with setup.group(problem) as group, torch.set_grad_enabled(gradients):
        assert group._backend.name == setup.backend
        result = step(group, quantized(tensors, kind), **problem.options)
        group.check()
    return result


def dequantized(on, problem, kind, pair=False):
    """The problem that the quantised one stands for, with float64 matrices on the device."""

    def rounded(matrices):
        return torch_ep.dequantize(torch_ep.quantize(matrices.to(on.device), kind), torch.float64)

    gate_up = torch.cat([rounded(part) for part in problem.gate_up.chunk(2 if pair else 1, dim=1)], dim=1)
    options = {key: value for key, value in problem.options.items() if key != "fp8_activations"}
    return replace(problem, gate_up=gate_up, down=rounded(problem.down), options=options)


def through_fp8(rows, by_inverse=False):
    """The kernels multiply `by_inverse` of the scale, which breaks some ties the other way."""
    parts = []
    for block in rows.float().split(128, dim=1):
        most = block.abs().amax(1, keepdim=True).clamp(min=1e-30)
        scale = most * (1 / 448) if by_inverse else most / 448
        parts.append((block * (1 / scale) if by_inverse else block / scale).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(parts, dim=1)


def emulate(problem, by_inverse=False):
    """The forward of a dequantised problem in plain PyTorch, with x and the activations rounded to FP8."""
    device = problem.down.device
    x, ids, weights = (torch.cat(parts).to(device) for parts in (problem.x, problem.ids, problem.weights))

    def linear(rows, name, expert):
        out = through_fp8(rows, by_inverse) @ getattr(problem, name)[expert].float().T
        biases = getattr(problem, f"{name}_bias")
        return (out if biases is None else out + biases[expert].to(out)).to(x.dtype).float()

    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(problem.down)):
        tokens, slots = torch.where(ids == expert)
        pre = linear(x[tokens], "gate_up", expert)
        activation = problem.options.get("activation", torch_ep.SwiGLU())
        hidden = _activate(pre, activation, problem.options.get("interleaved", False))
        y.index_add_(0, tokens, weights[tokens, slots, None].float() * linear(hidden, "down", expert))
    return y.to(x.dtype)


def verify(on, problem, kind, pair=False, gradients=True):
    results = on(run, problem, kind, pair, gradients)
    rounds_to_fp8 = kind == "fp8" or problem.options.get("fp8_activations")
    dtype, problem = problem.down.dtype, dequantized(on, problem, kind, pair)
    exact, plain = (_kit._plain(problem, "fused", each, on.device) for each in (torch.float64, dtype))
    assert all(set(result) == (set(exact) - set(MATRICES) if gradients else {"y"}) for result in results)
    assert results[0]["y"].dtype == dtype
    got = {key: torch.cat([result[key] for result in results]).to(exact[key]) for key in results[0]}

    emulated = emulate(problem).double()
    error, allowed = (got["y"] - exact["y"]).norm(), (emulated - exact["y"]).norm()
    assert error <= 1.2 * allowed, f"y is off by {error:.3g}, and the emulation by {allowed:.3g}"
    if rounds_to_fp8:
        y = got.pop("y")
        if on.device == "cpu":  # The same roundings, so only a value on the edge between two FP8 numbers can differ.
            assert (y - emulate(problem, by_inverse=on.setup.backend == "cuda")).norm() <= 0.2 * allowed
    # The rest is the arithmetic of the dequantised matrices, and is held to its far smaller error.
    for key, value in got.items():
        _kit._assert_near(key, value, exact[key], plain[key], problem.down.shape[1] ** 0.5 * (key == "weights"))
