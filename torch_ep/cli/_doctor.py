"""`python -m torch_ep doctor`, alone or under a launcher."""

import argparse
import os
import platform
import socket
import sys
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import torch_ep
from torch_ep import _members
from torch_ep.cli import _launcher
from torch_ep.cli._card import MIB, why_no_card
from torch_ep.cli._layers import Layer, Shape, random_layer, train, trainable
from torch_ep.cli._stock import WrongResultError, Yardstick

PACKAGES = ("cuda-bindings", "transformers")
DEEPSEEK_V3 = {"num_experts": 256, "top_k": 8, "hidden": 7168, "max_tokens": 4096}
RANK_TOKENS, RANK_EXPERTS = 64, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("the model to size the workspace for (default: DeepSeek-V3)")
    for name, default in DEEPSEEK_V3.items():
        model.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, metavar="N", help=f"({default})")
    model.add_argument("--world-size", type=int, default=8, metavar="N", help="(8)")
    model.add_argument("--ranks-per-domain", type=int, metavar="N", help="(all of them)")


def main(args: argparse.Namespace) -> int:
    model = {name: getattr(args, name) for name in (*DEEPSEEK_V3, "world_size", "ranks_per_domain")}
    try:
        workspace = torch_ep.workspace_bytes(**model)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    settings = ", ".join(f"{name}={value}" for name, value in model.items() if value is not None)

    try:
        if _launcher.launched_ranks():
            _launcher.join()
        for topic, finding in _examine(f"{workspace / MIB:.0f} MiB per rank for {settings}"):
            if _rank() == 0:
                print(f"{topic:11}{finding}", flush=True)
    except Exception as error:  # Whatever is wrong with this machine is a finding.
        print(f"FAILED on rank {_rank()}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def _gather(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def _examine(workspace: str) -> Iterator[tuple[str, str]]:
    """Findings, one at a time, so that those before a failure are shown."""
    hosts = _members.members_of(None).gather((socket.gethostname(), _versions(), _gpus()))
    for host, versions, gpus in dict.fromkeys(hosts):
        yield from (("host", host), ("versions", versions), *(("GPU", gpu) for gpu in gpus))
    yield "workspace", workspace

    ranks = len(hosts)
    shape = Shape(RANK_TOKENS * ranks, 128, 64, RANK_EXPERTS * ranks, 2)
    with warnings.catch_warnings(record=True) as fallbacks:
        warnings.filterwarnings("always", "torch_ep")
        group = torch_ep.ExpertGroup(
            num_experts=shape.experts, top_k=shape.top_k, hidden=shape.hidden, max_tokens=RANK_TOKENS
        )
    with group, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_ep uses its collective back end")  # It is a finding below.
        per_domain = group._config.ranks_per_domain
        yield "topology", f"{ranks} rank(s), as {ranks // per_domain} domain(s) of {per_domain}"
        yield "back end", _back_end(group)
        yield from (("warning", str(each.message)) for each in fallbacks)
        _self_test(group, random_layer(shape, group.expert_load.device))
        yield "self-test", "passed: mega_moe and its gradients, dispatch, combine and rail_barrier"


def _versions() -> str:
    versions = {"torch_ep": torch_ep.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
    if dist.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    for package in PACKAGES:
        versions[package] = next((found.version for found in metadata.distributions(name=package)), "absent")
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _gpus() -> tuple[str, ...]:
    indices = range(torch.cuda.device_count())
    lines = []
    for index in indices:
        gpu = torch.cuda.get_device_properties(index)
        peers = [peer for peer in indices if peer != index and torch.cuda.can_device_access_peer(index, peer)]
        lines.append(
            f"{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
            f"{gpu.total_memory / 2**30:.0f} GiB, peer access to {peers or 'none'}"
        )
    return tuple(lines) or ("none",)


def _back_end(group: torch_ep.ExpertGroup) -> str:
    if group._backend.name == "collective":
        return f"collective, because the kernels cannot serve: {group._entry().why_no_kernels or why_no_card()}"
    fused = torch.cuda.get_device_capability() == (9, 0)
    return f"cuda, for bfloat16 and float16; mega_moe is {'fused' if fused else 'not fused, which takes sm_90'}"


def _self_test(group: torch_ep.ExpertGroup, whole: Layer) -> None:
    def moe(*layer: Tensor) -> Tensor:
        return torch_ep.mega_moe(*Layer(*layer), group)

    layer = whole.of_rank(group.rank, group.world_size)
    results = train(moe, trainable(layer), grad=layer.x)
    routed = torch_ep.dispatch(layer.x, layer.ids, layer.weights, group)
    returned = torch_ep.combine(routed.rows, routed.handle, group)
    torch_ep.rail_barrier(group)
    group.check()

    by_rank = _gather([result.cpu() for result in (returned.detach(), *results)])
    returned, *joined = (torch.cat(parts).to(whole.x.device) for parts in zip(*by_rank, strict=True))
    Yardstick(whole, grad=whole.x).check("mega_moe", *joined)
    if not torch.equal(returned, whole.ids.shape[1] * whole.x):
        raise WrongResultError("dispatch and combine did not bring each token back once per slot")
