"""With narrow experts, a rank alone reads its tokens in place, and a small group fetches them. That changes no bit."""

import pytest
import torch

import torch_ep
from torch_ep.backends import cuda
from torch_ep.backends.cuda import _fused, _operands
from torch_ep.testing import run_ranks

pytestmark = pytest.mark.gpu

HIDDEN, INNER = 128, 64


def normal(*shape, generator=None):
    return 0.3 * torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=generator)


def _step(x, ids, weights, gate_up, down, grad, frozen, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weights, gate_up, down)]
    y = torch_ep.mega_moe(leaves[0], ids, leaves[1], *((gate_up, down) if frozen else leaves[2:]), **options)
    return y, *torch.autograd.grad(y, leaves[: 2 if frozen else 4], grad)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("transposed", [False, True], ids=["dense", "transposed"])
@pytest.mark.parametrize(("tokens", "experts"), [(0, 2), (3, 2), (9000, 3), (40000, 600)], ids=str)
def test_the_same_bits_as_through_the_ring(monkeypatch, tokens, experts, transposed, frozen):
    """With 3 experts, sums are carried between windows. With 600, the backward's rings wrap, past empty experts."""
    torch.manual_seed(0)
    ids = torch.randint(-1, experts, (tokens, 2), device="cuda")
    ids[ids % 7 >= 4] = -1
    matrices = [normal(experts, 2 * INNER, HIDDEN), normal(experts, HIDDEN, INNER)]
    if transposed:
        matrices = [matrix.mT.contiguous().mT for matrix in matrices]
    layer = normal(tokens, 2 * HIDDEN)[:, HIDDEN:], ids, normal(tokens, 2), *matrices, normal(tokens, HIDDEN), frozen
    gathered, source = [], _operands.Weights.source
    monkeypatch.setattr(_operands.Weights, "source", lambda *args: gathered.append(args[-1]) or source(*args))
    monkeypatch.setattr("torch_ep.backends.cuda._replays.Replays.remember", lambda *args: None)

    results = [_step(*layer), _step(*layer, saved_rows=tokens // 2, headroom=120)]
    assert set(gathered) == {True}
    monkeypatch.setattr(_fused, "_MOST_STRIDE", 0)
    pulled = _step(*layer)
    assert not gathered[-1]
    for result in results:
        assert all(map(torch.equal, result, pulled))


def _fetched_and_pulled(rank, ranks, top_k):
    """A group with room for many tokens fetches, however few a call has."""
    generator = torch.Generator("cuda").manual_seed(rank)
    layers = []
    for tokens in (2500 - rank, 40 * rank, 700):  # Later calls find the tables of earlier ones in their scratch.
        ids = torch.randint(-1, 3 * ranks - 1, (tokens, top_k), device="cuda", generator=generator)
        sizes = (tokens, HIDDEN), (tokens, top_k), (3, 2 * INNER, HIDDEN), (3, HIDDEN, INNER), (tokens, HIDDEN)
        x, *rest = (normal(*size, generator=generator) for size in sizes)
        layers.append((x, ids, *rest, False))
    results = []
    for max_tokens in (2**16, 2500):
        sizes = {"num_experts": 3 * ranks, "top_k": top_k, "hidden": HIDDEN, "max_tokens": max_tokens}
        with torch_ep.ExpertGroup(**sizes, backend="cuda", timeout=60.0) as group:
            # A call whose outputs are gone by the next gets the same addresses, and so may be repeated.
            calls = [(layer, free) for layer in layers for free in (0, 0, 128)]
            results.append([])
            for layer, free in calls:
                results[-1] += [tensor.cpu() for tensor in _step(*layer, group=group, headroom=free)]
            group.check()
    return all(map(torch.equal, *results))


@pytest.mark.parametrize(("size", "top_k"), [(2, 3), (4, 4), (8, 9)], ids=str)
def test_fetching_gives_the_same_bits_as_pulling(size, top_k):
    with cuda.trace_sms() as launches:
        assert all(run_ranks(_fetched_and_pulled, size, size, top_k, how="phases", device="cuda"))
    names = [name for name, _ in launches]
    assert 2 * names.count("ep_fetch") == names.count("ep_forward") == 18 * size


@pytest.mark.parametrize("how", ["phases", "processes"])
def test_fetching_untraced(ranks, how):
    """Only then do launches overlap and, between processes, get repeated."""
    assert all(ranks(_fetched_and_pulled, 2, 2, 3, how=how, device="cuda"))


def _fetch_a_bad_id(rank):
    ids = torch.full((5, 3), 2 * rank, device="cuda")
    with torch_ep.ExpertGroup(num_experts=2, top_k=3, hidden=HIDDEN, max_tokens=2**16, on_fault="defer") as group:
        matrices = normal(1, 2 * INNER, HIDDEN), normal(1, HIDDEN, INNER)
        assert torch_ep.mega_moe(normal(5, HIDDEN), ids, normal(5, 3), *matrices, group).isnan().all()
        with pytest.raises(torch_ep.Error, match="rank 1"):
            group.check()


def test_a_fault_stops_the_fetch():
    with cuda.trace_sms() as launches:
        run_ranks(_fetch_a_bad_id, 2, how="phases", device="cuda")
    assert "ep_fetch" in dict(launches)
