"""How fast `dispatch` and `combine` move rows."""

from collections.abc import Iterator
from functools import partial

import torch

import torch_ep
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, random_layer
from torch_ep.cli._output import Row
from torch_ep.cli._ranks import group_for
from torch_ep.cli._stock import WrongResultError, check_error, relative_error

FEW_SMS = 16


@torch.no_grad()
def copies(card: Card) -> Iterator[Row]:
    shape = SHAPES["deepseek-v3/8"]
    x, ids, weights, _, _ = random_layer(shape._replace(intermediate=8), card.device)
    rows = x[ids.flatten().argsort(stable=True) // shape.top_k]
    exact = x.double() * weights.double().sum(1, keepdim=True)
    with group_for(card, shape) as group:
        for sms in (card.sms, FEW_SMS):
            headroom = card.sms - sms
            dispatch = card.graph(
                partial(torch_ep.dispatch, x, ids, weights, group, capacity=len(rows), headroom=headroom)
            )
            routed = dispatch()
            if not torch.equal(routed.rows, rows):
                raise WrongResultError(f"dispatch on {sms} SMs: the rows are not the tokens in order of expert")
            combine = card.graph(
                partial(torch_ep.combine, rows, routed.handle, group, weights=routed.weights, headroom=headroom)
            )
            check_error(f"combine on {sms} SMs", relative_error(combine(), exact), relative_error(exact.to(x), exact))
            for op, ms in card.race({"dispatch": dispatch, "combine": combine}, f"{sms} SMs").items():
                rate = rows.nbytes / ms / 1e6
                yield {"op": op, "SMs": sms, "ms": ms, "GB/s": rate, "GB/s per SM": rate / sms}
        group.check()
