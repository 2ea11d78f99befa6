"""Many ranks on one machine."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_ep import _settings
from torch_ep.testing._processes import Pool
from torch_ep.testing._threads import run_threads

_T = TypeVar("_T")


def run_ranks(
    fn: Callable[..., _T],
    world_size: int,
    *args: Any,
    how: str = "processes",
    device: str = "cpu",
    process_backend: str | None = None,
    timeout: float = 600.0,
) -> list[_T]:
    """Calls `fn(rank, *args)` on each of `world_size` ranks, and returns the results by rank.

    Inside `fn`, an `ExpertGroup` made without a process group spans the ranks. If a rank raises, so does this call,
    at once, with the rank before the message.

    Args:
        how: "processes" starts one process per rank, with a default process group; `fn`, `args` and the results are
            pickled. "phases" and "streams" start one thread per rank, on the current GPU. In "phases" all share one
            stream and take turns at each barrier; in "streams" each has its own, and they really race.
        device: "cpu" or "cuda". Processes take the visible GPUs in turn, and share them if there are too few.
        process_backend: for "processes". By default "gloo" on the CPU and "nccl" on GPUs.
        timeout: seconds for the whole run, after which it raises `TimeoutError`.
    """
    _settings.check_count("world_size", world_size, _settings.MAX_RANKS)
    _settings.check_choice("how", how, "processes", "phases", "streams")
    _settings.check_choice("device", device, "cpu", "cuda")
    if how == "processes":
        with Pool(world_size, device, process_backend) as pool:
            return pool.run(fn, args, timeout)
    if process_backend is not None:
        raise ValueError(f"process_backend must be None for how={how!r}, got {process_backend!r}")
    return run_threads(fn, world_size, args, how, device, timeout)
