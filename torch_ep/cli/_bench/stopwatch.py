"""Times each stage of each rank, for ranks that take turns on one GPU.

A *stage* is what a rank does from one barrier to the next. Ranks with a GPU each would run their stages side by side,
so a call would take the sum, over its stages, of the slowest rank's time.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torch_ep
from torch_ep.backends.cuda.run import Stage
from torch_ep.cli._card import Card
from torch_ep.cli._layers import Shape
from torch_ep.cli._ranks import OnEveryRank, Order, group_for, ranks_on
from torch_ep.testing._stages import Streams, launch_steps
from torch_ep.testing._threads import workspaces_from

MODEL_SMS = 16  # With these, PCIe is about as slow beside the GEMMs as NVLink is beside all of an H100's.

Times = list[list[float]]  # ms, by call and stage


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True, external=True)  # so that a graph records it on each replay
    event.record()
    return event


class _Timed(Streams):
    """An `idle` rank publishes and lends, but leaves out its GEMMs and what follows them."""

    def __init__(self, meet: Callable[[], None], turn: threading.Lock, idle: bool) -> None:
        super().__init__(meet)
        self._turn, self._idle = turn, idle
        self.calls: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = []

    def run(self, stages: Sequence[Stage]) -> None:
        self.calls.append([])
        for index, stage in enumerate(stages):
            with self._turn:
                began = _now()
                if index:
                    launch_steps(stages[index - 1], 1, 1)
                if not (self._idle and index >= len(stages) - 2):
                    self.work(stage)
                if stage.wait is not None:
                    launch_steps(stage, 0, 0)
                self.calls[-1].append((began, _now()))
            self.meet()


class Stopwatch:
    """A CUDA graph of `order` on every rank of one domain. Given `only`, the other ranks are idle."""

    def __init__(self, card: Card, on_every_rank: OnEveryRank, order: Order, only: int | None = None) -> None:
        turn = threading.Lock()
        runners: dict[int, _Timed] = {}
        self._runners = runners  # `timed` must not refer to `self`: in a cycle, the graph's memory would outlive it.

        def timed(group: torch_ep.ExpertGroup) -> Any:
            members: Any = group._members
            usual = members.runner
            members.runner = runners[group.rank] = _Timed(usual.meet, turn, only not in (None, group.rank))
            try:
                return order(group)
            finally:
                members.runner = usual

        self.replay = card.graph(functools.partial(on_every_rank, timed))

    def read(self) -> list[Times]:
        """Replays the graph, and returns each rank's times."""
        self.replay()
        torch.cuda.synchronize()
        return [
            [[began.elapsed_time(ended) for began, ended in call] for call in runner.calls]
            for _, runner in sorted(self._runners.items())
        ]


def side_by_side(ranks: Sequence[Times]) -> list[float]:
    """The ms of each call."""
    return [sum(map(max, zip(*call, strict=True))) for call in zip(*ranks, strict=True)]


class ScaleModel:
    """A scale model of NVLink: one rank has its workspace on the GPU, and reaches its peers' over PCIe.

    That rank is to use `MODEL_SMS`. The model leaves out the peers' own traffic, which would share the link.
    """

    def __init__(self, card: Card, count: int, shape: Shape, **settings: Any) -> None:
        """The arguments are those of `ranks_on`. Later groups may be smaller."""
        self._card, self._count, self._shape = card, count, shape
        self.headroom = card.sms - MODEL_SMS
        sizes = {"num_experts": shape.experts, "top_k": shape.top_k, "hidden": shape.hidden, "max_tokens": shape.tokens}
        size = torch_ep.workspace_bytes(world_size=count, **sizes, **settings)
        self._pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(count - 1)]

    @contextlib.contextmanager
    def around(self, rank: int, **settings: Any) -> Iterator[OnEveryRank]:
        def allocate(other: int, size: int) -> Tensor:
            if other == rank:
                return torch.empty(size, dtype=torch.uint8, device=self._card.device)
            address = self._pinned[other - (other > rank)][:size].data_ptr()
            view = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=view), device=self._card.device)

        def make_group(*arguments: Any, **options: Any) -> torch_ep.ExpertGroup:
            with workspaces_from(allocate):
                return group_for(*arguments, **options)

        with ranks_on(self._card, self._count, self._shape, make_group, **settings) as on_every_rank:
            yield on_every_rank
