"""One of 8 ranks in the scale model of NVLink, under uniform routing."""

import functools
from collections.abc import Iterator

import torch

from torch_ep.backends.cuda.run import trace_sms
from torch_ep.cli._bench.skew import RANKS, Step
from torch_ep.cli._bench.stopwatch import MODEL_SMS, ScaleModel, Stopwatch
from torch_ep.cli._card import Card
from torch_ep.cli._layers import Shape
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import OnEveryRank, ranks_on

SHAPES = {
    "deepseek-v3": Shape(2048, 7168, 2048, 256, 8),
    "qwen3-30b": Shape(4096, 2048, 768, 128, 8),
    "fine-7b": Shape(8192, 1536, 256, 128, 8),
}
TITLE = (
    f"A SCALE MODEL of NVLink: one of {RANKS} ranks has {MODEL_SMS} SMs, and reaches its peers' memory over PCIe.\n"
    "Times are of the stage between the barriers, which is the one that uses the link."
)
_READINGS = 3
_DIRECTIONS = ("forward", "backward")


def nvlink(card: Card) -> Iterator[Row]:
    for name, shape in SHAPES.items():
        step, model = Step(card, shape), ScaleModel(card, RANKS, shape)

        def ms(on_every_rank: OnEveryRank, step: Step = step) -> list[float]:
            watch = Stopwatch(card, on_every_rank, functools.partial(step, headroom=card.sms - MODEL_SMS), only=0)
            readings = [[stages[-2] for stages in watch.read()[0]] for _ in range(_READINGS)]
            return [min(call) for call in zip(*readings, strict=True)]

        with ranks_on(card, RANKS, shape) as on_every_rank:
            no_link = ms(on_every_rank)
            with trace_sms() as trace:
                on_every_rank(step)
            counted = [trace.crossed(direction) for direction in _DIRECTIONS]
        with model.around(0) as on_every_rank:
            linked = ms(on_every_rank)
        # Every rank has the same ids.
        to_first = step.layer.ids < shape.experts // RANKS
        tokens, rows = ((RANKS - 1) * 2 * shape.hidden * int(each.sum()) for each in (to_first.any(1), to_first))
        needed = sum(int((step.layer.ids // (shape.experts // RANKS) == rank).any(1).sum()) for rank in range(RANKS))
        for index, direction in enumerate(_DIRECTIONS):
            alone = _link_ms(card, (1 + index) * tokens, rows)
            yield {
                "shape": name,
                "pass": direction,
                "MB in": (1 + index) * tokens / 1e6,
                "pulled, by once a token": counted[index] / ((1 + index) * (RANKS - 1) * needed * 2 * shape.hidden),
                "MB out": rows / 1e6,
                "no link ms": no_link[index],
                "link alone ms": alone,
                "over the link ms": linked[index],
                "multiple of the larger": linked[index] / max(no_link[index], alone),
            }


def _link_ms(card: Card, inward: int, outward: int) -> float:
    """What the copy engines need to move these bytes, both ways at once."""
    pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in (inward, outward)]
    local, side = [each.to(card.device) for each in pinned], torch.cuda.Stream()

    def both_ways() -> None:
        side.wait_stream(torch.cuda.current_stream())
        local[0].copy_(pinned[0], non_blocking=True)
        with torch.cuda.stream(side):
            pinned[1].copy_(local[1], non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)

    events = [torch.cuda.Event(enable_timing=True) for _ in range(_READINGS + 1)]
    for event in events:
        both_ways()
        event.record()
    events[-1].synchronize()
    return events[0].elapsed_time(events[-1]) / _READINGS
