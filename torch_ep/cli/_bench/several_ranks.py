"""`mega_moe` on 8 ranks that share one GPU, phase by phase. No link is involved, so this is the kernels' own cost."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import Card
from torch_ep.cli._layers import GRANITE, SHAPES, Layer, random_layer, real_routing
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import OnEveryRank, ranks_on
from torch_ep.cli._stock import Yardstick

RANKS = 8


def ranks(card: Card, name: str) -> Iterator[Row]:
    shape = SHAPES[name]
    layer = random_layer(shape, card.device)
    alone = card.graph(partial(fused_moe, *layer))
    with ranks_on(card, RANKS, shape._replace(tokens=shape.tokens // RANKS)) as on_every_rank:
        together = _graph(card, on_every_rank, layer)
        yardstick = Yardstick(layer)
        yardstick.check("one rank", alone())
        yardstick.check(f"{RANKS} ranks", torch.cat(together()))
        ms = card.race({"alone": alone, "together": together})
    yield {
        "shape": name,
        "one rank ms": ms["alone"],
        f"{RANKS} ranks ms": ms["together"],
        "multiple": ms["together"] / ms["alone"],
    }


def skew(card: Card) -> Iterator[Row]:
    """A rank's time is that of all ranks when only its rows are sent, less that of all ranks when none are."""
    deepseek = SHAPES["deepseek-v3/8"]
    shape = GRANITE._replace(hidden=deepseek.hidden, intermediate=deepseek.intermediate)
    uniform = random_layer(shape, card.device)
    routings = {"uniform": (uniform.ids, uniform.weights), **real_routing(card.device)}
    with ranks_on(card, RANKS, shape._replace(tokens=shape.tokens // RANKS)) as on_every_rank:
        graphs = {"no rows": _graph(card, on_every_rank, uniform._replace(ids=torch.full_like(uniform.ids, -1)))}
        rows = {}
        for name, (ids, weights) in routings.items():
            owners = ids // (shape.experts // RANKS)
            to_busiest = owners == owners.flatten().bincount().argmax()
            rows[name] = int(to_busiest.sum())
            graphs[name] = _graph(card, on_every_rank, uniform._replace(ids=ids.where(to_busiest, -1), weights=weights))
            Yardstick(uniform._replace(ids=ids, weights=weights * to_busiest)).check(name, torch.cat(graphs[name]()))
        ms = card.race(graphs)
    per_row = {name: (ms[name] - ms["no rows"]) / rows[name] for name in routings}
    for name in routings:
        yield {
            "routing": name,
            "rows": rows[name],
            "ms": per_row[name] * rows[name],
            "ns per row": per_row[name] * 1e6,
            "multiple of uniform": per_row[name] / per_row["uniform"],
        }


def _graph(card: Card, on_every_rank: OnEveryRank, layer: Layer) -> Callable[[], list[Tensor]]:
    @torch.no_grad()
    def run(group: torch_ep.ExpertGroup) -> Tensor:
        return torch_ep.mega_moe(*layer.of_rank(group.rank, RANKS), group, headroom=0)

    return card.graph(partial(on_every_rank, run))
