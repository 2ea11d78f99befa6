"""The layers that the commands run. T tokens, H hidden, I intermediate, E experts, K top-k."""

from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import numpy
import torch
from torch import Tensor


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int


SHAPES = {
    "deepseek-v3/8": Shape(4096, 7168, 2048, 32, 8),
    "qwen3-30b": Shape(8192, 2048, 768, 128, 8),
    "fine-7b": Shape(24576, 1536, 256, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "deepseek-v3/8-t1024": Shape(1024, 7168, 2048, 32, 8),
    "qwen3-30b-t1024": Shape(1024, 2048, 768, 128, 8),
    "deepseek-v3/8-t64": Shape(64, 7168, 2048, 32, 8),
    "qwen3-30b-t64": Shape(64, 2048, 768, 128, 8),
    "deepseek-v3/8-decode": Shape(128, 7168, 2048, 32, 8),
    "qwen3-30b-decode": Shape(32, 2048, 768, 128, 8),
    "deepseek-v3/8-t1": Shape(1, 7168, 2048, 32, 8),
    "qwen3-30b-t1": Shape(1, 2048, 768, 128, 8),
}
GRANITE = Shape(4096, 1024, 512, 32, 8)


class Layer(NamedTuple):
    """The first arguments of `mega_moe`."""

    x: Tensor  # [T, H]
    ids: Tensor  # [T, K]
    weights: Tensor  # [T, K]
    gate_up: Tensor  # [E, 2I, H]
    down: Tensor  # [E, H, I]

    def of_rank(self, rank: int, ranks: int) -> "Layer":
        """One rank's tokens and experts, as views."""
        return Layer(*(tensor.chunk(ranks)[rank] for tensor in self))


def random_layer(shape: Shape, device: torch.device, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> Layer:
    """Uniform routing, and values of unit variance throughout. The same for the same seed."""
    tokens, hidden, intermediate, experts, top_k = shape
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size: int, std: float = 1.0, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(size, device=device, dtype=dtype).normal_(std=std, generator=generator)

    weights, ids = normal(tokens, experts, dtype=torch.float32).softmax(-1).topk(top_k)
    gate_up = normal(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    down = normal(experts, hidden, intermediate, std=intermediate**-0.5)
    return Layer(normal(tokens, hidden), ids, weights, gate_up, down)


def real_routing(device: torch.device) -> dict[str, tuple[Tensor, Tensor]]:
    """The ids and weights that three layers of a trained model chose: see granite.md."""
    with (resources.files("torch_ep.cli") / "granite.npz").open("rb") as file, numpy.load(file) as saved:
        ids = torch.from_numpy(saved["topk_ids"]).to(device, torch.int64)
        weights = torch.from_numpy(saved["topk_weights"]).to(device, torch.float32)
        return {f"granite layer {layer}": (ids[i], weights[i]) for i, layer in enumerate(saved["layers"])}


GRADIENTS = ("x", "weights", "gate_up", "down")


def trainable(layer: Layer) -> Layer:
    return layer._replace(**{name: getattr(layer, name).detach().requires_grad_() for name in GRADIENTS})


def train(moe: Callable[..., Tensor], layer: Layer, grad: Tensor) -> tuple[Tensor, ...]:
    """y, then the `GRADIENTS`, of a `trainable` layer."""
    y = moe(*layer)
    return y.detach(), *torch.autograd.grad(y, [getattr(layer, name) for name in GRADIENTS], grad.to(y.dtype))
