"""The layer in stock PyTorch: the baseline for speed, and the yardstick for accuracy."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from torch_ep._lora import LoRA
from torch_ep._quantized import Quantized, dequantize, quantize
from torch_ep.cli._layers import GRADIENTS, Layer, train, trainable
from torch_ep.testing import reference_moe

ERROR_MULTIPLE = 2.0
FP8_ERROR_MULTIPLE = 1.2

MoE = Callable[..., Tensor]  # of a `Layer`'s tensors


def stock_moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    tokens, top_k = ids.shape
    expert_of_row, slot_of_row = torch.sort(ids.reshape(-1))
    experts = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(expert_of_row, experts, right=True).to(torch.int32)
    gate, up = grouped_mm(x[slot_of_row // top_k], gate_up.mT, offs=offsets).chunk(2, dim=1)
    rows = grouped_mm(silu(gate) * up, down.mT, offs=offsets)
    row_of_slot = torch.empty_like(slot_of_row).scatter_(0, slot_of_row, torch.arange(len(rows), device=x.device))
    return (rows[row_of_slot].view(tokens, top_k, -1) * weights[..., None]).sum(dim=1).to(x.dtype)


def compiled_stock_moe() -> Callable[..., Tensor]:
    torch.compiler.reset()  # Each shape gets its own static graph, without reaching the limit on recompiles.
    return torch.compile(stock_moe, fullgraph=True, dynamic=False)


class WrongResultError(Exception):
    pass


class Yardstick:
    """Accepts results that are about as close to float64 as stock PyTorch's are. With `grad`, gradients too."""

    def __init__(
        self, layer: Layer, grad: Tensor | None = None, stock_moe: MoE = stock_moe, exact_moe: MoE = reference_moe
    ) -> None:
        self._exact: Sequence[Tensor]
        stock: Sequence[Tensor]
        if grad is None:
            self._exact, stock = [exact_moe(*layer)], [stock_moe(*layer)]
        else:
            wide = layer._replace(**{name: getattr(layer, name).double() for name in GRADIENTS})
            self._exact = train(exact_moe, trainable(wide), grad)
            stock = train(stock_moe, trainable(layer), grad)
        self._stock_errors = list(map(relative_error, stock, self._exact))

    def check(self, who: str, *results: Tensor) -> None:
        names = ["output", *(f"gradient of {name}" for name in GRADIENTS)][: len(self._exact)]
        for name, result, exact, stock in zip(names, results, self._exact, self._stock_errors, strict=True):
            check_error(f"{who}: the {name}", relative_error(result, exact), stock)


def check_quantized(
    who: str,
    y: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> None:
    """Accepts a `y` that is about as close to float64 as rounding x and the activations to FP8 allows."""

    def rounded(rows: Tensor) -> Tensor:
        return dequantize(quantize(rows, "fp8"), torch.float64)

    exact, emulated = (torch.zeros_like(x, dtype=torch.float64) for _ in range(2))
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        first, second = (
            dequantize(Quantized(data[expert : expert + 1], scales[expert : expert + 1]), torch.float64)[0]
            for data, scales in (gate_up, down)
        )
        first, second = (
            matrix if lora is None else matrix + lora.scale * lora.b[expert].double() @ lora.a[expert].double()
            for matrix, lora in ((first, gate_up_lora), (second, down_lora))
        )
        for total, operand in ((exact, Tensor.double), (emulated, rounded)):
            gate, up = (operand(x[tokens]) @ first.T).chunk(2, dim=1)
            rows = operand(silu(gate) * up) @ second.T
            total.index_add_(0, tokens, rows * weights[tokens, slots, None])
    error, allowed = relative_error(y, exact), relative_error(emulated, exact)
    if not error <= FP8_ERROR_MULTIPLE * allowed:  # Written so that NaN fails.
        raise WrongResultError(
            f"{who}: the output is off by {error:.2e} from float64, and an emulation's by {allowed:.2e}"
        )


def relative_error(result: Tensor, exact: Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def check_error(what: str, error: float, stock_error: float) -> None:
    if not error <= ERROR_MULTIPLE * stock_error:  # Written so that NaN fails.
        raise WrongResultError(f"{what} is off by {error:.2e} from float64, and stock PyTorch's by {stock_error:.2e}")
