"""Compiles every contender's kernels side by side, in processes that fill the caches on disk and end."""

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import Literal, NamedTuple

import torch

import torch_ep
from torch_ep.cli._bench import adapters, peers
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._bench.one_rank import FORMATS, fused_moe
from torch_ep.cli._card import Card
from torch_ep.cli._layers import Shape, random_layer, train, trainable
from torch_ep.cli._output import progress
from torch_ep.cli._stock import compiled_stock_moe

BYTES_PER_PROCESS = 5 * 2**30  # of GPU memory, on average: a layer, its gradients and a CUDA context


class Job(NamedTuple):
    shape: Shape
    stock: bool = False
    backward: bool = False
    format: Literal["fp8", "mxfp4"] | None = None
    peer: bool = False  # the other library that has GEMMs for this format
    adapted: bool | None = None  # whether frozen experts have adapters; None outside that section
    fp8_activations: bool = False


def jobs(section: str, shape: Shape, lineup: Lineup) -> Iterator[Job]:
    """What a section compiles for a shape."""
    if "stock compiled" in lineup and section in ("forward", "quantized", "training"):
        yield Job(shape, stock=True, backward=section == "training")
    small = shape._replace(tokens=8, experts=2, top_k=1)  # A kernel depends on H and I only.
    if section == "quantized":
        yield from (Job(small, format=name) for name in FORMATS)
        yield Job(small, format="mxfp4", fp8_activations=True)
        yield from (Job(shape, format=name, peer=True) for name in FORMATS if peers.GEMMS[name][0] in lineup)
    elif section == "adapters":
        if "stock compiled" in lineup:
            yield Job(shape, stock=True, backward=True, adapted=True)
        for name in None, *FORMATS:
            yield from (Job(small, backward=True, format=name, adapted=each) for each in (False, True))
    else:
        yield Job(small, backward=section in ("training", "micro-batches", "scaling"))


def compile_side_by_side(card: Card, wanted: Iterable[Job]) -> None:
    """The slowest come first. A section compiles whatever is still missing afterwards."""
    queue = sorted(dict.fromkeys(wanted), key=lambda job: (job.peer, job.backward, job.stock), reverse=True)
    processes = min(len(queue) - 1, len(os.sched_getaffinity(0)) - 1, torch.cuda.mem_get_info()[0] // BYTES_PER_PROCESS)
    if processes < 1:
        return
    progress(f"compiling, in {processes + 1} processes")
    own = next((job for job in queue if job.stock), queue[-1])  # This process has Inductor to start in any case.
    queue.remove(own)
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start, (card.device,))
    with pool, suppress(BrokenExecutor):  # A process may die, say for lack of memory.
        failures = pool.map(_run, queue)
        for failure in filter(None, [_run(own), *failures]):
            progress(f"left for later: {failure}")


def _start(device: torch.device) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts a pool of its own
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # With 32 queues each, a GPU has room for only twenty processes.
    torch.cuda.set_device(device)


def _run(job: Job) -> str | None:
    """Returns what went wrong."""
    try:
        _call_once(job, torch.device("cuda", torch.cuda.current_device()))
    except Exception as error:
        return f"{job}: {type(error).__name__}: {error}"
    finally:
        torch.cuda.empty_cache()
    return None


def _call_once(job: Job, device: torch.device) -> None:
    layer, moe = random_layer(job.shape, device), compiled_stock_moe() if job.stock else fused_moe
    if job.adapted is not None:
        adapters.call_once(layer, job.format, job.adapted, job.stock)
    elif job.format:
        gate_up, down = (torch_ep.quantize(matrices, job.format) for matrices in layer[3:])
        if job.peer:
            peers.GEMMS[job.format][1](gate_up, down)(*layer[:3])
        else:
            moe(*layer[:3], gate_up, down, fp8_activations=job.fp8_activations)
    elif job.backward:
        train(moe, trainable(layer), torch.randn_like(layer.x))
    else:
        moe(*layer)
