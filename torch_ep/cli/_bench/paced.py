"""DeepSeek-V3 across domains, on a model of the network whose rate is set against the compute's time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_ep
from torch_ep.cli._card import Card
from torch_ep.cli._layers import GRADIENTS, Shape, random_layer, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import ranks_on
from torch_ep.cli._stock import Yardstick
from torch_ep.testing._paced import PacedRail, in_chunks

DEEPSEEK = Shape(4096, 7168, 2048, 256, 8)
DOMAINS = (2, 4)
RATIOS = (0.5, 1.0, 2.0)  # of the network's time to the compute's
# Every rank has the experts, tokens and rows that it would have in a full domain. Two of each domain fit one GPU.
FULL_DOMAIN, RANKS_PER_DOMAIN = 8, 2
TITLE = (
    f"A MODEL of the network: DeepSeek-V3 on domains of {FULL_DOMAIN}, of which {RANKS_PER_DOMAIN} ranks run, all "
    "taking turns on this GPU.\nTheir puts arrive at a set rate. Times are per rank, and the compute's is that of the "
    "call in one piece at an unlimited rate."
)

Passes = dict[str, Callable[[], list[Any]]]  # forward and backward, which each return every rank's results


def paced_rail(card: Card) -> Iterator[Row]:
    for domains in DOMAINS:
        yield from _measure(card, _Job(card, domains))


def _measure(card: Card, job: "_Job") -> Iterator[Row]:
    case = f"{job.domains} domains"
    with in_chunks(1), job.start() as (_, passes):
        compute = card.race(passes, f"{case}, in one piece")
    with job.start() as (rail, passes):
        unlimited = card.race(passes, f"{case}, in chunks")
        for name, run in passes.items():
            rail.take_sent_bytes()
            run()
            sent = max(rail.take_sent_bytes())
            for ratio in RATIOS:
                # The ranks take turns, so the compute is that of them all. Their network cards work side by side.
                network = ratio * compute[name]
                rail.set_rate(sent / network * 1e3)
                ms = card.race({name: run}, f"{case}, network {ratio:g}")[name]
                yield {
                    "domains": job.domains,
                    "pass": name,
                    "MB sent": sent / 1e6,
                    "compute ms": compute[name] / job.ranks,
                    "in chunks ms": unlimited[name] / job.ranks,
                    "GB/s": sent / network * job.ranks / 1e6,
                    "network ms": network / job.ranks,
                    "both ms": ms / job.ranks,
                    "multiple of the larger": ms / max(compute[name], network),
                }


class _Job:
    """All ranks have the same tokens and the same matrices, so that one rank's layer says what is right."""

    def __init__(self, card: Card, domains: int) -> None:
        self._card, self.domains, self.ranks = card, domains, domains * RANKS_PER_DOMAIN
        local = DEEPSEEK.experts // (domains * FULL_DOMAIN)
        self._shape = DEEPSEEK._replace(experts=local * self.ranks)
        routed = random_layer(self._shape._replace(hidden=1, intermediate=1), card.device)
        layer = random_layer(DEEPSEEK._replace(experts=local, top_k=1), card.device)
        self._layer, self._grad = layer._replace(ids=routed.ids, weights=routed.weights), torch.randn_like(layer.x)
        self._yardstick = Yardstick(self._layer._replace(ids=routed.ids % local), self._grad)

    @contextlib.contextmanager
    def start(self) -> Iterator[tuple[PacedRail, Passes]]:
        """Yields the network, and CUDA graphs whose results have been checked."""
        card, layers = self._card, [trainable(self._layer) for _ in range(self.ranks)]

        def forward(group: torch_ep.ExpertGroup) -> Tensor:
            return torch_ep.mega_moe(*layers[group.rank], group, headroom=0)

        def backward(group: torch_ep.ExpertGroup) -> tuple[Tensor, ...]:
            inputs = [getattr(layers[group.rank], name) for name in GRADIENTS]
            return torch.autograd.grad(ys[group.rank], inputs, self._grad, retain_graph=True)

        with ranks_on(card, self.ranks, self._shape, ranks_per_domain=RANKS_PER_DOMAIN) as on_every_rank:
            rail = PacedRail(self.ranks, card.sms, card.device)
            on_every_rank(rail.serve)
            passes = {"forward": card.graph(functools.partial(on_every_rank, forward))}
            ys = passes["forward"]()
            passes["backward"] = card.graph(functools.partial(on_every_rank, backward))
            self._check(ys, passes["backward"]())
            yield rail, passes
            passes.clear()

    def _check(self, ys: list[Tensor], gradients: list[tuple[Tensor, ...]]) -> None:
        matrices = [torch.zeros_like(each, dtype=torch.float32) for each in gradients[0][2:]]
        for each in gradients:
            for mean, gradient in zip(matrices, each[2:], strict=True):
                mean.add_(gradient, alpha=1 / self.ranks)
        for rank in 0, self.ranks - 1:
            self._yardstick.check(f"rank {rank}", ys[rank].detach(), *gradients[rank][:2], *matrices)
