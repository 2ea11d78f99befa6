"""The GPU as a measuring instrument."""

import functools
import os
import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from torch_ep.backends import cuda

Result = TypeVar("Result")

ROUNDS = 5
TURN_MS = 50.0
MIB = 2**20


def why_no_card() -> str | None:
    """Why the kernels cannot run in this process, if they cannot. Starts CUDA."""
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} sees no CUDA GPU on this machine"
    if not torch.cuda.is_initialized():
        # Streams that share a hardware queue wait for each other, which ranks and competitors must not.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return cuda.unavailable(None, torch.device("cuda", torch.cuda.current_device()))


class Card:
    backend = "cuda"

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        self.sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        self._stream = torch.cuda.Stream()
        self._larger_than_l2 = torch.rand(64 * MIB, device=self.device)

    def graph(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """`run` as a CUDA graph. Every replay returns the same tensors."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # Relaxed, because ranks launch from threads of their own.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="relaxed"):
            result = run()

        def replay(keep_inputs_alive: object = run) -> Result:
            graph.replay()
            return result

        return replay

    def race(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """Each contender's median ms. A card slows down as it heats up, so they take turns, in rotating order."""
        names = list(contenders)
        calls = {name: max(2, min(100, int(TURN_MS / self._times(contenders[name], 2)[1]))) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(ROUNDS):
            for name in names:
                times[name] += self._times(contenders[name], calls[name])
            names.append(names.pop(0))
        return {name: statistics.median(samples) for name, samples in times.items()}

    def _times(self, run: Callable[[], object], calls: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for start, end in events:
            self._larger_than_l2.sum()  # Empties L2. Reading leaves no dirty lines for `run` to write back.
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    @functools.cached_property
    def bytes_read_per_ms(self) -> float:
        data = torch.rand(512 * MIB, device=self.device)
        return data.nbytes / self.race({"read": data.sum})["read"]

    def kept_mib(self, run: Callable[[], torch.Tensor]) -> float:
        """What stays allocated, besides the result itself, while `run`'s result lives."""
        before = torch.cuda.memory_allocated()
        result = run()
        return (torch.cuda.memory_allocated() - before - result.nbytes) / MIB

    def peak_mib(self, run: Callable[[], object]) -> float:
        """The most that `run` has allocated at once."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / MIB
