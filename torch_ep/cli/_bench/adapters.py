"""Training adapters on frozen experts, beside those experts alone and beside stock PyTorch on merged weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._bench.one_rank import CHECKED_TOKENS, FORMATS
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Layer, random_layer
from torch_ep.cli._output import Row
from torch_ep.cli._stock import check_error, check_quantized, relative_error, stock_moe
from torch_ep.testing import reference_moe

RANK, SCALE = 16, 2.0
TITLE = f"Forward + backward with adapters of rank {RANK} on frozen experts; peak MiB beyond the weights"
_RESULTS = (
    "output",
    *(f"gradient of {name}" for name in ("x", "weights", "gate_up a", "gate_up b", "down a", "down b")),
)

Format = Literal["fp8", "mxfp4"] | None
Factors = Sequence[Tensor]  # `a` and `b` of gate_up, then of down; or none


def adapters(card: Card, name: str, lineup: Lineup) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    grad, factors = torch.randn_like(layer.x), _random_factors(layer)
    for kind in None, *FORMATS:
        stored = _stored(layer, kind)
        steps = {"frozen": partial(_train, _fused, stored, (), grad)}
        _checker(stored, (), grad, kind)("frozen", steps["frozen"]())
        adapted = {"adapters": partial(_train, _fused, stored, factors, grad)}
        if kind is None:
            adapted["PEFT's layout"] = partial(_train, _fused, stored, _as_peft_stores(factors), grad)
            if "stock compiled" in lineup:
                adapted["stock compiled"] = partial(_train, compiled_merged_moe(), stored, factors, grad)
        check = _checker(stored, factors, grad, kind)
        for who, step in adapted.items():
            check(who, step())
        steps |= adapted
        ms, mib = card.race(steps, kind or "bfloat16"), {who: card.peak_mib(step) for who, step in steps.items()}
        row: Row = {"shape": name, "format": kind or "bfloat16", **{f"{who} ms": time for who, time in ms.items()}}
        row |= {"multiple of frozen": ms["adapters"] / ms["frozen"], "adapters MiB": mib["adapters"]}
        if "stock compiled" in steps:
            row["speed-up"] = ms["stock compiled"] / ms["adapters"]
            row["stock compiled MiB"] = mib["stock compiled"]
            row["share of its memory"] = mib["adapters"] / mib["stock compiled"]
        yield row


def call_once(layer: Layer, kind: Format, adapted: bool, stock: bool) -> None:
    """Compiles what one contender needs."""
    moe, factors = compiled_merged_moe() if stock else _fused, _random_factors(layer) if adapted else ()
    _train(moe, _stored(layer, kind), factors, torch.randn_like(layer.x))


def compiled_merged_moe() -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(merged_moe, fullgraph=True, dynamic=False)


def merged_moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *factors: Tensor) -> Tensor:
    """As PEFT does it: one `baddbmm` for each matrix, on every call."""
    if factors:
        gate_up = torch.baddbmm(gate_up, factors[1], factors[0], alpha=SCALE)
        down = torch.baddbmm(down, factors[3], factors[2], alpha=SCALE)
    return stock_moe(x, ids, weights, gate_up, down)


def _loras(factors: Factors) -> dict[str, Any]:
    if not factors:
        return {}
    a, b, down_a, down_b = factors
    return {"gate_up_lora": torch_ep.LoRA(a, b, SCALE), "down_lora": torch_ep.LoRA(down_a, down_b, SCALE)}


def _fused(*inputs: Any) -> Tensor:
    return torch_ep.mega_moe(*inputs[:5], **_loras(inputs[5:]), headroom=0)


def _exact(*inputs: Any) -> Tensor:
    return reference_moe(*inputs[:5], **_loras(inputs[5:]))


def _train(moe: Callable[..., Tensor], layer: Layer, factors: Factors, grad: Tensor) -> Sequence[Tensor]:
    """The `_RESULTS`. Earlier layers have adapters too, so the tokens and the router need their gradients."""
    x, weights, *factors = (tensor.detach().requires_grad_() for tensor in (layer.x, layer.weights, *factors))
    y = moe(x, layer.ids, weights, layer.gate_up, layer.down, *factors)
    return y.detach(), *torch.autograd.grad(y, [x, weights, *factors], grad.to(y.dtype))


def _random_factors(layer: Layer) -> Factors:
    """They change each matrix by half of what it holds, so that a contender that ignores them fails its check."""
    generator, factors = torch.Generator(layer.x.device).manual_seed(1), []
    for experts, outputs, inputs in layer.gate_up.shape, layer.down.shape:
        for shape, std in ((RANK, inputs), inputs**-0.5), ((outputs, RANK), 0.5 / SCALE * RANK**-0.5):
            factors.append(layer.x.new_empty(experts, *shape).normal_(std=std, generator=generator))
    return factors


def _as_peft_stores(factors: Factors) -> Factors:
    """In float32, and with the expert as the fastest dimension of `b`."""
    wide = [factor.float() for factor in factors]
    wide[1::2] = [b.permute(1, 2, 0).contiguous().permute(2, 0, 1) for b in wide[1::2]]
    return wide


def _stored(layer: Layer, kind: Format) -> Layer:
    matrices: Any = (torch_ep.quantize(each, kind) for each in layer[3:]) if kind else layer[3:]
    return Layer(*layer[:3], *matrices)


def _checker(stored: Any, factors: Factors, grad: Tensor, kind: Format) -> Callable[[str, Sequence[Tensor]], None]:
    """It accepts results that are about as close to float64 as stock PyTorch's are, on the same values merged."""
    layer = Layer(*stored[:3], *(torch_ep.dequantize(each, grad.dtype) for each in stored[3:])) if kind else stored
    wide = layer._replace(x=layer.x.double(), weights=layer.weights.double())
    exact = _train(_exact, wide, [factor.double() for factor in factors], grad)
    stock_errors = list(map(relative_error, _train(merged_moe, layer, factors, grad), exact))

    def check(who: str, results: Sequence[Tensor]) -> None:
        who = f"{who}, {kind or 'bfloat16'}"
        for name, result, want, stock_error in zip(_RESULTS[: len(exact)], results, exact, stock_errors, strict=True):
            if kind == "fp8" and name == "output":  # FP8 experts round their rows in forward.
                step = max(1, len(result) // CHECKED_TOKENS)
                x, ids, weights = (part[::step] for part in stored[:3])
                check_quantized(who, result[::step], x, ids, weights, stored.gate_up, stored.down, **_loras(factors))
            else:
                check_error(f"{who}: the {name}", relative_error(result, want), stock_error)

    return check
