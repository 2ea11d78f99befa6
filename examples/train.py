"""Trains a small MoE transformer with HSDP, expert parallelism, activation checkpointing and per-block compilation.

    torchrun --nproc-per-node 8 examples/train.py --replicate 2 --ep 4 --save checkpoints
    torchrun --nproc-per-node 8 examples/train.py --ep 8 --resume checkpoints/step-50

It runs on CPUs when there is no GPU. The data is synthetic: counting modulo the vocabulary, with a random stride.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_ep

VOCABULARY, HIDDEN, HEADS, INTERMEDIATE, EXPERTS, TOP_K, LAYERS = 64, 128, 2, 64, 16, 2, 2
BATCH, LENGTH = 4, 32  # per rank
MAX_FAULTS = 3

selective = functools.partial(create_selective_checkpoint_contexts, torch_ep.checkpoint_policy)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = torch_ep.nn.Experts(EXPERTS, HIDDEN, INTERMEDIATE)

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.compute, x, use_reentrant=False, context_fn=selective)

    def compute(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.rms_norm(x, [HIDDEN])).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        tokens = F.rms_norm(x, [HIDDEN]).flatten(0, 1)
        weights, ids = self.router(tokens).float().softmax(-1).topk(TOP_K)
        return x + self.experts(tokens, ids, weights).view_as(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(F.rms_norm(x, [HIDDEN])).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def batch(step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    start = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    stride = torch.randint(1, 4, (BATCH, 1), generator=generator)
    return (start + stride * torch.arange(LENGTH)) % VOCABULARY


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    parameters, moments = get_state_dict(model, optimizer)
    return {"model": parameters, "optimizer": moments, "step": step}


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace, device: torch.device) -> nn.Module:
    ranks = dist.get_world_size()
    ep = args.ep or ranks // args.replicate
    if ep < 1 or ranks % (args.replicate * ep):
        raise SystemExit(f"--replicate {args.replicate} times --ep {ep} must divide the {ranks} ranks")
    shape = args.replicate, ranks // (args.replicate * ep), ep
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard", "ep"))

    torch.manual_seed(0)
    model = Model()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    group = torch_ep.parallelize(model, mesh, max_tokens=BATCH * LENGTH, top_k=TOP_K, mp_policy=policy)
    if args.compile:
        for block in model.blocks:
            block.compile(fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    done, faults = 0, 0
    if args.resume:
        state = training_state(model, optimizer, done)
        dcp.load(state, checkpoint_id=args.resume)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]

    for step in range(done + 1, args.steps + 1):
        try:
            loss = model(batch(step).to(device))
            loss.backward()
            norm = torch_ep.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
        except torch_ep.Error as error:  # raised on every rank, with the step undone
            if (faults := faults + 1) > MAX_FAULTS:
                raise
            report(f"step {step} skipped: {error}")
            group.reset()
            continue
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        report(f"step {step} loss {total.item() / ranks:.6f} gradient norm {norm.item():.6f}")
        if args.save and step % args.save_every == 0:
            dcp.save(training_state(model, optimizer, step), checkpoint_id=os.path.join(args.save, f"step-{step}"))
    group.close()
    return model


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicate", type=int, default=1, help="copies of the model (default: 1)")
    parser.add_argument("--ep", type=int, help="ranks that share out the experts (default: all of a copy's ranks)")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop after (default: 100)")
    parser.add_argument("--save", metavar="FOLDER", help="where to save checkpoints")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="continue from this checkpoint, on any mesh")
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    return parser


def main() -> None:
    args = arguments().parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
