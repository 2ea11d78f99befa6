"""Backward as pretraining asks for it: split in two by a pipeline schedule, and summed over micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ep.cli._bench.one_rank import fused_moe
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Layer, random_layer, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._stock import Yardstick

MICRO_BATCHES = 8

Runs = dict[str, Callable[[], Sequence[Tensor]]]


def micro_batches(card: Card, name: str) -> Iterator[Row]:
    layer = random_layer(SHAPES[name], card.device)
    grad = torch.randn_like(layer.x)
    yardstick = Yardstick(layer, grad)
    narrow, wide = trainable(layer), trainable(layer)
    wide.gate_up.grad_dtype = wide.down.grad_dtype = torch.float32  # type: ignore[attr-defined]

    passes: Runs = {"whole": partial(train, fused_moe, narrow, grad), "split": partial(_split, narrow, grad)}
    sums: Runs = {"added": partial(_added, narrow, grad), "in place": partial(_in_place, wide, grad)}
    for who, run in passes.items():
        yardstick.check(who, *run())
    for who, run in sums.items():
        *per_token, gate_up, down = run()
        yardstick.check(who, *per_token, gate_up / MICRO_BATCHES, down / MICRO_BATCHES)

    ms = card.race({"forward": partial(fused_moe, *narrow), **passes, **sums})
    whole, split = (ms[who] - ms["forward"] for who in passes)
    yield {
        "shape": name,
        "whole backward ms": whole,
        "split backward ms": split,
        "multiple": split / whole,
        **{f"{MICRO_BATCHES} {who} ms": ms[who] for who in sums},
        "speed-up": ms["added"] / ms["in place"],
    }


def _split(layer: Layer, grad: Tensor) -> Sequence[Tensor]:
    """Returns what `train` does, as do the two below."""
    y = fused_moe(*layer)
    first = torch.autograd.grad(y, (layer.x, layer.weights), grad, retain_graph=True)
    return y.detach(), *first, *torch.autograd.grad(y, (layer.gate_up, layer.down), grad)


def _added(layer: Layer, grad: Tensor) -> Sequence[Tensor]:
    results = train(fused_moe, layer, grad)
    totals = [matrices.float() for matrices in results[3:]]
    for _ in range(MICRO_BATCHES - 1):
        results = train(fused_moe, layer, grad)
        for total, matrices in zip(totals, results[3:], strict=True):
            total.add_(matrices)
    return *results[:3], *totals


def _in_place(layer: Layer, grad: Tensor) -> Sequence[Any]:
    layer.gate_up.grad = layer.down.grad = None
    for _ in range(MICRO_BATCHES):
        layer.x.grad = layer.weights.grad = None
        y = fused_moe(*layer)
        y.backward(grad)
    return y.detach(), layer.x.grad, layer.weights.grad, layer.gate_up.grad, layer.down.grad
