"""Many domains through the real kernels, on one GPU, and what they cost in memory."""

import pytest
import torch

import torch_ep
from tests.contract._kit import check, forward, make, verify
from tests.contract._setups import Setup, over
from torch_ep._members import Alone
from torch_ep.backends import rails
from torch_ep.backends._contract import Activation, Config, Experts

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


def test_the_workspace_grows_no_faster_than_the_domains():
    per_domain = [_workspace(domains) / domains for domains in (2, 4, 8, 16, 32)]
    assert per_domain == sorted(per_domain, reverse=True)
    rows = 4096 * (8 + 2) * 7168 * 2
    assert rows < min(per_domain) and max(per_domain) < 1.01 * rows


class _FirstOfMany(Alone):
    """The peers never come. Allocations follow from shapes alone, so one rank that times out shows them all."""

    in_process = "phases"

    def __init__(self, size):
        self.rank, self.global_ranks = 0, list(range(size))

    def share(self, nbytes, device):
        memory, addresses = super().share(nbytes, device)
        return memory, addresses * len(self.global_ranks)


def _peak_of_a_forward(domains):
    config, device = Config(8 * domains, 8, timeout=1e-3, **DEEPSEEK_V3), torch.device("cuda", 0)
    share, (tokens, hidden) = config.local_experts, (config.max_tokens, config.hidden)
    x, gate_up, down = (
        torch.zeros(shape, dtype=torch.bfloat16, device=device)
        for shape in ((tokens, hidden), (share, 4096, hidden), (share, hidden, 2048))
    )
    ids, load = torch.randint(256, (tokens, 8), device=device), torch.zeros(share, dtype=torch.int64, device=device)
    experts = Experts(gate_up, None, down, None, None, False, Activation(False, 1.0, float("inf"), 0.0))
    weights = torch.rand(tokens, 8, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    backend = rails.around_kernels(config, _FirstOfMany(8 * domains), device, None, load)
    assert backend.workspace.numel() == _workspace(domains)
    backend.mega_moe(x, ids, weights, experts, 0, 2)
    backend.close()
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
