"""What does not depend on the number of tokens: a barrier, a call's time on the host, and compiling."""

import statistics
import threading
import time
from collections.abc import Iterator

import torch

import torch_ep
from torch_ep.backends import cuda
from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import ROUNDS, Card
from torch_ep.cli._layers import SHAPES, Layer, Shape, random_layer, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import ranks_on
from torch_ep.cli._stock import Yardstick
from torch_ep.ops import _groups

RANKS = 8
BARRIERS = 200
HOST_CALLS = 50  # Few enough to fit the launch queue, so that the host never waits for the GPU.
NEW_SHAPE = (2048, 1408, 6)


def latency(card: Card) -> Iterator[Row]:
    layer = random_layer(SHAPES["qwen3-30b-decode"], card.device)
    Yardstick(layer).check("torch_ep", fused_moe(*layer))
    yield {"what": "host time of an eager mega_moe", "time": _host_us(layer), "unit": "us"}
    yield {"what": "the same, with gradients", "time": _host_us(trainable(layer)), "unit": "us"}
    yield {"what": f"compiling H, I, K = {NEW_SHAPE}", "time": cuda.compile_seconds(*NEW_SHAPE), "unit": "s"}
    yield {"what": f"a barrier among {RANKS} streams, from CUDA graphs", "time": _barrier_us(card), "unit": "us"}


def _host_us(layer: Layer) -> float:
    times = []
    for _ in range(ROUNDS):
        for _ in range(HOST_CALLS):
            start = time.perf_counter()
            fused_moe(*layer)
            times.append(time.perf_counter() - start)
        layer.x[0, 0].item()  # Drains the queue.
    return statistics.median(times) * 1e6


def _barrier_us(card: Card) -> float:
    like = torch.empty(0, device=card.device, dtype=torch.bfloat16)
    one_at_a_time = threading.Lock()  # Beginning and ending a capture touch state that all threads share.

    def barriers(group: torch_ep.ExpertGroup, count: int) -> None:
        backend = _groups.backend(group.name, "barrier", like)
        for _ in range(count):
            backend.barrier()  # type: ignore[attr-defined]

    def capture(group: torch_ep.ExpertGroup) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with one_at_a_time:
            graph.capture_begin(capture_error_mode="relaxed")
        barriers(group, BARRIERS)
        with one_at_a_time:
            graph.capture_end()
        return graph

    def replay(group: torch_ep.ExpertGroup) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graphs[group.rank].replay()  # Absorbs the difference between the ranks' launch times.
        start.record()
        graphs[group.rank].replay()
        end.record()
        return start, end

    with ranks_on(card, RANKS, Shape(1, 8, 8, RANKS, 1), "streams") as on_every_rank:
        on_every_rank(lambda group: barriers(group, 1))
        torch.cuda.synchronize()
        graphs = on_every_rank(capture)
        times = []
        for _ in range(ROUNDS):
            events = on_every_rank(replay)
            torch.cuda.synchronize()
            times += [start.elapsed_time(end) for start, end in events]
    return statistics.median(times) / BARRIERS * 1e3
