"""Runners of a plan's stages, for ranks that share one GPU and cannot simply wait for each other there."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torch_ep import _members
from torch_ep.backends import rails
from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.plans.plan import Fields, Launch, Plan
from torch_ep.backends.cuda.run import Stage
from torch_ep.backends.cuda.runtime.driver import check
from torch_ep.backends.rails._links import DeviceLink, Mapped


class Streams:
    """Each rank has a stream, and they really race. `meet` waits on the host until all ranks have called it."""

    def __init__(self, meet: Callable[[], None]) -> None:
        self.meet = meet

    def run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            self.work(stage)
            if stage.wait is not None:
                self.wait(stage)

    def work(self, stage: Stage) -> None:
        for launch in stage.launches:
            check(launch())

    def wait(self, stage: Stage) -> None:
        # Loading a kernel waits for running ones. So no rank may be able to load while only some are in the barrier.
        self.meet()
        launch_steps(stage, stage.params.first_step, stage.params.last_step)
        self.meet()


class Phases(Streams):
    """The ranks take turns on the GPU. Each step of a wait is launched once every rank has launched the one before."""

    def wait(self, stage: Stage) -> None:
        first = stage.params.first_step
        for step in range(first, stage.params.last_step + 1):
            if step > first:
                self.meet()
            launch_steps(stage, step, step)


def launch_steps(stage: Stage, first: int, last: int) -> None:
    """Some steps of the stage's wait. The first only arrives."""
    assert stage.wait is not None
    params, whole = stage.params, (stage.params.first_step, stage.params.last_step)
    params.first_step, params.last_step = first, last
    try:
        check(stage.wait())
    finally:
        params.first_step, params.last_step = whole


class _FirstOf(_members.Alone):
    def __init__(self, world_size: int) -> None:
        self.rank, self.global_ranks = 0, list(range(world_size))

    def gather(self, value: Any) -> list[Any]:
        return [value] * len(self.global_ranks)

    def share(self, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
        memory, addresses = super().share(nbytes, device)
        return memory.zero_(), addresses * len(self.global_ranks)


@contextlib.contextmanager
def first_of(world_size: int) -> Iterator[None]:
    """A group made in the block is rank 0 of so many, to measure what an op costs one rank in host time or memory.

    It launches every kernel, but its barriers only arrive, and it stands in for its own peers. Results mean nothing.
    """
    whole_plan = Builder.plan

    def unanswered(builder: Builder) -> Plan:
        plan = whole_plan(builder)
        return plan._replace(launches=tuple(map(_only_arriving, plan.launches)))

    make = mock.patch.object(_members.thread, "make", lambda: _FirstOf(world_size))
    # A real network would wait for the other domains to connect.
    link = mock.patch.object(rails, "_link", lambda _, members, rank, peers: DeviceLink(rank, members, Mapped(rank)))
    with make, link, mock.patch.object(Builder, "plan", unanswered):
        yield


def _only_arriving(launch: Launch) -> Launch:
    def cut(params: Fields) -> Fields:
        if "barrier" in params:
            return params | {"barrier": cut(params["barrier"])}
        return params | {"last_step": params.get("first_step", 0)}

    return launch._replace(params=cut(launch.params)) if launch.waits else launch
