"""One rank's memory under the worst routing.

The ranks share a GPU and its allocator, so rank 0's allocations are labelled and read back from the allocator's trace.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ep
from torch_ep._compat.bench import allocator_trace, label_allocations
from torch_ep.cli._card import MIB, Card
from torch_ep.cli._layers import Layer, Shape, random_layer, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import ranks_on
from torch_ep.cli._stock import Yardstick

DEEPSEEK = Shape(4096, 7168, 2048, 256, 8)
# Ranks, and whether to run backward. The backward scratch of 64 ranks together does not fit one GPU of 80 GB.
DOMAINS = {8: True, 32: True, 64: False}


def memory(card: Card) -> Iterator[Row]:
    for ranks, backward in DOMAINS.items():
        yield _measure(card, ranks, backward)


def _measure(card: Card, ranks: int, backward: bool) -> Row:
    # Every rank has the same tokens and the same weight tensors, and picks among rank 0's experts.
    local = DEEPSEEK.experts // ranks
    layer = random_layer(DEEPSEEK._replace(experts=local, top_k=1), card.device)
    slots = (DEEPSEEK.tokens, DEEPSEEK.top_k)
    layer = layer._replace(
        ids=torch.randint(local, slots, device=card.device), weights=torch.rand(slots, device=card.device)
    )
    grad = torch.randn_like(layer.x) if backward else None
    kept: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.detach())
        return kept[-1]

    def rank_0(group: torch_ep.ExpertGroup) -> tuple[Tensor, ...]:
        def moe(*arguments: Any) -> Tensor:
            label_allocations("forward")
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                y = torch_ep.mega_moe(*Layer(*arguments), group)
            label_allocations("backward")
            return y

        return (moe(*trainable(layer)).detach(),) if grad is None else train(moe, trainable(layer), grad)

    def peer(group: torch_ep.ExpertGroup) -> None:
        """Keeps nothing and wants no weight gradients, so that many ranks fit one GPU."""
        x = layer.x.detach().requires_grad_()
        y = torch_ep.mega_moe(*layer._replace(x=x), group, saved_rows=0)
        if backward:
            torch.autograd.grad(y, x, grad)

    with ranks_on(card, ranks, DEEPSEEK) as on_every_rank, allocator_trace(card.device) as trace:
        results = on_every_rank(lambda group: peer(group) if group.rank else rank_0(group))[0]
    Yardstick(layer, grad).check(f"{ranks} ranks", *results[:3], *(total.float() / ranks for total in results[3:]))

    outputs = {tensor.untyped_storage().data_ptr() for tensor in (*results, *kept)}
    scratch = {label: peak_scratch(trace, label, outputs) / MIB for label in ("forward", "backward")[: 1 + backward]}
    inputs = {tensor.data_ptr() for tensor in layer}
    workspace_bytes = partial(
        torch_ep.workspace_bytes,
        world_size=ranks,
        num_experts=DEEPSEEK.experts,
        top_k=DEEPSEEK.top_k,
        hidden=DEEPSEEK.hidden,
        max_tokens=DEEPSEEK.tokens,
    )
    workspace = workspace_bytes()
    return {
        "ranks": ranks,
        "ran": " + ".join(scratch),
        "workspace MiB": workspace / MIB,
        "room to borrow MiB": (workspace_bytes(intermediate=DEEPSEEK.intermediate) - workspace) / MIB,
        **{f"{label} scratch MiB": mib for label, mib in scratch.items()},
        "workspace + scratch MiB": workspace / MIB + max(scratch.values()),
        "kept for backward MiB": sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in inputs) / MIB,
    }


def peak_scratch(trace: Iterable[dict[str, Any]], label: str, outputs: set[int]) -> int:
    """The most bytes with `label` that were live at once, not counting the blocks that end up as `outputs`."""
    events = [event for event in trace if event["action"] in ("alloc", "free_requested")]
    last = {event["addr"]: event for event in events}  # Scratch may have had an output's address before it.
    if not any(event["user_metadata"] == label for event in events):
        raise RuntimeError(f"the allocator's trace has nothing labelled {label!r}")
    live: dict[int, int] = {}
    peak = 0
    for event in events:
        address = event["addr"]
        if event["action"] == "free_requested":
            live.pop(address, None)
        elif event["user_metadata"] == label and not (address in outputs and event is last[address]):
            live[address] = event["size"]
            peak = max(peak, sum(live.values()))
    return peak
