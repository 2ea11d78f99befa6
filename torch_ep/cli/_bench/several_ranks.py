"""`mega_moe` on 8 ranks that share one GPU, phase by phase. No link is involved, so this is the kernels' own cost."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Layer, random_layer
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


def _graph(card: Card, on_every_rank: OnEveryRank, layer: Layer) -> Callable[[], list[Tensor]]:
    @torch.no_grad()
    def run(group: torch_ep.ExpertGroup) -> Tensor:
        return torch_ep.mega_moe(*layer.of_rank(group.rank, RANKS), group, headroom=0)

    return card.graph(partial(on_every_rank, run))
