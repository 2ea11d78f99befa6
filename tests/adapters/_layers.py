"""Layers with adapters over the contract suite's problems, and their comparison with float64 on merged weights.

Each of `CASES` is a kernel to compile in each direction, so the tests that run on a GPU share these few.
"""

from dataclasses import dataclass, field, replace

import torch

import torch_ep
from tests.contract import _kit
from tests.quantized._layers import MATRICES, dequantized, emulate, quantized
from torch_ep.testing._reference import merged, plain_moe

SCALES = {"gate_up": 0.7, "down": -1.5}
PARTS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
GPT_OSS = {"activation": torch_ep.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0), "interleaved": True, "biases": True}


@dataclass(frozen=True)
class Case:
    ranks: tuple[int, int] = (16, 16)  # of the adapters on gate_up and on down; 0 for none
    format: str = ""
    pair: bool = False
    transposed: bool = False
    float32: bool = False  # the adapters
    strided: bool = False  # the adapters, as PEFT stores them
    options: dict = field(default_factory=dict)  # of `_kit.make`


CASES = {
    "plain": Case(),
    "gate_up_alone": Case((1, 0), transposed=True, float32=True, strided=True, options=GPT_OSS),
    "down_alone": Case((0, 8), pair=True, options={"activation": torch_ep.GeGLU(), "dtype": torch.float16}),
    "wide": Case((100, 128), strided=True, options={"activation": torch_ep.ReLU2(), "biases": True}),
    "fp8": Case(format="fp8", pair=True, float32=True, strided=True),
    "mxfp4": Case((8, 16), format="mxfp4", float32=True, options=GPT_OSS),
    "fp8_activations": Case((24, 16), format="mxfp4", options={"fp8_activations": True}),
}


@dataclass(frozen=True)
class Layer:
    case: Case
    problem: _kit.Problem
    adapters: dict  # of all experts, by the names in PARTS

    def local(self, rank, device):
        """One rank's tensors, laid out as the case says."""
        case, tensors = self.case, self.problem.local(rank, device)
        for key, whole in self.adapters.items():
            part = whole.chunk(len(self.problem.x))[rank].to(device, copy=True)
            tensors[key] = part.permute(1, 2, 0).contiguous().permute(2, 0, 1) if case.strided else part
        if case.pair:
            tensors["gate_up"], tensors["up"] = (half.contiguous() for half in tensors["gate_up"].chunk(2, dim=1))
        if case.transposed:
            tensors |= {key: tensors[key].mT.contiguous().mT for key in MATRICES if key in tensors}
        return quantized(tensors, case.format) if case.format else tensors


def make(on, case="plain", tokens=None, seed=0, **options):
    """The adapters change the matrices by about as much as the matrices hold. Sizes end in short tiles and blocks."""
    case = CASES.get(case) if isinstance(case, str) else case
    options = {"experts": 8, "top_k": 2, "hidden": 160, "inner": 96} | case.options | options
    problem, generator = _kit.make(on, tokens, seed=seed, **options), torch.Generator().manual_seed(seed + 1000)
    if problem.down.dtype == torch.float64:  # or their gradient would be rounded to float32
        problem = replace(problem, weights=[each.double() for each in problem.weights])
    adapters = {}
    for name, rank in zip(SCALES, case.ranks, strict=True):
        experts, outputs, inputs = getattr(problem, name).shape
        for part, shape in (("a", (rank, inputs)), ("b", (outputs, rank))) if rank else ():
            values = torch.randn(experts, *shape, generator=generator) * shape[1] ** -0.5
            adapters[f"{name}_{part}"] = values if case.float32 else values.to(problem.down.dtype)
    return Layer(case, problem, adapters)


def loras(tensors):
    """`mega_moe`'s two arguments."""
    return {
        f"{name}_lora": torch_ep.LoRA(tensors[f"{name}_a"], tensors[f"{name}_b"], scale)
        for name, scale in SCALES.items()
        if f"{name}_a" in tensors
    }


def forward(group, tensors, **options):
    return _kit.forward(group, tensors, **loras(tensors), **options)


def leaves_of(tensors, frozen=()):
    """Quantised matrices are as they were."""
    return tensors | _kit.leaves_of({key: each for key, each in tensors.items() if torch.is_tensor(each)}, frozen)


def backward(y, leaves):
    return _kit.backward(y, {key: each for key, each in leaves.items() if torch.is_tensor(each)})


def step(group, tensors, frozen=MATRICES, layer=forward, **options):
    """y, and each gradient that came."""
    leaves = leaves_of(tensors, frozen)
    return backward(layer(group, leaves, **options), leaves)


def run(rank, setup, layers, frozen, options):
    """One step of each layer, on one group. `frozen` goes by rank."""
    most = max(1, *(len(x) for layer in layers for x in layer.problem.x))
    with setup.group(layers[0].problem, max_tokens=most) as group:
        assert group._backend.name == setup.backend
        results = [
            step(group, layer.local(rank, setup.device), frozen[rank], **layer.problem.options, **options)
            for layer in layers
        ]
        group.check()
    return [_kit.to_cpu(result) for result in results]


def verify(on, *layers, frozen=None, **options):
    frozen = frozen or [MATRICES] * on.size
    for layer, results in zip(layers, zip(*on(run, layers, frozen, options), strict=True), strict=True):
        check(on, layer, results, frozen)


def _on_merged_weights(problem, adapters, dtype, device):
    """All ranks' tokens through plain PyTorch in one process, and the matrices that it used."""
    whole = {key: torch.cat(getattr(problem, key)) for key in (*_kit.PER_TOKEN, "ids", "grad")} | adapters
    whole |= {key: getattr(problem, key) for key in _kit.PER_EXPERT if getattr(problem, key) is not None}
    leaves = _kit.leaves_of({key: each.to(device, None if key == "ids" else dtype) for key, each in whole.items()})
    matrices = {name: merged(leaves[name], loras(leaves).get(f"{name}_lora"), dtype) for name in SCALES}
    options = problem.options.get("activation", torch_ep.SwiGLU()), problem.options.get("interleaved", False)
    biases = leaves.get("gate_up_bias"), leaves.get("down_bias")
    y = plain_moe(leaves["x"], leaves["ids"], leaves["weights"], *matrices.values(), *options, *biases, dtype)
    return _kit.backward(y, leaves), {name: each.detach() for name, each in matrices.items()}


def check(on, layer, results, frozen=None):
    """The contract's tolerance. Only an output from FP8 rows has another: that of their rounding."""
    case, problem, dtype = layer.case, layer.problem, layer.problem.down.dtype
    if case.format:
        problem = dequantized(on, problem, case.format, case.pair)
    exact, matrices = _on_merged_weights(problem, layer.adapters, torch.float64, on.device)
    plain, _ = _on_merged_weights(problem, layer.adapters, dtype, on.device)
    for result, left_out in zip(results, frozen or [MATRICES] * len(results), strict=True):
        assert set(result) == set(exact) - set(left_out) - set(MATRICES if case.format else ()), case

    for key, want in exact.items():
        parts = want.split(list(map(len, problem.x))) if key in ("y", *_kit.PER_TOKEN) else want.chunk(len(results))
        given = problem.weights[0] if key == "weights" else layer.adapters.get(key, layer.problem.down)
        for result, part in zip(results, parts, strict=True):
            assert key not in result or (result[key].shape, result[key].dtype) == (part.shape, given.dtype), key
        got = torch.cat([result.get(key, part).to(part) for result, part in zip(results, parts, strict=True)])
        if key == "y" and (case.format == "fp8" or "fp8_activations" in case.options):
            error, emulated = (got - want).norm(), (emulate(replace(problem, **matrices)).double() - want).norm()
            assert error <= 1.2 * emulated, f"y is off by {error:.3g}, and the emulation by {emulated:.3g}"
        elif want.numel():
            least = problem.down.shape[1] ** 0.5 * (key == "weights")
            _kit._assert_near(f"{key} of {case}", got, want, plain[key], least)
