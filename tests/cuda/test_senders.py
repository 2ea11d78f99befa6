"""Ranks that work in step are at different peers, so that no GPU's link serves them all at once."""

import torch

from tests.contract import _kit
from tests.contract._setups import over, phases
from tests.emulator import Emulated

TOKENS = 5


def _senders(rank, setup, problem):
    """Of each row that the rank computes. The fused kernels pull and push in the order in which they save rows."""
    mine = problem.local(rank, setup.device)
    x, gate_up = torch.full_like(mine["x"], rank), torch.full_like(mine["gate_up"], 1 / mine["x"].shape[1])
    with setup.group(problem) as group:
        _, saved = torch.ops.ep.mega_moe(
            x, mine["ids"], mine["weights"], gate_up, mine["down"], group.name, saved_rows=mine["ids"].numel()
        )
        group.check()
    return saved[:, 0].tolist()


@over([*phases(3), Emulated.of(3)])
def test_an_experts_rows_begin_with_its_owners(on):
    problem = _kit.make(on, [TOKENS] * 3, experts=6, top_k=6).routed([torch.arange(6).repeat(TOKENS)] * 3)
    for senders, order in zip(on(_senders, problem), ([0, 1, 2], [1, 2, 0], [2, 0, 1]), strict=True):
        assert senders == 2 * [rank for rank in order for _ in range(TOKENS)]
