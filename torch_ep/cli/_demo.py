"""Trains a small MoE model with FSDP2 and expert parallelism, after checking it against one process."""

import argparse
import copy
import os
import shutil
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

import torch_ep
from torch_ep.cli import _launcher
from torch_ep.testing import reference_moe, run_ranks

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS_PER_RANK, TOP_K, LAYERS = 256, 128, 64, 4, 2, 2
TOKENS = {"cpu": 256, "cuda": 4096}  # per rank and step
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
ALLOWED_ERROR = {"cpu": 1e-4, "cuda": 5e-2}  # some roundings of each dtype; a misrouted token or a wrong scale is more
LIFETIME = 24 * 3600.0


class Block(nn.Module):
    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, num_experts, bias=False)
        self.experts = torch_ep.nn.Experts(num_experts, HIDDEN, INTERMEDIATE)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = self.router(x).float().sigmoid().topk(TOP_K)
        return x + self.experts(x, ids, weights), ids


class Model(nn.Module):
    """Learns to map each token to another. The embedding and the head are frozen, so the experts have to."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(num_experts) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False).requires_grad_(False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the expert ids of each layer."""
        x, routing = self.embedding(tokens).requires_grad_(), []  # so that all blocks share one compiled graph
        for block in self.blocks:
            x, ids = block(x)
            routing.append(ids)
        return _loss(self.head(x).float(), tokens), torch.stack(routing)


def _loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return functional.cross_entropy(logits, (5 * tokens + 1) % VOCABULARY)


def _batch(step: int, rank: int, device: str) -> Tensor:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
    return torch.randint(VOCABULARY, (TOKENS[device],), generator=generator).to(device)


def _gradient_error(model: Model, original: Model, routing: Tensor, device: str) -> float:
    """The largest relative error of the first step's gradients, against all ranks' batches in one process.

    That process takes the ranks' expert ids, since rounding may break a near tie the other way.
    """
    ranks = dist.get_world_size()
    routings = [torch.empty_like(routing) for _ in range(ranks)]
    dist.all_gather(routings, routing)
    tokens = torch.cat([_batch(1, rank, device) for rank in range(ranks)])
    x = original.to(device, torch.float64).embedding(tokens)
    for block, ids in zip(original.blocks, torch.cat(routings, dim=1), strict=True):
        assert isinstance(block, Block)
        weights = block.router(x).sigmoid().gather(1, ids)
        x = x + reference_moe(x, ids, weights, block.experts.gate_up_proj, block.experts.down_proj)
    _loss(original.head(x), tokens).backward()
    errors = [
        (ours.grad.full_tensor() - exact.grad).norm() / exact.grad.norm()  # type: ignore[union-attr]
        for ours, exact in zip(model.parameters(), original.parameters(), strict=True)
        if exact.grad is not None
    ]
    return torch.stack(errors).max().item()


def _mean(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train(rank: int, device: str, steps: int, compiled: bool) -> str | None:
    """One rank's part. Returns what went wrong, if anything."""

    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    ranks, dtype = dist.get_world_size(), DTYPES[device]
    torch.manual_seed(0)
    model = Model(EXPERTS_PER_RANK * ranks)
    original = copy.deepcopy(model)
    mesh = init_device_mesh(device, (ranks,), mesh_dim_names=("ep",))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    with torch_ep.parallelize(model, mesh, max_tokens=TOKENS[device], top_k=TOP_K, mp_policy=policy) as group:
        say(f"ranks: {ranks} on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, in {dtype}")
        say(f"model: {LAYERS} layers of {EXPERTS_PER_RANK * ranks} experts, top-{TOP_K}, hidden {HIDDEN}, under FSDP2")
        say(f"back end: {group._backend.name}")
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as Inductor chooses
        if compiled and device == "cpu" and not shutil.which(compiler):
            say(f"not compiling: on the CPU torch.compile needs a C++ compiler, and {compiler} was not found")
        elif compiled:
            say("compiling each block with torch.compile(fullgraph=True)")
            for block in model.blocks:
                block.compile(fullgraph=True)
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)

        losses = []
        for step in range(1, steps + 1):
            loss, routing = model(_batch(step, rank, device))
            loss.backward()
            optimizer.step()  # raises on every rank if any had a fault
            if step == 1:
                error = _gradient_error(model, original, routing, device)
                say(f"gradient error against one process in float64: {error:.1e}")
                start = time.perf_counter()
            optimizer.zero_grad()
            if step in (1, steps) or step % 10 == 0:
                losses.append(_mean(loss))
                say(f"step {step:3} loss {losses[-1]:.4f}")
        say(f"tokens per second: {(steps - 1) * ranks * TOKENS[device] / (time.perf_counter() - start):,.0f}")

    if not error <= ALLOWED_ERROR[device]:
        return f"the gradient error, {error:.1e}, is above {ALLOWED_ERROR[device]:.0e}"
    return None if losses[-1] < losses[0] else "the loss did not fall"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        help="processes to start; several may share a GPU (default: one per GPU and at least 2, or the launcher's)",
    )
    parser.add_argument("--steps", type=int, default=40, help="optimizer steps (default: 40)")
    parser.add_argument(
        "--no-compile", dest="compiled", action="store_false", help="skip torch.compile, which needs a C++ compiler"
    )


def main(args: argparse.Namespace) -> int:
    for name, least in ("ranks", 1), ("steps", 2):
        if (value := getattr(args, name)) is not None and value < least:
            raise SystemExit(f"--{name} must be at least {least}, got {value}")
    gpus = torch.cuda.device_count()
    settings = "cuda" if gpus else "cpu", args.steps, args.compiled
    if launched := _launcher.launched_ranks():
        if args.ranks not in (None, launched):
            raise SystemExit(f"--ranks is {args.ranks}, but the launcher started {launched}")
        _launcher.join()
        problem = train(dist.get_rank(), *settings)
        dist.destroy_process_group()
    else:
        problem = run_ranks(train, args.ranks or max(gpus, 2), *settings, device=settings[0], timeout=LIFETIME)[0]
    if problem:
        print(f"failed: {problem}", file=sys.stderr)
    return 1 if problem else 0
