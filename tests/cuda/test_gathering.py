"""With narrow experts, a rank alone reads its tokens in place. That changes no bit."""

import pytest
import torch

import torch_ep
from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans import on_chip
from torch_ep.ops import _groups

pytestmark = pytest.mark.gpu

HIDDEN, INNER = 128, 64


def normal(*shape):
    return 0.3 * torch.randn(shape, device="cuda", dtype=torch.bfloat16)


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
    monkeypatch.setattr(on_chip, "_pays", lambda work: False)  # That kernel has tests of its own.
    gathered, source = [], Variant.source
    monkeypatch.setattr(Variant, "source", lambda variant: gathered.append(variant.gathers) or source(variant))
    monkeypatch.setattr(_groups.current.scope, "groupless", {})  # so that it plans anew

    results = [_step(*layer), _step(*layer, saved_rows=tokens // 2, headroom=120)]
    assert set(gathered) == {True}
    monkeypatch.setattr(Variant, "can_gather", False)
    monkeypatch.setattr(_groups.current.scope, "groupless", {})
    pulled = _step(*layer)
    assert not gathered[-1]
    for result in results:
        assert all(map(torch.equal, result, pulled))
