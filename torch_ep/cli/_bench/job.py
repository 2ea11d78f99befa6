"""The layer on the ranks that a launcher has started, over whatever links join them."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import torch_ep
from torch_ep.cli._all_to_all import AllToAllMoE, exact_experts
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Layer, Shape, random_layer, train, trainable
from torch_ep.cli._output import Row
from torch_ep.cli._stock import WrongResultError, Yardstick, relative_error

TITLE = (
    "The launcher's ranks, each with the shape's tokens, beside stock PyTorch with all_to_all. All calls are eager.\n"
    "Rates are the bytes that torch_ep has to bring a rank, over its whole time. The rows alone have no GEMMs to wait "
    "for."
)
NAMES = tuple(name for name in SHAPES if SHAPES[name].tokens > 1)  # With one token, a rank may have no rows to check.
_MODEL_EXPERTS = {"deepseek-v3/8": 256}  # of shapes that are one rank's share of a model


class Crossings(NamedTuple):
    """Rows that cross one kind of link in a forward, per rank."""

    outward: float
    homeward: float


def job(card: Card, name: str, lineup: Lineup) -> Iterator[Row]:
    ranks, shape = dist.get_world_size(), SHAPES[name]
    experts = next((count for model, count in _MODEL_EXPERTS.items() if name.startswith(model)), shape.experts)
    shape = shape._replace(experts=ranks * min(shape.experts, math.ceil(experts / ranks)))
    layer = _own_layer(shape, ranks, card.device)
    with torch_ep.ExpertGroup(
        num_experts=shape.experts, top_k=shape.top_k, hidden=shape.hidden, max_tokens=shape.tokens, device=card.device
    ) as group:
        per_domain = group._config.ranks_per_domain
        links = crossings(layer.ids // len(layer.down), per_domain)
        for work, calls, outward_times, homeward_times in _works(group, layer, lineup):
            ms = {who: _sustain(card, call) for who, call in calls.items()}
            row: Row = {"shape": name, "ranks": f"{ranks // per_domain} x {per_domain}", "experts": shape.experts}
            row |= {"back end": group._backend.name, "work": work, **{f"{who} ms": ms[who] for who in ms}}
            if stock := [ms[who] for who in ms if who != "torch_ep"]:
                row["speed-up"] = min(stock) / ms["torch_ep"]
            for link, rows in links.items():
                if mb := (outward_times * rows.outward + homeward_times * rows.homeward) * 2 * shape.hidden / 1e6:
                    row |= {f"{link} MB": mb, f"{link} GB/s": mb / ms["torch_ep"]}
            yield row


def _own_layer(shape: Shape, ranks: int, device: torch.device) -> Layer:
    """This rank's tokens and experts, which differ from every other's."""
    seed = dist.get_rank()
    routed = random_layer(shape._replace(hidden=1, intermediate=1), device, seed=seed)
    layer = random_layer(shape._replace(experts=shape.experts // ranks, top_k=1), device, seed=seed)
    return layer._replace(ids=routed.ids, weights=routed.weights)


def _works(
    group: torch_ep.ExpertGroup, layer: Layer, lineup: Lineup
) -> Iterator[tuple[str, dict[str, Callable[[], object]], int, int]]:
    """Each has a name, its contenders' checked calls, and how many times its rows go out and come home."""
    moes: dict[str, Callable[..., Tensor]] = {
        name: AllToAllMoE(compiled=name == "stock compiled")
        for name in ("stock eager", "stock compiled")
        if name in lineup
    }
    moes["torch_ep"] = functools.partial(torch_ep.mega_moe, group=group, headroom=0)
    grad = torch.randn_like(layer.x)
    steps = {who: functools.partial(train, moe, trainable(layer), grad) for who, moe in moes.items()}
    yardstick = Yardstick(layer, grad, AllToAllMoE(), AllToAllMoE(exact_experts))
    for who, step in steps.items():
        yardstick.check(who, *step())
    del yardstick
    yield "forward", {who: functools.partial(moe, *layer) for who, moe in moes.items()}, 1, 1
    yield "forward + backward", dict(steps), 3, 2  # Backward brings the tokens again, and their gradients.

    capacity = len(torch_ep.dispatch(*layer[:3], group).rows)

    def there_and_back() -> Tensor:
        routed = torch_ep.dispatch(*layer[:3], group, capacity=capacity, headroom=0)
        return torch_ep.combine(routed.rows, routed.handle, group, headroom=0)

    # Across domains each domain's sum is rounded, and then their total.
    if not relative_error(there_and_back().float(), layer.ids.shape[1] * layer.x.float()) < torch.finfo(grad.dtype).eps:
        raise WrongResultError("dispatch and combine did not bring each token back once per slot")
    stock = functools.partial(AllToAllMoE(lambda rows, *_: rows), *layer)
    yield "rows alone", ({"stock eager": stock} if "stock eager" in lineup else {}) | {"torch_ep": there_and_back}, 1, 1


def crossings(targets: Tensor, per_domain: int) -> dict[str, Crossings]:
    """Collective. `targets` [T, K] are the ranks of this rank's slots.

    A token crosses the network once for each other domain, and one sum comes back. Inside a domain it goes once to
    each rank but the one on its own rail, and a row comes back for each slot.
    """

    def distinct(places: Tensor, crosses: Tensor) -> Tensor:
        """Over all tokens, how many different places the slots that cross have."""
        return (places.where(crosses, -1).sort().values.diff(prepend=places.new_full((len(places), 1), -1)) > 0).sum()

    home, rail = divmod(dist.get_rank(), per_domain)
    off_rail, domains = targets % per_domain != rail, targets // per_domain
    counts = torch.stack([distinct(targets, off_rail), off_rail.sum(), distinct(domains, domains != home)])
    dist.all_reduce(counts)
    tokens, slots, visits = (counts.double() / dist.get_world_size()).tolist()
    return {"domain": Crossings(tokens, slots), "network": Crossings(visits, visits)}


def _sustain(card: Card, call: Callable[[], object]) -> float:
    """The slowest rank's mean ms, after as long a time to settle. All ranks make the same number of calls."""

    def seconds_each(calls: int) -> float:
        _slowest(card, 0.0)
        began = time.perf_counter()
        for _ in range(calls):
            call()
        _slowest(card, 0.0)
        return _slowest(card, time.perf_counter() - began) / calls

    call()  # It may compile.
    calls = math.ceil(card.seconds / seconds_each(2))
    calls = math.ceil(card.seconds / seconds_each(calls))
    return 1e3 * seconds_each(calls)


def _slowest(card: Card, seconds: float) -> float:
    """It waits for all that every rank has queued."""
    value = torch.tensor(seconds, dtype=torch.float64, device=card.device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)
