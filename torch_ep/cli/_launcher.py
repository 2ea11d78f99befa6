"""Joins the job that a launcher has started: torchrun, or any other that sets the same variables."""

import os

import torch
import torch.distributed as dist

from torch_ep import _members, _topology
from torch_ep.testing._processes import shared_gpu_environment


def launched_ranks() -> int | None:
    """How many processes a launcher has started, if one started this."""
    # Some clusters set the others for a whole machine, also in a shell from which this runs alone.
    started = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if started else None


def join() -> None:
    """Makes the default process group. The ranks of a host take its GPUs in turn, and share them if too few."""
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus else "gloo")
    if gpus:
        # A rank that sees one GPU may have it to itself. NCCL reads the variables only at the first collective.
        seats = _members.members_of(None).gather(_topology.seat(torch.device("cuda"), dist.get_rank()))
        if len(set(seats)) < len(seats):
            os.environ.update(shared_gpu_environment(dist.get_rank()))
