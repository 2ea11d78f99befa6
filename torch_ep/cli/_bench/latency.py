"""What does not depend on the number of tokens: a barrier, a call's time on the host, and compiling."""

import itertools
import statistics
import time
from collections.abc import Iterator

import torch

import torch_ep
from torch_ep.backends import cuda
from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import ROUNDS, Card
from torch_ep.cli._layers import SHAPES, Layer, random_layer, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import PEER_TIMEOUT
from torch_ep.cli._stock import Yardstick
from torch_ep.testing import capture, run_ranks

RANKS = 8
BARRIERS = 400
HEAD_START = 200_000_000  # GPU cycles. The host launches the ranks' graphs no faster than they run.
HOST_CALLS = 50  # Few enough to fit the launch queue, so that the host never waits for the GPU.
NEW_SHAPE = (2048, 1408)


def latency(card: Card) -> Iterator[Row]:
    layer = random_layer(SHAPES["qwen3-30b-decode"], card.device)
    Yardstick(layer).check("torch_ep", fused_moe(*layer))
    yield {"what": "host time of an eager mega_moe", "time": _host_us([layer]), "unit": "us"}
    yield {"what": "the same, with gradients", "time": _host_us([trainable(layer)]), "unit": "us"}
    moved = [layer._replace(x=layer.x.clone()) for _ in range(ROUNDS * HOST_CALLS)]
    yield {"what": "without gradients, on tokens at a new address", "time": _host_us(moved), "unit": "us"}
    for what, files in {"to serve": ["forward.cu"], "to train": ["forward.cu", "backward.cu"]}.items():
        seconds = cuda.compile_seconds(*NEW_SHAPE, *files)
        yield {"what": f"compiling H, I = {NEW_SHAPE} {what}", "time": seconds, "unit": "s"}
    yield {"what": f"a barrier among {RANKS} streams, from CUDA graphs", "time": _barrier_us(card), "unit": "us"}


def _host_us(layers: list[Layer]) -> float:
    times, calls = [], itertools.cycle(layers)
    for _ in range(ROUNDS):
        for layer in itertools.islice(calls, HOST_CALLS):
            start = time.perf_counter()
            fused_moe(*layer)
            times.append(time.perf_counter() - start)
        layer.x[0, 0].item()  # Drains the queue.
    return statistics.median(times) * 1e6


def _barrier_us(card: Card) -> float:
    def time_barriers(rank: int) -> list[float]:
        group = torch_ep.ExpertGroup(
            num_experts=RANKS, top_k=1, hidden=8, max_tokens=1, backend=card.backend, timeout=PEER_TIMEOUT
        )
        replay = capture(lambda: [group._backend.barrier() for _ in range(BARRIERS)])
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)]
        torch.cuda._sleep(HEAD_START)
        replay()  # Lines the ranks up.
        for start, end in events:
            start.record()
            replay()
            end.record()
        group.check()
        torch.cuda.current_stream().synchronize()
        return [start.elapsed_time(end) for start, end in events]

    times = run_ranks(time_barriers, RANKS, how="streams", device="cuda")
    return statistics.median(itertools.chain(*times)) / BARRIERS * 1e3
