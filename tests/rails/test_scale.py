"""Many domains through the real kernels, on one GPU, and what they cost in memory."""

import pytest
import torch

import torch_ep
from tests.contract._kit import check, forward, make, verify
from tests.contract._setups import Setup, over
from torch_ep._settings import make_config
from torch_ep.backends.cuda.topology import count_chunks
from torch_ep.testing._stages import first_of

GIB = 2**30
DEEPSEEK_V3 = {"num_experts": 256, "top_k": 8, "hidden": 7168, "max_tokens": 4096}


@over([Setup("cuda", "phases", 46, "cuda", 2), Setup("collective", "phases", 12, "cpu", 2)])
def test_every_op_on_many_domains(on):
    """On the kernels 23 domains, which is one more than a signal per peer allows on EFA."""
    verify(on, make(on, [rank % 7 for rank in range(on.size)], experts=2 * on.size), path="both", capacity=200)


def _barrier_and_back(rank, setup, problem):
    with setup.group(problem, timeout=200.0) as group, torch.no_grad():
        torch_ep.rail_barrier(group, tag=15)
        y = forward(group, problem.local(rank, setup.device), "routed", capacity=64)
        group.check()
        return {"y": y.cpu()}


@over([Setup("cuda", "phases", 1024, "cuda", 8)])
def test_the_barrier_dispatch_and_combine_on_1024_ranks(on):
    problem = make(on, [rank % 4 for rank in range(on.size)], experts=on.size, inner=8)
    check(on, problem, on(_barrier_and_back, problem), "routed", [("x", "weights")] * on.size)


def _workspace(domains):
    return torch_ep.workspace_bytes(world_size=8 * domains, ranks_per_domain=8, **DEEPSEEK_V3)


def test_the_workspace_holds_only_the_chunks_in_flight():
    per_domain = [_workspace(domains) / domains for domains in (2, 4, 8, 16, 32)]
    assert per_domain == sorted(per_domain, reverse=True)
    for size, share in zip(per_domain, (5 / 11, 7 / 18, *[9 / 52] * 3), strict=True):
        assert size == pytest.approx(4096 * 7168 * 2 * (8 + 12) * share, rel=0.01)
    assert _workspace(8) <= 2.5 * GIB and _workspace(32) <= 9 * GIB


@pytest.mark.parametrize(
    ("domains", "changed", "chunks"),
    [
        (1, {}, 1),
        (2, {"max_tokens": 3071}, 1),  # An expert gets under 3 * 512 rows.
        (2, {"max_tokens": 3072}, 3),
        (2, {}, 3),
        (4, {}, 4),
        (4, {"max_tokens": 6144}, 6),
        (32, {}, 8),
        (8, {"hidden": 1024}, 7),  # 56 MiB may cross.
        (8, {"hidden": 256}, 1),
    ],
)
def test_the_number_of_chunks(domains, changed, chunks):
    assert count_chunks(make_config(8 * domains, 8, **DEEPSEEK_V3 | changed, timeout=1.0)) == chunks


def test_a_group_for_decoding_has_one_chunk():
    size = torch_ep.workspace_bytes(world_size=64, ranks_per_domain=8, **DEEPSEEK_V3 | {"max_tokens": 128})
    assert size == pytest.approx(8 * 128 * 7168 * 2 * (8 + 2), rel=0.01)


def _peak_of_a_forward(domains):
    """Allocations follow from shapes alone, so one rank whose peers never come shows them all."""
    share, tokens, hidden = 32 // domains, DEEPSEEK_V3["max_tokens"], DEEPSEEK_V3["hidden"]
    x, gate_up, down = (
        torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((tokens, hidden), (share, 4096, hidden), (share, hidden, 2048))
    )
    ids, weights = torch.randint(256, (tokens, 8), device="cuda"), torch.rand(tokens, 8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with first_of(8 * domains), torch_ep.ExpertGroup(**DEEPSEEK_V3, ranks_per_domain=8, backend="cuda") as group:
        assert group._backend.workspace.numel() == _workspace(domains)
        torch_ep.mega_moe(x, ids, weights, gate_up, down, group)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_workspace_and_forward_scratch_of_deepseek_v3():
    try:
        peaks = {domains: _peak_of_a_forward(domains) for domains in (8, 32)}
    finally:
        torch.cuda.empty_cache()
    print({domains: f"{peak / GIB:.3f} GiB" for domains, peak in peaks.items()})
    assert _workspace(8) < peaks[8] <= 5 * GIB
    assert peaks[32] <= 4 * peaks[8]
