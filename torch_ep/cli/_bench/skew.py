"""Uneven routing on 8 ranks, with and without balancing. Every rank passes all tokens of a trained model's routing."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import torch_ep
from torch_ep._compat.bench import keep_stream_busy
from torch_ep.cli._bench.latency import HEAD_START
from torch_ep.cli._bench.stopwatch import ScaleModel, Stopwatch, side_by_side
from torch_ep.cli._card import Card
from torch_ep.cli._layers import GRANITE, SHAPES, Layer, Shape, random_layer, real_routing, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import group_for, ranks_on
from torch_ep.cli._stock import WrongResultError, Yardstick
from torch_ep.testing import capture, run_ranks

RANKS = 8
SPARES = {"unbalanced": 0, "balanced": 2}
_READINGS = 3
_DECODE_TOKENS, _DECODE_CALLS, _DECODE_ROUNDS = 4, 20, 30


class Step:
    """Forward + backward of one layer, whose routing can be changed under a CUDA graph."""

    def __init__(self, card: Card, shape: Shape) -> None:
        self.layer = random_layer(shape, card.device)
        self.grad = torch.randn_like(self.layer.x)

    def route(self, ids: Tensor, weights: Tensor) -> None:
        self.layer.ids.copy_(ids)
        self.layer.weights.copy_(weights)

    def __call__(self, group: torch_ep.ExpertGroup, headroom: int = 0) -> tuple[Tensor, ...]:
        own = Layer(*self.layer[:3], *self.layer.of_rank(group.rank, group.world_size)[3:])
        return train(functools.partial(torch_ep.mega_moe, group=group, headroom=headroom), trainable(own), self.grad)


def _case(card: Card, name: str) -> tuple[Shape, Step, dict[str, tuple[Tensor, Tensor]]]:
    shape = GRANITE._replace(hidden=SHAPES[name].hidden, intermediate=SHAPES[name].intermediate)
    step = Step(card, shape)
    return shape, step, {"uniform": (step.layer.ids.clone(), step.layer.weights.clone()), **real_routing(card.device)}


def skew(card: Card, name: str) -> Iterator[Row]:
    shape, step, routings = _case(card, name)
    ids, weights = routings["uniform"]
    routings["all to one rank"] = ids % (shape.experts // RANKS), weights
    ms, busiest = {}, {}
    kept: dict[str, list[Tensor]] = {}
    for way, spares in SPARES.items():
        with ranks_on(card, RANKS, shape, intermediate=shape.intermediate, spare_experts=spares) as on_every_rank:
            watch = Stopwatch(card, on_every_rank, step)
            for routing, choices in routings.items():
                step.route(*choices)
                on_every_rank(lambda group: (group.expert_load.zero_(), group.computed_rows.zero_()))
                results = watch.replay()
                counts = on_every_rank(lambda group: (int(group.expert_load.sum()), int(group.computed_rows)))
                busiest[routing, way] = [max(each) for each in zip(*counts, strict=True)]
                _compare(f"{routing}, {way}", results, kept.setdefault(routing, []))
                card.race({way: watch.replay}, routing)
                ms[routing, way] = statistics.median(sum(side_by_side(watch.read())) for _ in range(_READINGS))
            del watch, results
    for routing, choices in routings.items():
        step.route(*choices)  # Float64 has room only now that the ranks are gone.
        Yardstick(step.layer, step.grad).check(f"{routing}, balanced", *kept.pop(routing))
        sent, computed = busiest[routing, "balanced"]
        yield {
            "H and I": name,
            "routing": routing,
            "most rows sent": sent,
            "most rows computed": computed,
            **{f"{way} ms": ms[routing, way] for way in SPARES},
            **{f"{way} / uniform": ms[routing, way] / ms["uniform", "unbalanced"] for way in SPARES},
            "speed-up": ms[routing, "unbalanced"] / ms[routing, "balanced"],
        }


def _compare(who: str, results: list[tuple[Tensor, ...]], kept: list[Tensor]) -> None:
    """All ranks have the same tokens. So their results are the same, and so are those with balancing and without.

    `kept` gets those of the first call, and the matrices' mean gradients from the second.
    """
    if not kept:
        kept += [each.clone() for each in results[0][:3]]
    elif not all(map(torch.equal, [each for result in results for each in result[:3]], kept * RANKS)):
        raise WrongResultError(f"{who}: y, or the gradient of x or of the router's weights, has other bits")
    else:
        kept += [torch.cat([result[index] for result in results]).div_(RANKS) for index in (3, 4)]


def over_links(card: Card, name: str) -> Iterator[Row]:
    shape, step, routings = _case(card, name)
    model = ScaleModel(card, RANKS, shape, intermediate=shape.intermediate)
    times: dict[tuple[str, str], list[Any]] = {(routing, way): [] for routing in routings for way in SPARES}
    for rank in range(RANKS):
        for way, spares in SPARES.items():
            with model.around(rank, intermediate=shape.intermediate, spare_experts=spares) as on_every_rank:
                watch = Stopwatch(card, on_every_rank, functools.partial(step, headroom=model.headroom), only=rank)
                for routing, choices in routings.items():
                    step.route(*choices)
                    times[routing, way].append(watch.read()[rank])
                del watch
    for routing in routings:
        ms = {way: sum(side_by_side(times[routing, way])) for way in SPARES}
        row = {"H and I": name, "routing": routing, **{f"{way} ms": ms[way] for way in SPARES}}
        yield row | {"speed-up": ms["unbalanced"] / ms["balanced"]}


def decoding(card: Card, name: str) -> Iterator[Row]:
    """The ranks are streams with an eighth of the SMs each, so their barriers are real."""
    shape = SHAPES[name]
    layer = random_layer(shape._replace(tokens=RANKS * _DECODE_TOKENS), card.device)
    headroom = card.sms - card.sms // RANKS

    @torch.no_grad()
    def time_calls(rank: int) -> dict[str, float]:
        def calls(group: torch_ep.ExpertGroup) -> list[Tensor]:
            return [torch_ep.mega_moe(*own, group, headroom=headroom) for _ in range(_DECODE_CALLS)]

        own, replays, spans = layer.of_rank(rank, RANKS), {}, []
        groups = [group_for(card, shape, intermediate=shape.intermediate, spare_experts=n) for n in SPARES.values()]
        for way, group in zip(SPARES, groups, strict=True):
            replays[way] = capture(functools.partial(calls, group))
        keep_stream_busy(HEAD_START)
        for way in [*SPARES] * _DECODE_ROUNDS:
            spans.append((way, torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
            spans[-1][1].record()
            replays[way]()
            spans[-1][2].record()
        for group in groups:
            group.check()
        torch.cuda.current_stream().synchronize()
        return {way: statistics.median(a.elapsed_time(b) for each, a, b in spans if each == way) for way in SPARES}

    ranks = run_ranks(time_calls, RANKS, how="streams", device="cuda")
    us = {way: statistics.median(each[way] for each in ranks) / _DECODE_CALLS * 1e3 for way in SPARES}
    yield {"shape": name, **{f"{way} us": us[way] for way in SPARES}, "cost us": us["balanced"] - us["unbalanced"]}
