"""`mega_moe` on one rank, beside stock PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._bench import peers
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._card import Card
from torch_ep.cli._layers import GRANITE, SHAPES, Layer, random_layer, real_routing, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._stock import Yardstick, check_quantized, compiled_stock_moe, stock_moe

CHECKED_TOKENS = 256
FEW_TOKENS = 1024  # Up to here, reading the matrices may take longer than multiplying by them.
FORMATS: tuple[Literal["fp8", "mxfp4"], ...] = "fp8", "mxfp4"
MIXED = "mxfp4+fp8"  # MXFP4 experts with `fp8_activations=True`


def fused_moe(*layer: Any, **options: Any) -> Tensor:
    return torch_ep.mega_moe(*layer, headroom=0, **options)


def forward(card: Card, name: str, lineup: Lineup) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    ms = _race_forward(card, layer, lineup, compiled_stock_moe())
    if "stock compiled" in ms:
        lineup.stock_ms[name] = ms["stock compiled"]
    yield {"shape": name, **_columns(ms, layer, passes=1), **_floor(card, ms["torch_ep"], layer.ids, *layer[3:])}


def quantized(card: Card, name: str, lineup: Lineup) -> Iterator[Row]:
    layers = in_turn(random_layer(SHAPES[name], card.device))
    if "stock compiled" in lineup and name not in lineup.stock_ms:
        replay = card.graph(partial(_each, compiled_stock_moe(), layers))
        Yardstick(layers[-1]).check("stock compiled", replay())
        lineup.stock_ms[name] = card.race({"stock compiled": replay})["stock compiled"] / len(layers)
    stock = {"stock compiled": lineup.stock_ms[name]} if name in lineup.stock_ms else {}
    for kind in FORMATS:
        gate_up, down = (torch_ep.quantize(matrices, kind) for matrices in layers[0][3:])
        for case in [kind, MIXED] if kind == "mxfp4" else [kind]:
            ms = stock | _race_quantized(card, layers, lineup, case, gate_up, down)
            floor = _floor(card, ms["torch_ep"], layers[0].ids, *gate_up, *down)
            yield {"shape": name, "format": case, **_columns(ms, layers[0], passes=1), **floor}


def routing(card: Card, lineup: Lineup) -> Iterator[Row]:
    uniform, compiled = random_layer(GRANITE, card.device), compiled_stock_moe()
    for name, (ids, weights) in {"uniform": (uniform.ids, uniform.weights), **real_routing(card.device)}.items():
        layer = uniform._replace(ids=ids, weights=weights)
        yield {"routing": name, **_columns(_race_forward(card, layer, lineup, compiled, name), layer, passes=1)}


def training(card: Card, name: str, lineup: Lineup) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    grad = torch.randn_like(layer.x)
    yardstick, layer = Yardstick(layer, grad), trainable(layer)
    steps, kept = {}, {}

    def enter(who: str, moe: Callable[..., Tensor]) -> None:
        yardstick.check(who, *train(moe, layer, grad))
        kept[f"{who} MiB"] = card.kept_mib(partial(moe, *layer))
        steps[who] = partial(train, moe, layer, grad)

    if "stock eager" in lineup:
        steps["stock eager"] = partial(train, stock_moe, layer, grad)
    _enter_layers(enter, lineup, compiled_stock_moe())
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
        ms, mib = card.race(runs, label), {size: card.peak_mib(run) for size, run in runs.items()}
        yield {
            "shape": name,
            "pass": label,
            **{f"{size} ms": ms[size] for size in runs},
            "time multiple": ms["10 T"] / ms["T"],
            **{f"{size} peak MiB": mib[size] for size in runs},
            "memory multiple": mib["10 T"] / mib["T"],
        }


def in_turn(layer: Layer) -> list[Layer]:
    """Calls like this one that, one after another, go through all experts.

    A call that chooses few experts would find them still in L2 when repeated, as no layer of a model does.
    """
    chosen, places = layer.ids.unique(return_inverse=True)
    starts = range(0, len(layer.down) - len(chosen) + 1, len(chosen))
    return [layer._replace(ids=places + start) for start in starts]


def _each(moe: Callable[..., Tensor], layers: Sequence[Sequence[Any]]) -> Tensor:
    """Returns the last one's output."""
    return [moe(*layer) for layer in layers][-1]


def _enter_layers(enter: Callable[[str, Callable], None], lineup: Lineup, compiled: Callable[..., Tensor]) -> None:
    """Calls `enter` for each contender that is a whole layer, and whose results need checking."""
    if "stock compiled" in lineup:
        enter("stock compiled", compiled)
    if "SonicMoE" in lineup:
        with lineup.trying("SonicMoE"):
            enter("SonicMoE", peers.sonic_moe)
    enter("torch_ep", fused_moe)


def _race_forward(
    card: Card, layer: Layer, lineup: Lineup, compiled: Callable[..., Tensor], case: str = ""
) -> dict[str, float]:
    layers = in_turn(layer)
    yardstick = Yardstick(layers[-1])
    runs: dict[str, Callable[[], object]] = {}

    def enter(who: str, moe: Callable[..., Tensor]) -> None:
        replay = card.graph(partial(_each, moe, layers))
        yardstick.check(who, replay())
        runs[who] = replay

    if "bare bmm" in lineup and len(layers) == 1:
        runs["bare bmm"] = _bare_bmm(layer)
    if "stock eager" in lineup:
        runs["stock eager"] = partial(_each, stock_moe, layers)
    _enter_layers(enter, lineup, compiled)
    return {who: ms / len(layers) for who, ms in card.race(runs, case).items()}


def _race_quantized(
    card: Card, layers: list[Layer], lineup: Lineup, kind: str, gate_up: torch_ep.Quantized, down: torch_ep.Quantized
) -> dict[str, float]:
    def check(who: str, y: Tensor) -> None:
        """Every token is computed, and a sample from all over the batch is judged."""
        step = max(1, len(y) // CHECKED_TOKENS)
        x, ids, weights = (part[::step] for part in layers[-1][:3])
        check_quantized(who, y[::step], x, ids, weights, gate_up, down)

    moe = partial(fused_moe, fp8_activations=True) if kind == MIXED else fused_moe
    replay = card.graph(partial(_each, moe, [(*layer[:3], gate_up, down) for layer in layers]))
    check(kind, replay())
    runs: dict[str, Callable[[], object]] = {"torch_ep": replay}
    if kind in peers.GEMMS and peers.GEMMS[kind][0] in lineup:
        peer, load = peers.GEMMS[kind]
        with lineup.trying(peer):
            prepare = load(gate_up, down)
            calls = [prepare(*layer[:3]) for layer in layers]
            check(peer, calls[-1].y)
            runs[f"{peer} GEMMs"] = card.graph(lambda: [call.run() for call in calls])
    return {who: ms / len(layers) for who, ms in card.race(runs, kind).items()}


def _floor(card: Card, ms: float, ids: Tensor, *experts: Tensor) -> Row:
    """With few tokens, the time to read the chosen experts' share of these tensors."""
    if len(ids) > FEW_TOKENS:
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
        **({"speed-up": ms["stock compiled"] / ms["torch_ep"]} if "stock compiled" in ms else {}),
        "TFLOP/s": flop / ms["torch_ep"] / 1e9,
    }
