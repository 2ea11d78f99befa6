"""`mega_moe` on one rank, beside stock PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._card import Card
from torch_ep.cli._layers import GRANITE, SHAPES, Layer, random_layer, real_routing, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._stock import Yardstick, check_quantized, compiled_stock_moe, stock_moe

CHECKED_TOKENS = 256

stock_ms: dict[str, float] = {}  # by shape: stock compiled's forward in this run


def fused_moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return torch_ep.mega_moe(x, ids, weights, gate_up, down, headroom=0)


def forward(card: Card, name: str) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    ms = _race_forward(card, layer, compiled_stock_moe())
    stock_ms[name] = ms["stock compiled"]
    floor = _floor(card, name, ms["torch_ep"], layer.ids, layer.gate_up, layer.down)
    yield {"shape": name, **_columns(ms, layer, passes=1), **floor}


def quantized(card: Card, name: str) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    tokens = layer.x, layer.ids, layer.weights
    # Every token is computed, and a sample from all over the batch is judged.
    sample = slice(None, None, max(1, len(layer.x) // CHECKED_TOKENS))
    graphs, experts = {}, {}
    for kind in ("fp8", "mxfp4"):
        experts[kind] = gate_up, down = torch_ep.quantize(layer.gate_up, kind), torch_ep.quantize(layer.down, kind)
        graphs[kind] = card.graph(partial(torch_ep.mega_moe, *tokens, gate_up, down, headroom=0))
        check_quantized(
            kind, graphs[kind]()[sample], layer.x[sample], layer.ids[sample], layer.weights[sample], gate_up, down
        )
    if name not in stock_ms:
        graphs["stock compiled"] = card.graph(partial(compiled_stock_moe(), *layer))
        Yardstick(layer).check("stock compiled", graphs["stock compiled"]())
    ms = card.race(graphs)
    stock = stock_ms[name] if name in stock_ms else ms["stock compiled"]
    for label, (gate_up, down) in experts.items():
        columns = _columns({"stock compiled": stock, "torch_ep": ms[label]}, layer, passes=1)
        yield {"shape": name, "format": label, **columns, **_floor(card, name, ms[label], layer.ids, *gate_up, *down)}


def routing(card: Card) -> Iterator[Row]:
    uniform, compiled = random_layer(GRANITE, card.device), compiled_stock_moe()
    for name, (ids, weights) in {"uniform": (uniform.ids, uniform.weights), **real_routing(card.device)}.items():
        layer = uniform._replace(ids=ids, weights=weights)
        yield {"routing": name, **_columns(_race_forward(card, layer, compiled), layer, passes=1)}


def training(card: Card, name: str) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    grad = torch.randn_like(layer.x)
    yardstick, layer = Yardstick(layer, grad), trainable(layer)
    moes = {"stock eager": stock_moe, "stock compiled": compiled_stock_moe(), "torch_ep": fused_moe}
    steps = {who: partial(train, moe, layer, grad) for who, moe in moes.items()}
    for who in ("stock compiled", "torch_ep"):
        yardstick.check(who, *steps[who]())
    del yardstick
    kept = {f"{who} MiB": card.kept_mib(partial(moes[who], *layer)) for who in ("stock compiled", "torch_ep")}
    yield {"shape": name, **_columns(card.race(steps), layer, passes=3), **kept}


def scaling(card: Card, name: str) -> Iterator[Row]:
    small = random_layer(SHAPES[name], card.device)
    large = small._replace(**{name: getattr(small, name).repeat(10, 1) for name in ("x", "ids", "weights")})
    grad = torch.randn_like(small.x)
    passes: dict[str, dict[str, Callable]] = {
        "forward": {"T": partial(fused_moe, *small), "10 T": partial(fused_moe, *large)},
        "forward + backward": {
            "T": partial(train, fused_moe, trainable(small), grad),
            "10 T": partial(train, fused_moe, trainable(large), grad.repeat(10, 1)),
        },
    }
    yardstick = Yardstick(small, grad)
    yardstick.check("T", *passes["forward + backward"]["T"]())
    *per_token, d_gate_up, d_down = passes["forward + backward"]["10 T"]()
    last_copy = [tensor[-len(grad) :] for tensor in per_token]
    yardstick.check("10 T", *last_copy, d_gate_up.float() / 10, d_down.float() / 10)
    del yardstick
    for label, runs in passes.items():
        ms, mib = card.race(runs), {size: card.peak_mib(run) for size, run in runs.items()}
        yield {
            "shape": name,
            "pass": label,
            **{f"{size} ms": ms[size] for size in runs},
            "time multiple": ms["10 T"] / ms["T"],
            **{f"{size} peak MiB": mib[size] for size in runs},
            "memory multiple": mib["10 T"] / mib["T"],
        }


def _race_forward(card: Card, layer: Layer, compiled: Callable[..., Tensor]) -> dict[str, float]:
    graphs = {
        "stock compiled": card.graph(partial(compiled, *layer)),
        "torch_ep": card.graph(partial(fused_moe, *layer)),
    }
    yardstick = Yardstick(layer)
    for who, replay in graphs.items():
        yardstick.check(who, replay())
    return card.race({"bare bmm": _bare_bmm(layer), "stock eager": partial(stock_moe, *layer), **graphs})


def _floor(card: Card, name: str, ms: float, ids: Tensor, *experts: Tensor) -> Row:
    """For a decode shape, the time to read the chosen experts' share of these tensors."""
    if not name.endswith("decode"):
        return {}
    floor = ids.unique().numel() * sum(tensor[0].nbytes for tensor in experts) / card.bytes_read_per_ms
    return {"floor ms": floor, "% of floor": 100 * floor / ms}


def _bare_bmm(layer: Layer) -> Callable[[], object]:
    """The two GEMMs alone, perfectly balanced."""
    experts, hidden, intermediate = layer.down.shape
    rows, activations = (
        layer.x.new_empty(experts, layer.ids.numel() // experts, width).normal_() for width in (hidden, intermediate)
    )
    return lambda: (torch.bmm(rows, layer.gate_up.mT), torch.bmm(activations, layer.down.mT))


def _columns(ms: dict[str, float], layer: Layer, passes: int) -> Row:
    flop = passes * 6 * layer.ids.numel() * layer.down[0].numel()
    return {
        **{f"{who} ms": time for who, time in ms.items()},
        "speed-up": ms["stock compiled"] / ms["torch_ep"],
        "TFLOP/s": flop / ms["torch_ep"] / 1e9,
    }
