"""Ranks on one GPU that take orders, so that one thread can capture and time all of them."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import torch

import torch_ep
from torch_ep.cli._card import Card
from torch_ep.cli._layers import Shape
from torch_ep.testing import run_ranks

Order = Callable[[torch_ep.ExpertGroup], Any]
OnEveryRank = Callable[[Order], list[Any]]

PEER_TIMEOUT = 10.0
LIFETIME = 3600.0


def group_for(card: Card, shape: Shape, **settings: Any) -> torch_ep.ExpertGroup:
    """`shape` has one rank's tokens and all ranks' experts. `settings` go to the group."""
    return torch_ep.ExpertGroup(
        num_experts=shape.experts,
        top_k=shape.top_k,
        hidden=shape.hidden,
        max_tokens=shape.tokens,
        device=card.device,
        backend=card.backend,
        timeout=PEER_TIMEOUT,
        **settings,
    )


@contextlib.contextmanager
def ranks_on(
    card: Card, count: int, shape: Shape, make_group: Callable[..., torch_ep.ExpertGroup] = group_for, **settings: Any
) -> Iterator[OnEveryRank]:
    """Yields a function that has every rank call `order(group)`, and returns their results.

    The arguments are those of `group_for`. Orders run phase by phase, on the caller's current stream.
    """
    inboxes: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(count)]

    def serve(rank: int) -> None:
        with make_group(card, shape, **settings) as group:
            for order, stream, reply in iter(inboxes[rank].get, None):
                try:
                    with torch.cuda.stream(stream):
                        reply.set_result(order(group))
                except Exception as error:
                    reply.set_exception(error)
                del order, reply  # or an idle rank would keep its last results

    def on_every_rank(order: Order) -> list[Any]:
        stream = torch.cuda.current_stream() if card.device.type == "cuda" else None
        replies: list[Future] = [Future() for _ in inboxes]
        for inbox, reply in zip(inboxes, replies, strict=True):
            inbox.put((order, stream, reply))
        for reply in replies:
            if reply not in wait([reply, running], return_when=FIRST_COMPLETED).done:
                running.result()  # The ranks are gone, and this says why.
        return [reply.result() for reply in replies]

    with ThreadPoolExecutor(1) as launcher:
        running: Future = launcher.submit(
            run_ranks, serve, count, how="phases", device=card.device.type, timeout=LIFETIME
        )
        try:
            yield on_every_rank
            on_every_rank(torch_ep.ExpertGroup.check)
        finally:
            for inbox in inboxes:
                inbox.put(None)
