"""The GPU as a measuring instrument."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from torch_ep.backends import cuda

Result = TypeVar("Result")

BATCH_MS = 50.0  # The host queues this much work at a time, and stays one batch ahead of the GPU.
MIB = 2**20


def why_no_card() -> str | None:
    """Why the kernels cannot run in this process, if they cannot. Starts CUDA."""
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} sees no CUDA GPU on this machine"
    if not torch.cuda.is_initialized():
        # Streams that share a hardware queue wait for each other, which ranks and competitors must not.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return cuda.unavailable(None, torch.device("cuda", torch.cuda.current_device()))


class Reading(NamedTuple):
    """What the card did while a contender was timed."""

    case: str
    contender: str
    mhz: int
    watts: int


class Card:
    backend = "cuda"

    def __init__(self, seconds: float = 1.0) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)
        self.sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        self.readings: list[Reading] = []
        self.seconds = seconds
        self._stream = torch.cuda.Stream()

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

    def race(self, contenders: Mapping[str, Callable[[], object]], case: str = "") -> dict[str, float]:
        """Each contender's mean ms as a job sustains it. The clock and the power go to `readings`, under `case`."""
        ms = {}
        for name, run in contenders.items():
            ms[name], mhz, watts = self._sustain(run)
            self.readings.append(Reading(case, name, round(mhz), round(watts)))
        return ms

    def _sustain(self, run: Callable[[], object]) -> tuple[float, float, float]:
        """Ms, MHz and watts, with `run` alone on the card and never pausing.

        A card keeps to its power limit by lowering its clock, over some hundreds of milliseconds. So the first stretch
        is thrown away: it runs on the clock that the contender before left behind.
        """
        meter, ends = self._meter, []

        def queue(calls: int) -> None:
            for _ in range(calls):
                run()
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()

        def stretch(calls: int) -> list[int]:
            """The clock at the end of each batch. It returns with one more batch under way."""
            clocks: list[int] = []
            deadline = time.perf_counter() + self.seconds
            while not clocks or time.perf_counter() < deadline:
                queue(calls)
                ends[-2].synchronize()
                clocks.append(meter.mhz())
            return clocks

        queue(2)
        queue(2)
        ends[1].synchronize()
        calls = max(1, round(2 * BATCH_MS / ends[0].elapsed_time(ends[1])))
        stretch(calls)
        first = len(ends) - 1
        clocks = stretch(calls)
        watts = meter.watts()
        ends[-1].synchronize()
        return ends[first].elapsed_time(ends[-1]) / (calls * len(clocks)), statistics.mean(clocks), watts

    @functools.cached_property
    def _meter(self) -> "_Meter":
        return _Meter(self.device)

    @functools.cached_property
    def bytes_read_per_ms(self) -> float:
        data = torch.rand(512 * MIB, device=self.device)
        return data.nbytes / self._sustain(data.sum)[0]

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


class _Meter:
    def __init__(self, device: torch.device) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml: Any = pynvml
        # NVML's own numbering ignores CUDA_VISIBLE_DEVICES.
        self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")

    def mhz(self) -> int:
        return self._nvml.nvmlDeviceGetClockInfo(self._card, self._nvml.NVML_CLOCK_SM)

    def watts(self) -> float:
        """The card's own mean over the last second."""
        return self._nvml.nvmlDeviceGetPowerUsage(self._card) / 1e3
