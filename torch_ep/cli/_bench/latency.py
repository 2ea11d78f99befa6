"""What does not depend on the number of tokens: a call's time on the host, and a barrier."""

import itertools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_ep
from torch_ep._compat.bench import keep_stream_busy
from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Layer, Shape, random_layer, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import PEER_TIMEOUT, group_for
from torch_ep.cli._stock import Yardstick
from torch_ep.testing import capture, run_ranks
from torch_ep.testing._stages import first_of

RANKS = 8
ROUNDS = 4
HOST_CALLS = 25  # in a round. Few enough to fit the launch queue, so that the host never waits for the GPU.
FEWEST_TOKENS = 32
REPEATED, NEW_TOKENS, NEW_MATRICES = "repeated us", "new tokens us", "new matrices too us"
SHIFT = 128  # elements between one call's matrices and the next's, which keeps them aligned
BARRIERS = 400
HEAD_START = 200_000_000  # GPU cycles. The host launches the ranks' graphs no faster than they run.

Timed = Callable[..., Any]  # calls `op(*arguments, **options)`, and notes the time under the op's name


def latency(card: Card) -> Iterator[Row]:
    calls = _Calls(SHAPES["qwen3-30b-decode"], card.device)
    Yardstick(calls.repeated).check("torch_ep", fused_moe(*calls.repeated))
    with group_for(card, calls.shape) as group:
        yield from _host_times(calls, group, None)
    with first_of(RANKS), group_for(card, calls.shape, intermediate=calls.shape.intermediate) as group:
        yield from _host_times(calls, group, group)


class _Calls:
    """Arguments for calls. No T comes twice, unless the whole call is repeated, and no address within a series."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.count = ROUNDS * HOST_CALLS
        series = 2 * 2 * 3  # alone or not, with gradients or not, and two of mega_moe beside one of the other ops
        self._unseen = list(range(FEWEST_TOKENS + 1, FEWEST_TOKENS + 1 + series * self.count))
        self.shape = shape._replace(tokens=self._unseen[-1] + 1)
        random.Random(0).shuffle(self._unseen)
        self.largest = random_layer(self.shape, device)
        self.repeated = self._with_tokens(FEWEST_TOKENS)
        self._pools = [
            torch.cat([part.flatten(), part.new_zeros(series * self.count * SHIFT)]) for part in self.largest[3:]
        ]

    def _with_tokens(self, tokens: int) -> Layer:
        x, ids, weights = (part[:tokens].clone() for part in self.largest[:3])
        return self.largest._replace(x=x, ids=ids, weights=weights)

    def series(self, kind: str) -> list[Layer]:
        return [self.repeated if kind == REPEATED else self._new(kind == NEW_MATRICES) for _ in range(self.count)]

    def _new(self, matrices_too: bool) -> Layer:
        layer = self._with_tokens(self._unseen.pop())

        def moved(pool: Tensor, like: Tensor) -> Tensor:
            return pool[SHIFT * len(self._unseen) :][: like.numel()].view_as(like)

        return Layer(*layer[:3], *map(moved, self._pools, layer[3:])) if matrices_too else layer


def _host_times(calls: _Calls, group: torch_ep.ExpertGroup, moe_group: torch_ep.ExpertGroup | None) -> Iterator[Row]:
    def moe(timed: Timed, layer: Layer) -> None:
        timed(torch_ep.mega_moe, *layer, moe_group)

    def there_and_back(timed: Timed, layer: Layer) -> None:
        routed = timed(torch_ep.dispatch, *layer[:3], group, capacity=2 * layer.ids.numel())
        timed(torch_ep.combine, routed.rows, routed.handle, group, weights=routed.weights)

    def arguments(layer: Layer, gradients: bool) -> Layer:
        local = len(group.local_experts)
        layer = layer._replace(gate_up=layer.gate_up[:local], down=layer.down[:local])
        return trainable(layer) if gradients else layer

    for gradients in (False, True):
        rows: dict[str, Row] = defaultdict(dict)
        with torch.set_grad_enabled(gradients):  # Among peers, grad mode alone prepares a backward.
            for step, kinds in (moe, (REPEATED, NEW_TOKENS, NEW_MATRICES)), (there_and_back, (REPEATED, NEW_TOKENS)):
                _medians(step, [arguments(calls.largest, gradients)])  # Loads kernels, fills the allocator.
                for kind in kinds:
                    series = [arguments(layer, gradients) for layer in calls.series(kind)]
                    for op, us in _medians(step, series).items():
                        rows[op][kind] = us
        for op, row in rows.items():
            yield {"op": op, "ranks": group.world_size, "gradients": "yes" if gradients else "no", **row}


def _medians(step: Callable[[Timed, Layer], None], layers: list[Layer]) -> dict[str, float]:
    times = defaultdict(list)

    def timed(op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = op(*arguments, **options)
        end = time.perf_counter()
        times[op.__name__].append(end - start)
        return result

    for index, layer in enumerate(layers):
        if index % HOST_CALLS == 0:
            layer.ids[0, 0].item()  # Drains the queue.
        step(timed, layer)
    return {op: statistics.median(seconds) * 1e6 for op, seconds in times.items()}


def barrier(card: Card) -> Iterator[Row]:
    def time_barriers(rank: int) -> list[float]:
        group = torch_ep.ExpertGroup(
            num_experts=RANKS, top_k=1, hidden=8, max_tokens=1, backend=card.backend, timeout=PEER_TIMEOUT
        )
        replay = capture(lambda: [group._backend.barrier() for _ in range(BARRIERS)])
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUNDS)]
        keep_stream_busy(HEAD_START)
        replay()  # Lines the ranks up.
        for start, end in events:
            start.record()
            replay()
            end.record()
        group.check()
        torch.cuda.current_stream().synchronize()
        return [start.elapsed_time(end) for start, end in events]

    times = run_ranks(time_barriers, RANKS, how="streams", device="cuda")
    yield {"ranks": RANKS, "us": statistics.median(itertools.chain(*times)) / BARRIERS * 1e3}
